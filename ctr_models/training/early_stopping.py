"""Validation metrics, selection of the best model, and early stopping, for all backends."""

from collections.abc import Callable
from contextvars import ContextVar

import numpy as np
from pydantic import BaseModel

from ctr_models.bundle import ValidationResult
from ctr_models.common.calibration import Calibrator
from ctr_models.data.targets import TargetCalibrator
from ctr_models.metrics.functional import compute_auc, compute_logloss

# Called with each validation in this thread. It may raise, to abort the training run.
validation_observer: ContextVar[Callable[[ValidationResult], None] | None] = ContextVar("observer", default=None)


def evaluate_logits(
    logits: np.ndarray, labels: np.ndarray, negative_rate: float, weights: np.ndarray | None = None
) -> tuple[Calibrator, float | None, float | None]:
    """Fit a calibrator, and return it with the logloss and AUC of its scores. An undefined metric is None."""
    if not len(logits) or (weights is not None and not weights.any()):
        return Calibrator(negative_rate=negative_rate), None, None
    calibrator = Calibrator.fit(logits, labels, negative_rate, weights)
    scores = calibrator.predict_probabilities(logits)
    return calibrator, compute_logloss(labels, scores, weights), compute_auc(labels, scores, weights)


class BestValidation(BaseModel):
    check: ValidationResult
    calibrator: Calibrator
    target_calibrators: dict[str, TargetCalibrator] = {}  # By target name.


class EarlyStopping(BaseModel):
    """The learning curve, and the validation with the lowest logloss. Without validation rows, the last is the best."""

    curve: list[ValidationResult] = []
    best: BestValidation | None = None

    def record_validation(
        self,
        result: ValidationResult,
        calibrator: Calibrator,
        target_calibrators: dict[str, TargetCalibrator] | None = None,
    ) -> None:
        best_logloss = self.best.check.valid_logloss if self.best else None
        if best_logloss is None or result.valid_logloss is None or result.valid_logloss < best_logloss:
            self.best = BestValidation(check=result, calibrator=calibrator, target_calibrators=target_calibrators or {})
        self.curve.append(result)
        if observe := validation_observer.get():
            observe(result)

    def get_best(self) -> BestValidation:
        assert self.best, "no validation has been recorded"
        return self.best

    def should_stop(self, patience: int) -> bool:
        """Return whether at least `patience` validations have followed the best one."""
        return sum(result.step > self.get_best().check.step for result in self.curve) >= patience
