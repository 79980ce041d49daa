"""Trains and evaluates an experiment for each seed and fold. Finished runs are reused."""

from dataclasses import dataclass

from ctr_models.bundle import BundleInfo, load_bundle, read_bundle_info
from ctr_models.common import files
from ctr_models.common.progress import logger
from ctr_models.common.records import load_record, save_record
from ctr_models.data.splits import make_splits
from ctr_models.metrics.intervals import estimate_metrics
from jobs.analysis.comparison.experiments import Experiment
from jobs.analysis.comparison.noise import write_noisy_table
from jobs.analysis.evaluation.predictions import EvaluationMetrics, score_test_rows
from jobs.analysis.validation_rows import write_validation_predictions
from jobs.storage.parquet import read_batches
from jobs.storage.store import Store
from jobs.training.runs import train_model, validate_model_config
from schemas.base import VersionedRecord, compute_config_hash
from schemas.manifest import Manifest
from schemas.spec import Spec


class ValidationMetrics(VersionedRecord):
    """A metric is None if it is undefined, as without validation rows."""

    auc: float | None
    logloss: float | None


@dataclass
class ExperimentRun:
    seed: int
    fold: int
    bundle_path: str
    predictions_path: str
    info: BundleInfo
    metrics: EvaluationMetrics
    valid: ValidationMetrics


class ExperimentRunner:
    """Runs experiments on the splits of `spec`: every fold of a k-fold split, or else its single split."""

    def __init__(self, spec: Spec, store: Store, manifest: Manifest, seed_count: int, worker_count: int) -> None:
        self._store, self._manifest = store, manifest
        self._seed_count, self._worker_count = seed_count, worker_count
        self._directory = f"{store.get_reports_directory(spec.name)}/runs"
        split_configs = [spec.split]
        if spec.split.method == "kfold":
            split_configs = [spec.split.model_copy(update={"fold": fold}) for fold in range(spec.split.folds)]
        # One seed splits the rows for all runs. Otherwise a random split would give each seed different test rows.
        self._folds = [(config, make_splits(manifest, config, spec.train.seed)) for config in split_configs]

    def run_experiment(self, experiment: Experiment) -> list[list[ExperimentRun]]:
        """Return the runs, indexed [seed][fold]."""
        validate_model_config(experiment.spec, self._worker_count)
        manifest = self._manifest
        if experiment.noise:
            manifest = write_noisy_table(manifest, experiment.noise, self._directory)
        first_seed = experiment.spec.train.seed
        return [
            [self._run_fold(experiment, manifest, seed, fold) for fold in range(len(self._folds))]
            for seed in range(first_seed, first_seed + self._seed_count)
        ]

    def _run_fold(self, experiment: Experiment, manifest: Manifest, seed: int, fold: int) -> ExperimentRun:
        logger.info("%s, seed %d%s", experiment.name, seed, f", fold {fold}" if len(self._folds) > 1 else "")
        split_config, splits = self._folds[fold]
        train_config = experiment.spec.train.model_copy(update={"seed": seed})
        spec = experiment.spec.model_copy(update={"split": split_config, "train": train_config})
        bundle_path = train_model(spec, self._store, manifest, self._worker_count, splits, update_latest=False)
        info = read_bundle_info(bundle_path)
        # The creation time distinguishes this bundle from a deleted one with the same settings.
        run_directory = f"{self._directory}/{compute_config_hash([bundle_path, info.created])}"
        predictions_path, metrics_path = f"{run_directory}/predictions.parquet", f"{run_directory}/measures.json"
        if not (files.exists(metrics_path) and files.exists(predictions_path)):
            metrics = score_test_rows(spec, self._store, manifest, load_bundle(bundle_path), predictions_path)
            save_record(metrics_path, metrics)
        metrics = load_record(EvaluationMetrics, metrics_path)
        valid = _load_validation_metrics(spec, manifest, bundle_path, info, run_directory)
        return ExperimentRun(seed, fold, bundle_path, predictions_path, info, metrics, valid)


def _load_validation_metrics(
    spec: Spec, manifest: Manifest, bundle_path: str, info: BundleInfo, run_directory: str
) -> ValidationMetrics:
    """Read the learning curve, or score all validation rows if the curve is of a sample, which differs by model."""
    if info.valid.rows <= spec.train.valid_rows:
        best = info.best_validation
        assert best
        return ValidationMetrics(auc=best.valid_auc, logloss=best.valid_logloss)
    metrics_path, predictions_path = f"{run_directory}/validation.json", f"{run_directory}/validation.parquet"
    if not files.exists(metrics_path):
        write_validation_predictions(bundle_path, manifest, predictions_path)
        estimates = estimate_metrics([[read_batches(predictions_path)]], [], manifest.keys)
        auc, logloss = (interval.value if interval else None for interval in (estimates.auc, estimates.logloss))
        save_record(metrics_path, ValidationMetrics(auc=auc, logloss=logloss))
        files.remove_path(predictions_path)
    return load_record(ValidationMetrics, metrics_path)
