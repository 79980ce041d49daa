"""Model lineage: which rows a bundle was fitted on, and what a challenger inherits from the champion.

A row counts as fitted if it was used for training, early stopping or calibration, by the bundle or an ancestor.
"""

from dataclasses import dataclass

from ctr_models.bundle import RunPaths, read_bundle_info, verify_bundle
from ctr_models.common import files
from ctr_models.common.progress import logger
from ctr_models.training.backend import get_backend
from jobs.feature_table.catalog import BuildRecord
from jobs.registry.versions import ModelVersion, load_training_spec
from jobs.storage.delta import RecordedTable
from jobs.storage.store import Store, get_bundle_name
from jobs.training.runs import load_intact_bundle
from schemas.errors import UserError
from schemas.spec import Spec


@dataclass(frozen=True)
class StartingPoint:
    """The time bounds and initial weights that a challenger takes from the champion."""

    fitted_until: int | None = None  # The exclusive end of the rows that the champion was fitted on.
    warm_start: str | None = None  # The champion's bundle. None means training from scratch.
    resume_from: int | None = None  # The start of the training rows after a warm start.


def get_fitted_end(store: Store, bundle: str) -> int:
    """Return an exclusive upper bound on the timestamps of the rows that `bundle` was fitted on."""
    info = read_bundle_info(bundle)
    valid_end = info.splits.valid.end
    # Only a refresh sets `test.end`, and its validation slice ends after every row that its ancestors were fitted on.
    if valid_end is not None and (info.splits.test.end is not None or info.warm_start is None):
        return valid_end
    if valid_end is not None and info.warm_start:
        # The path in `warm_start` is stale if the store has moved.
        parent_bundle = f"{bundle.rpartition('/')[0]}/{get_bundle_name(info.warm_start)}"
        if files.exists(RunPaths(parent_bundle).record_file):
            return max(valid_end, get_fitted_end(store, parent_bundle))
    # With a random split or an unknown ancestor, any row of the table version may have been fitted.
    table_path = store.get_feature_table_path(info.definition)
    try:
        record = RecordedTable(table_path, BuildRecord).load_record(info.version)
    except FileNotFoundError:
        raise UserError(
            f"Version {info.version} of the feature table {table_path} is missing, so the rows that {bundle} was "
            "fitted on are unknown."
        ) from None
    return (record.last_day + 1) * Spec.from_stored_dict(info.spec, bundle).schedule.day_length


def choose_starting_point(spec: Spec, store: Store, champion: ModelVersion | None, from_scratch: bool) -> StartingPoint:
    """Warm-start from `champion` if it is intact and compatible with `spec`, unless `from_scratch` is set."""
    if not champion:
        return StartingPoint()
    fitted_until = None
    try:
        fitted_until = get_fitted_end(store, champion.bundle)
        if from_scratch or not _can_warm_start(spec, champion):
            return StartingPoint(fitted_until)
        verify_bundle(champion.bundle, champion.info, for_warm_start=True)
    except UserError as error:
        logger.warning("Cannot warm-start from version %s, so training from scratch: %s", champion.version, error)
        return StartingPoint(fitted_until)
    train_end = champion.info.splits.train.end  # None for a random split.
    return StartingPoint(fitted_until, champion.bundle, fitted_until if train_end is None else train_end)


def is_challenger_outdated(store: Store, bundle: str, champion: ModelVersion) -> bool:
    """Whether `bundle` descends from another model, or `champion` was fitted on rows of its gate slice.

    Raises `UserError` if the champion's bundle is damaged.
    """
    load_intact_bundle(champion.bundle)
    info = read_bundle_info(bundle)
    if info.warm_start and get_bundle_name(info.warm_start) != get_bundle_name(champion.bundle):
        return True
    return get_fitted_end(store, champion.bundle) > (info.splits.test.start or 0)


def _can_warm_start(spec: Spec, champion: ModelVersion) -> bool:
    if _describe_architecture(load_training_spec(champion.bundle, spec)) != _describe_architecture(spec):
        logger.info("The features or the model have changed, so the challenger is trained from scratch")
        return False
    return get_backend(spec.model.name).supports_warm_start


def _describe_architecture(spec: Spec) -> list[object]:
    """Return the settings that must be equal for two models to share weights."""
    encodings = {name: spec.get_encoding(name) for name in spec.features}
    return [spec.definition_hash, spec.model.model_dump(), encodings]
