"""The sampling variance of a linear combination of several prediction sets' metrics, overall or in each slice.

Each row has an influence on a metric: its weight times its loss minus the mean or, for AUC, its DeLong placement minus
the AUC. Influences are summed within a cluster (a user or page) before they are squared, since its rows are correlated.

That variance is too small if a class is rare: with one click, the click's AUC influence is exactly 0. As in the
Agresti-Coull interval, the variance therefore includes pseudo-observations of each class, which are scored like random
rows and have the class's mean weight. Their effect shrinks as 1 / clicks.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ctr_models.metrics.accumulator import DEFAULT_THRESHOLD
from ctr_models.metrics.aggregation import ColumnArrays, ExternalAggregator, open_temporary_file
from ctr_models.metrics.alignment import AlignedBatch, AlignedPredictions
from ctr_models.metrics.functional import compute_row_losses, count_ranked_below
from ctr_models.metrics.histogram import ScoreHistogram

METRIC_NAMES = ("auc", "logloss", "calibration")
# About z**2. With no click, the logloss interval then allows for 3.9 of them; the exact Poisson bound is 3.7.
_PSEUDO_OBSERVATIONS_PER_CLASS = 4


@dataclass
class SampleEstimate:
    """One metric on one sample of rows."""

    values: np.ndarray  # One per prediction set.
    variance: float  # The sampling variance of their linear combination.
    cluster_count: int  # For AUC, only the clusters that contain the rarer class; for calibration, a click.


@dataclass
class SliceEstimates:
    row_count: int
    metrics: dict[str, SampleEstimate]  # Only those that are defined on the slice's rows.


def _invert(values: np.ndarray) -> np.ndarray:
    """Return 1 / `values`, and 0 where a value is 0."""
    return np.divide(1, values, out=np.zeros(values.shape), where=values > 0)


class _SetStatistics:
    """One prediction set's metrics in each slice, and the influence of a row on them.

    The DeLong placements are memory-mapped: for each slice and score, the fraction of the other class that it ranks
    correctly.
    """

    def __init__(self, histogram: ScoreHistogram, slice_count: int) -> None:
        sums: ColumnArrays = defaultdict(lambda: np.zeros(slice_count))
        for batch in histogram.iter_group_sums(DEFAULT_THRESHOLD):
            for name, column in batch.items():
                sums[name][batch["group"]] = column
        self._slice_count = slice_count
        # Both are [label, slice].
        self.class_counts = np.stack([sums["rows"] - sums["clicks"], sums["clicks"]])
        self.class_weights = np.stack([sums["negatives"], sums["positives"]])
        self._inverse_class_weights = _invert(self.class_weights)
        self.inverse_total_weights = _invert(self.class_weights.sum(axis=0))
        self.values = {
            "auc": sums["concordant_pairs"] * _invert(self.class_weights.prod(axis=0)),
            "logloss": sums["loss_sum"] * self.inverse_total_weights,
            "calibration": sums["score_sum"] * self._inverse_class_weights[1],
        }
        self._sort_keys, self._as_negative, self._as_positive = self._map_placements(histogram)

    def _make_sort_keys(self, slice_ids: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """NumPy orders complex numbers by their real part, and then by their imaginary part."""
        return scores if self._slice_count == 1 else slice_ids + 1j * scores

    def _map_placements(self, histogram: ScoreHistogram) -> list[np.ndarray]:
        files = [open_temporary_file(self) for _ in range(3)]
        in_earlier_slices = self.class_weights.cumsum(axis=1) - self.class_weights
        in_earlier_batches = np.zeros((2, 1))
        for bins in histogram.bins:
            slice_ids, weights = bins["group"], np.stack([bins["negatives"], bins["positives"]])
            below = np.stack([count_ranked_below(row) for row in weights]) + in_earlier_batches
            fractions = (below - in_earlier_slices[:, slice_ids]) * self._inverse_class_weights[:, slice_ids]
            columns = (self._make_sort_keys(slice_ids, bins["score"]), 1 - fractions[1], fractions[0])
            for file, column in zip(files, columns, strict=True):
                column.tofile(file)
            in_earlier_batches += weights.sum(axis=1, keepdims=True)
        return [np.memmap(file, column.dtype, "r") for file, column in zip(files, columns, strict=True)]

    def compute_influences(self, slice_ids: np.ndarray, scores: np.ndarray) -> ColumnArrays:
        """Return, for each metric, each row's influence with weight 1, if its label were 0 and 1. [2, rows]."""
        # Searching for sorted values is several times faster.
        order, indices = np.argsort(scores), np.empty(len(scores), np.int64)
        indices[order] = np.searchsorted(self._sort_keys, self._make_sort_keys(slice_ids, scores)[order])
        placements = np.stack([self._as_negative[indices], self._as_positive[indices]])
        losses = np.stack([compute_row_losses(0, scores), compute_row_losses(1, scores)])
        auc, logloss, calibration = (self.values[metric][slice_ids] for metric in METRIC_NAMES)
        inverse_class_weights = self._inverse_class_weights[:, slice_ids]
        return {
            "auc": (placements - auc) * inverse_class_weights,
            "logloss": (losses - logloss) * self.inverse_total_weights[slice_ids],
            "calibration": np.stack([scores, scores - calibration]) * inverse_class_weights[1],
        }


def estimate_slices(
    predictions: AlignedPredictions, coefficients: np.ndarray, slice_column: str | None = None
) -> dict[int, SliceEstimates]:
    """Estimate the metrics in each non-empty slice, by its id. Without `slice_column`, all rows are in slice 0.

    `coefficients` defines the linear combination, and has one element per prediction set.
    """
    slice_count = predictions.slice_counts.get(slice_column, 0) if slice_column else 1

    def get_slice_ids(batch: AlignedBatch) -> np.ndarray:
        return batch.slice_ids[slice_column] if slice_column else np.zeros(len(batch.labels), np.int8)

    def sum_by_slice(slice_ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(slice_ids, values, slice_count)

    # First pass: the metrics of each prediction set.
    histograms, row_count = [ScoreHistogram() for _ in coefficients], 0
    for batch in predictions:
        row_count += len(batch.labels)
        for histogram, scores in zip(histograms, batch.scores, strict=True):
            histogram.add_batch(batch.labels, scores, get_slice_ids(batch), batch.weights)
    if not row_count:
        return {}
    statistics = [_SetStatistics(histogram, slice_count) for histogram in histograms]
    class_counts, class_weights = statistics[0].class_counts, statistics[0].class_weights
    mean_weights = class_weights.sum(axis=0) * _invert(class_counts.sum(axis=0))
    pseudo_weights = np.where(class_weights > 0, class_weights * _invert(class_counts), mean_weights)

    # Second pass: the influences, summed by cluster.
    cluster_sums = ExternalAggregator("slice_id", "cluster_id")
    pseudo_sums = {metric: np.zeros(slice_count) for metric in METRIC_NAMES}
    for batch in predictions:
        slice_ids, is_positive = get_slice_ids(batch), batch.labels > 0
        weights = np.ones(len(slice_ids)) if batch.weights is None else batch.weights
        influences = {metric: np.zeros((2, len(slice_ids))) for metric in METRIC_NAMES}
        for coefficient, set_statistics, scores in zip(coefficients, statistics, batch.scores, strict=True):
            for metric, influence in set_statistics.compute_influences(slice_ids, scores).items():
                influences[metric] += coefficient * influence
        columns = {"negatives": weights * ~is_positive, "positives": weights * is_positive}
        for metric, influence in influences.items():
            columns[metric] = weights * np.where(is_positive, influence[1], influence[0])
            squares = np.square(influence * pseudo_weights[:, slice_ids]).sum(axis=0)
            pseudo_sums[metric] += sum_by_slice(slice_ids, weights * squares)
        cluster_sums.add_batch({"slice_id": slice_ids, "cluster_id": batch.cluster_ids, **columns})

    totals: ColumnArrays = defaultdict(lambda: np.zeros(slice_count))
    for sums in cluster_sums:
        has_class = {name: sums[name] > 0 for name in ("negatives", "positives")}
        terms = {metric: np.square(sums[metric]) for metric in METRIC_NAMES} | has_class
        for name, term in (terms | {"clusters": has_class["negatives"] | has_class["positives"]}).items():
            totals[name] += sum_by_slice(sums["slice_id"], term)

    cluster_counts = {
        "auc": np.minimum(totals["negatives"], totals["positives"]),
        "logloss": totals["clusters"],
        "calibration": totals["positives"],
    }
    estimates = {index: SliceEstimates(int(count), {}) for index, count in enumerate(class_counts.sum(axis=0)) if count}
    for metric, counts in cluster_counts.items():
        values = np.column_stack([set_statistics.values[metric] for set_statistics in statistics])
        pseudo_variances = _PSEUDO_OBSERVATIONS_PER_CLASS * pseudo_sums[metric] * statistics[0].inverse_total_weights
        variances = totals[metric] * counts / np.maximum(counts - 1, 1) + pseudo_variances
        for index in np.flatnonzero(counts).tolist():
            estimates[index].metrics[metric] = SampleEstimate(values[index], variances[index], int(counts[index]))
    return estimates
