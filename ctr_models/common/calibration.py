"""Calibration: Platt scaling of logits, with the correction for negative downsampling, and its numeric counterpart."""

from functools import partial
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

# Precisions of a Gaussian prior on the slope and the shift, centered on the identity. The prior keeps the correction
# small when there are few clicks, and finite when there are none.
_PRIOR_PRECISION = np.array([25.0, 4.0])
_MIN_SLOPE = 0.05
_MAX_ABS_LOGIT = 30.0
_MAX_LOG_SLOPE = 2.0
_MIN_MEAN_ROW_COUNT = 20  # With fewer, a `MeanCalibrator` would fit noise.


def fit_logit_correction(
    base_logits: np.ndarray,
    inputs: np.ndarray,
    labels: np.ndarray,
    precision: np.ndarray | float,
    row_weights: np.ndarray | None = None,
    **options: Any,
) -> np.ndarray:
    """Return the MAP weights w [D] of the model p = sigmoid(`base_logits` [N] + w @ `inputs` [D, N]).

    The prior on w is a zero-mean Gaussian with `precision`. `row_weights` [N] are normalized to a mean of 1.
    `options` go to `scipy.optimize.minimize`.
    """
    from scipy import optimize  # Importing SciPy takes 0.4 s, and scoring does not need it.
    from scipy.special import expit, log_expit

    signs = 2.0 * labels - 1
    multipliers = 1.0 if row_weights is None else row_weights / (row_weights.mean(dtype=np.float64) or 1)

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = base_logits + weights @ inputs
        loss = (precision * weights) @ weights / 2 - (multipliers * log_expit(signs * logits)).sum()
        return loss, inputs @ (multipliers * (expit(logits) - labels)) + precision * weights

    return optimize.minimize(compute_loss_and_gradient, np.zeros(len(inputs)), jac=True, method="L-BFGS-B", **options).x


class Calibrator(BaseModel, frozen=True):
    """p = sigmoid(slope * (logit + ln negative_rate) + intercept). `slope` is positive, so ranks are preserved."""

    negative_rate: float = 1.0
    slope: float = 1.0
    intercept: float = 0.0

    @classmethod
    def fit(
        cls, logits: np.ndarray, labels: np.ndarray, negative_rate: float = 1.0, weights: np.ndarray | None = None
    ) -> Self:
        """Return the MAP estimate for `logits` [N] and `labels` [N] of rows that were not downsampled.

        `negative_rate` is the fraction of negatives that the model was trained on. `weights` [N] have a positive sum.
        """
        if not len(logits):
            return cls(negative_rate=negative_rate)
        corrected = (logits.astype(np.float64) + np.log(negative_rate)).clip(-_MAX_ABS_LOGIT, _MAX_ABS_LOGIT)
        mean_logit = np.average(corrected, weights=weights)
        inputs = np.stack([corrected - mean_logit, np.ones(len(logits))])
        slope_delta, shift = fit_logit_correction(corrected, inputs, labels, _PRIOR_PRECISION, weights, tol=1e-12)
        slope = max(1 + slope_delta, _MIN_SLOPE)
        return cls(negative_rate=negative_rate, slope=slope, intercept=shift + (1 - slope) * mean_logit)

    def predict_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Return float64 probabilities strictly between 0 and 1."""
        calibrated = self.slope * (logits.astype(np.float64) + np.log(self.negative_rate)) + self.intercept
        return 1 / (1 + np.exp(-calibrated.clip(-_MAX_ABS_LOGIT, _MAX_ABS_LOGIT)))


def apply_signed_log(values: np.ndarray) -> np.ndarray:
    """Return sign(x) ln(1 + |x|)."""
    return np.sign(values) * np.log1p(np.abs(values))


def invert_signed_log(logs: np.ndarray) -> np.ndarray:
    return np.sign(logs) * np.expm1(np.abs(logs))


class MeanCalibrator(BaseModel, frozen=True):
    """mean = scale * invert_signed_log(slope * prediction) + intercept, for a prediction of a value's signed log.

    Inverting the log alone would underestimate the mean. A slope of 1 suits log-normal values, and a slope near 0 suits
    values that are mostly 0.
    """

    slope: float
    scale: float
    intercept: float

    @classmethod
    def fit(cls, predictions: np.ndarray, values: np.ndarray, weights: np.ndarray, is_signed: bool) -> "MeanCalibrator":
        """Match the weighted mean of `values`, with the slope that minimizes the squared error.

        Unless `is_signed`, the intercept is 0, so that no mean is negative.
        """
        if len(values) < _MIN_MEAN_ROW_COUNT:
            return cls(slope=1, scale=1, intercept=0)
        from scipy import optimize

        values = values.astype(np.float64)
        compute_mean = partial(np.average, weights=weights)
        mean_value = compute_mean(values)

        def fit_with_slope(slope: float) -> "MeanCalibrator":
            inverted = invert_signed_log(slope * predictions)
            mean_inverted = compute_mean(inverted)
            if not is_signed and mean_inverted and mean_value > 0:
                return cls(slope=slope, scale=mean_value / mean_inverted, intercept=0)
            deviations = inverted - mean_inverted
            scale = max(0, compute_mean(deviations * (values - mean_value)) / (compute_mean(deviations**2) or 1))
            return cls(slope=slope, scale=scale, intercept=mean_value - scale * mean_inverted)

        def compute_squared_error(slope: float) -> float:
            return compute_mean((fit_with_slope(slope).predict_means(predictions) - values) ** 2)

        bounds = _MIN_SLOPE, _MAX_LOG_SLOPE
        return fit_with_slope(optimize.minimize_scalar(compute_squared_error, bounds=bounds, options={"xatol": 1e-3}).x)

    def predict_means(self, predictions: np.ndarray) -> np.ndarray:
        return self.scale * invert_signed_log(self.slope * predictions) + self.intercept
