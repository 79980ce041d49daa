"""Training runs in a store, and the pointer to each spec's latest model.

A run's directory is named by its job's hash, so a finished run is reused and an interrupted run resumes.
"""

from ctr_models.bundle import RunPaths, Scorer, load_bundle
from ctr_models.common import files
from ctr_models.common.progress import logger
from ctr_models.common.records import load_optional_record, save_record
from ctr_models.data.splits import Splits, make_splits
from jobs.storage.lock import acquire_lock
from jobs.storage.store import Store, get_bundle_name
from jobs.storage.table_usage import record_table_usage
from schemas.base import VersionedRecord
from schemas.errors import UserError
from schemas.manifest import Manifest
from schemas.spec import Spec
lazy from ctr_models.classic.unused_settings import find_unused_settings
lazy from ctr_models.data.petastorm_reader import require_petastorm
lazy from ctr_models.distributed.launch import Launcher, run_training
lazy from ctr_models.distributed.launchers import require_horovod
lazy from ctr_models.training.backend import get_backend
lazy from ctr_models.training.job import TrainingJob


class _LatestRunPointer(VersionedRecord):
    run: str  # A directory name.


def validate_model_config(spec: Spec, worker_count: int = 1) -> None:
    """Raise `UserError` for invalid model settings or a missing optional dependency, without reading any data."""
    if worker_count < 1:
        raise UserError(f"--workers is {worker_count}. It must be at least 1.")
    backend = get_backend(spec.model.name)
    backend.validate_spec(spec)
    if spec.train.reader == "petastorm":
        require_petastorm()
    if worker_count > 1 and backend.supports_distributed:
        require_horovod()


def warn_of_unused_settings(spec: Spec) -> None:
    if keys := find_unused_settings(spec):
        name = spec.model.name
        logger.warning("%s does not use %s. `clickmill models %s` lists its own settings.", name, ", ".join(keys), name)


def make_training_job(
    spec: Spec, store: Store, manifest: Manifest, splits: Splits | None = None, warm_start: str | None = None
) -> TrainingJob:
    """Return a job whose output directory is in `store`. `splits` defaults to the spec's `split` section."""
    splits = splits or make_splits(manifest, spec.split, spec.train.seed)
    job = TrainingJob(
        manifest=manifest, spec=spec, splits=splits, output=store.get_models_directory(spec.name), warm_start=warm_start
    )
    return job.model_copy(update={"output": f"{job.output}/{job.config_hash}"})


def train_model(
    spec: Spec,
    store: Store,
    manifest: Manifest,
    worker_count: int = 1,
    splits: Splits | None = None,
    warm_start: str | None = None,
    launcher: Launcher | None = None,
    update_latest: bool = True,
) -> str:
    """Train the spec's model, or reuse a finished run, and return the bundle's directory.

    Experiments pass `update_latest=False`, so that `get_latest_bundle` does not return their models.
    """
    job = make_training_job(spec, store, manifest, splits, warm_start)
    warn_of_unused_settings(spec)
    record_table_usage(store, spec)
    with acquire_lock(f"{job.output}.lock"):
        if files.exists(job.paths.record_file):
            logger.info("This model is already trained: %s", job.output)
        run_training(job, worker_count, launcher)
    if update_latest:
        write_latest_run(store, spec.name, get_bundle_name(job.output))
    return job.output


def load_intact_bundle(bundle: str) -> Scorer:
    """Like `load_bundle`, but any kind of damage raises `UserError`."""
    try:
        return load_bundle(bundle)
    except (ValueError, KeyError, RuntimeError) as error:
        raise UserError(f"Cannot load the bundle {bundle}: {type(error).__name__}: {error}") from None


def write_latest_run(store: Store, spec_name: str, run: str) -> None:
    save_record(_get_pointer_location(store, spec_name), _LatestRunPointer(run=run))


def read_latest_run(store: Store, spec_name: str) -> str | None:
    """Return the directory name of the model that was last trained, requested again or made the champion."""
    pointer = load_optional_record(_LatestRunPointer, _get_pointer_location(store, spec_name))
    return pointer.run if pointer else None


def get_latest_bundle(spec: Spec, store: Store) -> str:
    """Return the location of the bundle that `read_latest_run` names."""
    if run := read_latest_run(store, spec.name):
        bundle = f"{store.get_models_directory(spec.name)}/{run}"
        if files.exists(RunPaths(bundle).record_file):
            return bundle
    raise UserError(f"{store.root} contains no trained model of '{spec.name}'. Run `clickmill train` first.")


def _get_pointer_location(store: Store, spec_name: str) -> str:
    return f"{store.get_models_directory(spec_name)}/latest.json"


def copy_bundle(source: str, target: str, excluded_prefixes: tuple[str, ...] = ()) -> None:
    """Copy the files of the bundle `source` whose relative paths start with none of `excluded_prefixes`."""
    record_file = RunPaths(source).record_file
    names = [name for name in files.list_files(source) if not name.startswith(excluded_prefixes)]
    # The record is copied last, because it commits the bundle.
    for name in sorted(names, key=lambda name: f"{source}/{name}" == record_file):
        files.write_bytes(f"{target}/{name}", files.read_bytes(f"{source}/{name}"))
