"""The workflows of `train` and `train --prepare`."""

from dataclasses import dataclass

from ctr_models.bundle import read_bundle_info
from ctr_models.distributed.launch import prepare_run
from jobs.feature_table.catalog import load_manifest
from jobs.storage.store import Store
from jobs.training.launchers import choose_launcher
from jobs.training.runs import make_training_job, train_model, validate_model_config
from schemas.spec import Spec


@dataclass(frozen=True)
class ValidationMetrics:
    """The metrics at the best step. They are None for a model without a learning curve."""

    rows: int
    auc: float | None
    logloss: float | None


@dataclass(frozen=True)
class TrainingResult:
    """The field names are the `--json` keys."""

    model: str
    bundle: str  # The bundle's directory.
    rows: int
    valid: ValidationMetrics
    seconds: float


def run_training(
    spec: Spec, store: Store, worker_count: int, hosts: str | None, on_spark: bool, warm_start: str | None
) -> TrainingResult:
    """Train the spec's model on the stored features, or reuse a finished run."""
    worker_count, launcher = choose_launcher(worker_count, hosts, on_spark)
    validate_model_config(spec, worker_count)
    manifest = load_manifest(spec, store)
    bundle = train_model(spec, store, manifest, worker_count, warm_start=warm_start, launcher=launcher)
    info = read_bundle_info(bundle)
    best = info.best_validation
    valid = ValidationMetrics(info.valid.rows, best.valid_auc if best else None, best.valid_logloss if best else None)
    return TrainingResult(info.model, bundle, info.train.rows, valid, info.seconds)


def prepare_training(spec: Spec, store: Store, warm_start: str | None) -> str:
    """Write the files that an external launcher's workers read, and return the run's directory."""
    validate_model_config(spec)
    job = make_training_job(spec, store, load_manifest(spec, store), warm_start=warm_start)
    prepare_run(job)
    return job.output
