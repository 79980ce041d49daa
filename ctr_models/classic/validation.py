"""Validation on an in-memory sample."""

import time
from typing import Any

import numpy as np

from ctr_models.bundle import LabelCounts, TrainingResult, ValidationResult
from ctr_models.classic.sampling import RowSample
from ctr_models.training.early_stopping import EarlyStopping, evaluate_logits


class SampleValidator:
    """Records the learning curve on `sample`, and the training time since its construction.

    `negative_rate` is the downsampling rate that the logits must be corrected for.
    """

    def __init__(self, sample: RowSample, negative_rate: float) -> None:
        self._start_time = time.monotonic()
        self.sample, self._negative_rate = sample, negative_rate
        self.early_stopping = EarlyStopping()

    def record_logits(self, step: int, logits: np.ndarray) -> None:
        """Record the metrics of the validation rows' `logits` after `step` passes over the training rows."""
        calibrator, logloss, auc = evaluate_logits(logits, self.sample.labels, self._negative_rate, self.sample.weights)
        result = ValidationResult(step=step, epoch=step, train_loss=None, valid_logloss=logloss, valid_auc=auc)
        self.early_stopping.record_validation(result, calibrator)

    def make_result(self, train_counts: LabelCounts, **details: Any) -> TrainingResult:
        best = self.early_stopping.get_best()
        return TrainingResult(
            calibrator=best.calibrator,
            train=train_counts,
            valid=self.sample.split_counts,
            seconds=time.monotonic() - self._start_time,
            curve=self.early_stopping.curve,
            best_step=best.check.step,
            details=details,
        )
