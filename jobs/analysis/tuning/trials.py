"""Trains one trial, and aborts it if the pruner says so."""

import math
from collections.abc import Sequence

from optuna import TrialPruned

from ctr_models.bundle import ValidationResult, read_bundle_info
from ctr_models.classic.gbdt import GBDTConfig, make_lightgbm_parameters
from ctr_models.common.model_registry import CLASSIC_BACKENDS
from ctr_models.data.epoch_plan import RowGroupIndex
from ctr_models.distributed.launch import run_training
from ctr_models.training.backend import get_backend
from ctr_models.training.early_stopping import validation_observer
from ctr_models.training.job import TrainingJob
from ctr_models.training.validation import DIVERGED_MESSAGE
from jobs.analysis.tuning.records import Curve
from jobs.analysis.tuning.search import should_prune
from schemas.errors import UserError

# Trees whose shrinkages sum to this count as one epoch, so that a low shrinkage is not pruned for learning slowly.
_SHRINKAGE_PER_EPOCH = 3.0


def list_member_jobs(job: TrainingJob) -> list[TrainingJob]:
    """Return `job` and its blend members, indexed by `SearchGroup.member`."""
    return [job, *get_backend(job.spec.model.name).make_child_jobs(job)]


def train_with_pruning(job: TrainingJob, complete_curves: Sequence[Curve], curve: Curve) -> None:
    """Train `job`, or raise TrialPruned. A network or `gbdt` appends each validation to `curve`."""
    progress_scale = _get_progress_scale(job)

    def observe_validation(result: ValidationResult) -> None:
        curve.append(_make_curve_point(result, progress_scale))
        if should_prune(curve, complete_curves):
            raise TrialPruned

    is_iterative = job.spec.model.name == "gbdt" or job.spec.model.name not in CLASSIC_BACKENDS
    with validation_observer.set(observe_validation if is_iterative else None):
        run_training(job)


def read_curve(job: TrainingJob) -> Curve:
    """Return the learning curve of a finished job. Raise UserError if it has diverged."""
    progress_scale = _get_progress_scale(job)
    return [_make_curve_point(result, progress_scale) for result in read_bundle_info(job.output).curve]


def _make_curve_point(result: ValidationResult, progress_scale: float) -> tuple[float, float]:
    if result.valid_logloss is None or not math.isfinite(result.valid_logloss):
        raise UserError(DIVERGED_MESSAGE)
    return result.epoch * progress_scale, result.valid_logloss


def _get_progress_scale(job: TrainingJob) -> float:
    """Return the progress for each unit of `ValidationResult.epoch`, which for `gbdt` is a tree."""
    if job.spec.model.name != "gbdt":
        return 1.0
    config = GBDTConfig.from_dict(job.spec.model.hyperparameters, "model")
    row_count = RowGroupIndex.build(job.manifest, job.splits.train).get_sampled_row_count(job.spec.train.negative_rate)
    parameters = make_lightgbm_parameters(config, min(round(row_count), config.sample_rows), input_count=1)
    return parameters["learning_rate"] / _SHRINKAGE_PER_EPOCH
