"""Promotes a stored bundle outside a refresh, through the gate or by force."""

import os

from ctr_models.bundle import BundleInfo, RunPaths, read_bundle_info
from ctr_models.common import files
from ctr_models.common.progress import logger
from ctr_models.data.row_filter import RowFilter
from jobs.feature_table.catalog import load_manifest
from jobs.refreshing.gate import (
    GateCandidate,
    GateDecision,
    GateReason,
    InvalidScoresError,
    evaluate_gate,
    summarize_metrics,
)
from jobs.refreshing.lineage import get_fitted_end
from jobs.refreshing.publishing import publish_new_champion
from jobs.refreshing.splits import MIN_CLASS_ROWS, MIN_SLICE_ROWS, count_labels, is_large_enough
from jobs.registry.model_registry import ModelRegistry
from jobs.registry.versions import ModelVersion, load_training_spec
from jobs.serving.mlflow_model import MLFLOW_MODEL_PATHS
from jobs.storage.refresh_state import RefreshState
from jobs.storage.store import Store, get_bundle_name
from jobs.training.runs import copy_bundle, load_intact_bundle
from schemas.errors import UserError
from schemas.spec import Spec
from schemas.timing import MICROSECONDS_PER_DAY, from_epoch_day


def promote_bundle(spec: Spec, store: Store, location: str, force: bool) -> GateDecision:
    """Make the bundle at `location` the champion if it passes the gate or `force` is set.

    Raises `UserError` if the bundle is unusable or, without `force`, cannot be compared with the champion.
    """
    source, registry = _resolve_bundle(store, location), ModelRegistry(store, spec.name)
    registry.verify()
    bundle = f"{store.get_models_directory(spec.name)}/{get_bundle_name(source)}"
    # The lock also keeps retention from deleting the bundle.
    with registry.acquire_lock():
        if files.exists(RunPaths(bundle).record_file):
            source = bundle
        day, champion = _get_version_date(load_intact_bundle(source).info), registry.get_champion()
        if champion and champion.bundle == bundle:
            return GateDecision(GateReason.ALREADY_CHAMPION, "it is already the champion", champion.metrics)
        if force:
            decision = GateDecision(GateReason.FORCED, "it was forced", _compute_test_metrics(spec, store, source))
        elif registry.is_held():
            raise UserError(
                "The champion is pinned by `rollback --hold`. Run `clickmill rollback --release` first, or add --force."
            )
        else:
            try:
                decision = _evaluate_bundle(spec, store, source, champion)
            except UserError as error:
                raise UserError(f"The gate cannot evaluate {source}. {error} --force skips the gate.") from None
        if not decision.should_promote:
            registry.log_run(source, day, decision.metrics, decision.message, promoted=False)
            return decision
        if source != bundle:
            # Retention of the other spec name may delete the original.
            copy_bundle(source, bundle, excluded_prefixes=MLFLOW_MODEL_PATHS)
        publish_new_champion(spec, store, bundle)
        registry.promote(bundle, day, decision.metrics, decision.message, force)
        for state in RefreshState.load_all(store, spec.name):
            if state.bundle == get_bundle_name(bundle) and not state.is_finished:
                state.finish(promoted=True, message=decision.message)
                state.save(store, spec.name)
        return decision


def _resolve_bundle(store: Store, location: str) -> str:
    """Return `location` in the form STORE/models/NAME/RUN, or raise `UserError` if it is not such a directory."""
    bundle, models_root = files.normalize_location(location), f"{store.root}/models"
    if store.is_local:
        segments = os.path.relpath(os.path.realpath(bundle), os.path.realpath(models_root)).split(os.sep)
    else:
        segments = bundle.removeprefix(f"{models_root}/").split("/")
    if len(segments) != 2 or ".." in segments:
        raise UserError(
            f"--bundle {location} is not a bundle of this store. A bundle requires its store's feature table. "
            f"Pass a directory {models_root}/NAME/RUN, as `train` and `status` print it."
        )
    return "/".join([models_root, *segments])


def _get_version_date(info: BundleInfo) -> str:
    """Return the day that a refresh's bundle was trained for, or the day on which another bundle was trained."""
    end = info.splits.test.end
    return (info.created.date() if end is None else from_epoch_day(end // MICROSECONDS_PER_DAY - 1)).isoformat()


def _load_candidate(spec: Spec, store: Store, bundle: str) -> GateCandidate:
    load_intact_bundle(bundle)
    return GateCandidate(bundle, load_manifest(load_training_spec(bundle, spec), store))


def _compute_test_metrics(spec: Spec, store: Store, bundle: str) -> dict[str, float]:
    """Return {} if the bundle's feature table is unreadable. Raise `UserError` if its spec or scores are invalid."""
    bundle_spec = load_training_spec(bundle, spec)
    try:
        candidate = GateCandidate(bundle, load_manifest(bundle_spec, store))
        return summarize_metrics(candidate.compute_metrics(read_bundle_info(bundle).splits.test))
    except InvalidScoresError:
        raise
    except UserError as error:
        logger.warning("The version has no metrics: %s", error)
        return {}


def _evaluate_bundle(spec: Spec, store: Store, bundle: str, champion: ModelVersion | None) -> GateDecision:
    """Run the gate on all rows of the challenger's table that neither model was fitted on."""
    challenger = _load_candidate(spec, store, bundle)
    manifest, splits = challenger.manifest, read_bundle_info(bundle).splits
    if not champion:
        gate_slice = splits.test if splits.is_random else RowFilter(start=get_fitted_end(store, bundle))
        return evaluate_gate(challenger, None, gate_slice, spec, store)
    champion_candidate = _load_candidate(spec, store, champion.bundle)
    gate_slice = RowFilter(
        start=max(get_fitted_end(store, bundle), get_fitted_end(store, champion.bundle)),
        end=(max((file.day for file in manifest.files), default=0) + 1) * manifest.day_length,
    )
    counts = count_labels(manifest, gate_slice)
    if not is_large_enough(manifest, counts):
        raise UserError(
            f"Only {counts.rows:,} labelled rows with {counts.clicks:,} clicks are later than the rows that it and "
            f"version {champion.version} were fitted on. The gate requires {MIN_SLICE_ROWS} rows with "
            f"{MIN_CLASS_ROWS} clicks. Add later days with `clickmill features`."
        )
    required_days = {file.day for file in gate_slice.get_files(manifest)}
    missing_days = required_days - {file.day for file in gate_slice.get_files(champion_candidate.manifest)}
    if missing_days:
        raise UserError(
            f"The feature table of version {champion.version} is stale: it lacks "
            f"{spec.schedule.format_day(min(missing_days))}. `clickmill refresh --step features` extends it."
        )
    return evaluate_gate(challenger, champion_candidate, gate_slice, spec, store)
