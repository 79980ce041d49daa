"""Confidence intervals of AUC, logloss and calibration, and of their paired differences."""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy.special import stdtrit

from ctr_models.metrics.alignment import AlignedPredictions, PredictionBatches
from ctr_models.metrics.variance import METRIC_NAMES, SampleEstimate, SliceEstimates, estimate_slices

CONFIDENCE_LEVEL = 0.95
_NO_ROWS = SliceEstimates(0, {})


class ConfidenceInterval(BaseModel):
    """The bounds are None if one cluster contains every row or, for AUC, every row of a class."""

    value: float
    low: float | None = None
    high: float | None = None


class MetricEstimates(BaseModel):
    row_count: int
    unmatched_row_count: int = 0  # Rows of the largest set whose key is missing from another set, or is duplicated.
    auc: ConfidenceInterval | None
    logloss: ConfidenceInterval | None
    calibration: ConfidenceInterval | None = None


def estimate_paired_difference(
    first: PredictionBatches, second: PredictionBatches, keys: Sequence[str]
) -> MetricEstimates:
    """Estimate the metrics of `first` minus those of `second`, on the rows whose `keys` are in both."""
    return estimate_metrics([[first]], [[second]], keys)


def estimate_metrics(
    runs: Sequence[Sequence[PredictionBatches]],
    baseline_runs: Sequence[Sequence[PredictionBatches]],
    keys: Sequence[str],
) -> MetricEstimates:
    """Estimate the mean metrics of `runs`, minus those of `baseline_runs` if any. Both are indexed [seed][fold].

    An interval covers the sampling variance of the test rows and, with several seeds, the variance between seeds.
    """
    coefficients = np.array([1 / len(runs) for _ in runs] + [-1 / len(baseline_runs) for _ in baseline_runs])
    folds, total_row_count = [], 0
    for prediction_sets in zip(*runs, *baseline_runs, strict=True):
        predictions = AlignedPredictions(len(prediction_sets), keys)
        for set_index, batches in enumerate(prediction_sets):
            for table in batches:
                predictions.add_batch(set_index, table)
        folds.append(estimate_slices(predictions, coefficients).get(0, _NO_ROWS))
        total_row_count += max(predictions.row_counts)
    return _make_estimates(folds, coefficients, CONFIDENCE_LEVEL, total_row_count)


def estimate_aligned_metrics(predictions: AlignedPredictions) -> MetricEstimates:
    """Estimate the metrics of a single prediction set, or those of the first of two minus those of the second."""
    coefficients = _get_pair_coefficients(predictions)
    estimates = estimate_slices(predictions, coefficients).get(0, _NO_ROWS)
    return _make_estimates([estimates], coefficients, CONFIDENCE_LEVEL, max(predictions.row_counts))


def estimate_slice_metrics(
    predictions: AlignedPredictions, slice_column: str, confidence_level: float = CONFIDENCE_LEVEL
) -> dict[int, MetricEstimates]:
    """Return the result of `estimate_aligned_metrics` in each slice that has matched rows, by slice id."""
    coefficients = _get_pair_coefficients(predictions)
    return {
        slice_id: _make_estimates([estimates], coefficients, confidence_level, estimates.row_count)
        for slice_id, estimates in estimate_slices(predictions, coefficients, slice_column).items()
    }


def _get_pair_coefficients(predictions: AlignedPredictions) -> np.ndarray:
    return np.array([1.0, -1.0][: predictions.set_count])


def _make_estimates(
    folds: list[SliceEstimates], coefficients: np.ndarray, confidence_level: float, total_row_count: int
) -> MetricEstimates:
    intervals: dict[str, ConfidenceInterval | None] = dict.fromkeys(METRIC_NAMES)
    for metric in METRIC_NAMES:
        if all(metric in fold.metrics for fold in folds):
            maximum = 1.0 if metric == "auc" else math.inf
            bounds = (-maximum if coefficients[-1] < 0 else 0.0, maximum)
            estimates = [fold.metrics[metric] for fold in folds]
            intervals[metric] = _combine_folds(estimates, coefficients, confidence_level, *bounds)
    row_count = sum(fold.row_count for fold in folds)
    return MetricEstimates(row_count=row_count, unmatched_row_count=total_row_count - row_count, **intervals)


def _combine_folds(
    folds: list[SampleEstimate], coefficients: np.ndarray, confidence_level: float, minimum: float, maximum: float
) -> ConfidenceInterval:
    """Average the folds into one interval, clipped to [minimum, maximum]. Baselines have negative `coefficients`."""
    seed_means = np.mean([fold.values for fold in folds], axis=0)
    value = min(float(seed_means @ coefficients), maximum)
    if any(fold.cluster_count < 2 for fold in folds):
        return ConfidenceInterval(value=value)

    # Independent variance components as (variance, degrees of freedom), pooled by the Welch-Satterthwaite equation.
    components = [(fold.variance / len(folds) ** 2, fold.cluster_count - 1) for fold in folds]
    for means in (seed_means[coefficients > 0], seed_means[coefficients < 0]):
        if len(means) > 1:
            components.append((float(means.var(ddof=1)) / len(means), len(means) - 1))
    total_variance = sum(variance for variance, _ in components)
    margin = 0.0
    if total_variance:
        degrees_of_freedom = 1 / sum((variance / total_variance) ** 2 / degrees for variance, degrees in components)
        margin = stdtrit(degrees_of_freedom, (1 + confidence_level) / 2) * math.sqrt(total_variance)
    return ConfidenceInterval(value=value, low=max(value - margin, minimum), high=min(value + margin, maximum))
