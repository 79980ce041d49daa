"""The workflows of `evaluate` and `run`."""

from collections.abc import Sequence

from ctr_models.bundle import read_bundle_info
from jobs.feature_table.catalog import load_manifest
from jobs.storage.store import Store
from jobs.training.runs import get_latest_bundle, train_model, validate_model_config
from jobs.workflows.features import load_or_build_features
from schemas.errors import UserError
from schemas.spec import Spec
lazy from jobs.analysis.evaluation.evaluator import Evaluation, evaluate_bundle


def run_evaluation(
    spec: Spec, store: Store, bundle: str | None, slice_columns: Sequence[str], threshold: float
) -> Evaluation:
    """Evaluate `bundle`, by default the last trained model, on its test rows."""
    if not 0 <= threshold <= 1:
        raise UserError(f"--threshold is {threshold}. It must be between 0 and 1.")
    bundle = bundle or get_latest_bundle(spec, store)
    # The bundle's stored spec locates its feature table, even if the current spec has other features.
    bundle_spec = Spec.from_stored_dict(read_bundle_info(bundle).spec, bundle)
    bundle_spec = bundle_spec.model_copy(update={"exclude": spec.exclude})
    return evaluate_bundle(bundle_spec, store, load_manifest(bundle_spec, store), bundle, slice_columns, threshold)


def run_pipeline(spec: Spec, data: str, store: Store, worker_count: int) -> Evaluation:
    """Ingest, build the features, train and evaluate."""
    validate_model_config(spec, worker_count)
    manifest = load_or_build_features(spec, store, data)
    bundle = train_model(spec, store, manifest, worker_count)
    return evaluate_bundle(spec, store, manifest, bundle)
