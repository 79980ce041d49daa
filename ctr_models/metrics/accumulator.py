"""Metrics of a stream of predictions: overall, per user and page (GAUC), and sliced by any column."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from ctr_models.metrics.histogram import ScoreHistogram
from schemas.errors import UserError
from schemas.manifest import LABEL_COLUMN, PAGE_COLUMN, USER_COLUMN, WEIGHT_COLUMN

SCORE_COLUMN = "score"
DEFAULT_THRESHOLD = 0.5
MAX_SLICES = 100_000
_ROC_STEPS_PER_AXIS = 100
_CALIBRATION_BIN_COUNT = 10


class Metrics(BaseModel):
    """A metric is None if it is undefined on these rows. The field names are stored, and are `--json` keys.

    `rows` and `clicks` are counts. Every other field uses the rows' weights, if they have any.
    """

    rows: int = 0
    clicks: int = 0
    ctr: float | None = None
    auc: float | None = None
    logloss: float | None = None
    normalised_entropy: float | None = None  # Logloss divided by that of always predicting these rows' CTR.
    calibration: float | None = None  # Predicted clicks divided by observed clicks.
    rmse: float | None = None
    accuracy: float | None = None
    precision: float | None = None
    recall: float | None = None
    f1: float | None = None


class OverallMetrics(Metrics):
    auc_within_users: float | None = None  # GAUC by user, weighted by the sum of its rows' weights.
    auc_within_pages: float | None = None  # GAUC by page, weighted by the mean of its rows' weights.


class SliceMetrics(Metrics):
    value: Any = None  # Of the slice column.


class MetricCurves(BaseModel):
    roc: list[tuple[float, float]]  # (false positive rate, true positive rate)
    calibration: list[tuple[float, float]]  # (mean score, CTR) of each score decile


def drop_unlabelled_rows(table: pa.Table) -> pa.Table:
    return table.filter(table[LABEL_COLUMN].is_valid()) if table[LABEL_COLUMN].null_count else table


def get_weights(table: pa.Table) -> np.ndarray | None:
    """Return the weights of labelled rows, or None if `table` has no `_weight` column."""
    return table[WEIGHT_COLUMN].to_numpy() if WEIGHT_COLUMN in table.column_names else None


class MetricAccumulator:
    """Accumulates predictions in bounded memory. A score of at least `threshold` counts as a predicted click.

    `slice_option` is the option or spec key that lists `slice_columns`, for error messages.
    """

    def __init__(
        self, slice_columns: Sequence[str] = (), threshold: float = DEFAULT_THRESHOLD, slice_option: str = "--by"
    ) -> None:
        self._threshold, self._slice_option = threshold, slice_option
        self._histogram = ScoreHistogram()
        self._gauc_histograms = {USER_COLUMN: ScoreHistogram(), PAGE_COLUMN: ScoreHistogram()}
        self._slice_histograms = {name: ScoreHistogram() for name in slice_columns}
        self._slice_ids: dict[str, dict[Any, int]] = {name: {} for name in slice_columns}

    def add_batch(self, table: pa.Table) -> dict[str, np.ndarray]:
        """Add rows with `label`, `score`, the slice columns and, optionally, `_user`, `_page` and `_weight`.

        Unlabelled rows are ignored. Returns, for each slice column, the other rows' indices into `get_slice_values`.
        Raises UserError if a slice column exceeds MAX_SLICES distinct values.
        """
        table = drop_unlabelled_rows(table)
        labels, scores = table[LABEL_COLUMN].to_numpy(), table[SCORE_COLUMN].to_numpy()
        weights = get_weights(table)
        self._histogram.add_batch(labels, scores, weights=weights)
        for name in self._gauc_histograms.keys() & table.column_names:
            has_group, groups = table[name].is_valid().to_numpy(), table[name].drop_null().to_numpy()
            group_weights = None if weights is None else weights[has_group]
            self._gauc_histograms[name].add_batch(labels[has_group], scores[has_group], groups, group_weights)
        slice_ids = {name: self._assign_slice_ids(name, table[name]) for name in self._slice_histograms}
        for name, histogram in self._slice_histograms.items():
            histogram.add_batch(labels, scores, slice_ids[name], weights)
        return slice_ids

    def get_slice_values(self, name: str) -> list[Any]:
        """Return the distinct values of the column `name`, in order of first occurrence."""
        return list(self._slice_ids[name])

    def _assign_slice_ids(self, name: str, column: pa.ChunkedArray) -> np.ndarray:
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
        ids_by_value = self._slice_ids[name]
        ids = [ids_by_value.setdefault(value, len(ids_by_value)) for value in encoded.dictionary.to_pylist()]
        if len(ids_by_value) > MAX_SLICES:
            raise UserError(
                f"{self._slice_option} {name}: the column has over {MAX_SLICES:,} values. Choose a coarser one."
            )
        return np.array(ids, np.int32)[encoded.indices.to_numpy()]

    def compute_overall_metrics(self) -> OverallMetrics:
        return OverallMetrics(
            **dict(self._iter_group_metrics(self._histogram)).get(0, {}),
            auc_within_users=self._gauc_histograms[USER_COLUMN].compute_mean_auc(weight_by_row_count=True),
            auc_within_pages=self._gauc_histograms[PAGE_COLUMN].compute_mean_auc(),
        )

    def compute_slice_metrics(self, name: str) -> list[SliceMetrics]:
        """Return the metrics of each value of the column `name`, sorted by value with null last."""
        values = self.get_slice_values(name)
        slices = [
            SliceMetrics(value=values[slice_id], **metrics)
            for slice_id, metrics in self._iter_group_metrics(self._slice_histograms[name])
        ]
        return sorted(slices, key=lambda metrics: (metrics.value is None, metrics.value))

    def compute_curves(self) -> MetricCurves:
        histogram = self._histogram
        positive_weight, negative_weight = histogram.positive_weight, histogram.negative_weight
        if not positive_weight + negative_weight:
            return MetricCurves(roc=[], calibration=[])
        roc = np.empty((0, 2))
        if positive_weight and negative_weight:
            cumulative = histogram.compute_cumulative_counts(
                positive_weight / _ROC_STEPS_PER_AXIS, negative_weight / _ROC_STEPS_PER_AXIS
            )
            below_threshold = cumulative[::-1, [1, 0]]  # (negatives, positives), from the highest threshold down.
            roc = 1 - below_threshold / below_threshold[0]

        bin_size = (positive_weight + negative_weight) / _CALIBRATION_BIN_COUNT
        positives, negatives, score_sums = np.diff(histogram.compute_cumulative_counts(bin_size, bin_size), axis=0).T
        calibration = np.column_stack([score_sums, positives]) / (positives + negatives)[:, None]
        return MetricCurves(roc=roc.tolist(), calibration=calibration.tolist())

    def _iter_group_metrics(self, histogram: ScoreHistogram) -> Iterator[tuple[int, dict[str, Any]]]:
        for batch in histogram.iter_group_sums(self._threshold):
            for sums in pa.table(batch).to_pylist():
                yield sums.pop("group"), _compute_metrics(**sums)


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def _compute_metrics(
    rows: int,
    clicks: int,
    positives: float,
    negatives: float,
    concordant_pairs: float,
    loss_sum: float,
    score_sum: float,
    squared_error_sum: float,
    true_positives: float,
    false_positives: float,
) -> dict[str, Any]:
    total_weight = positives + negatives
    if not total_weight:
        return {"rows": rows, "clicks": clicks}
    constant_loss_sum = -sum(weight * math.log(weight / total_weight) for weight in (positives, negatives) if weight)
    return {
        "rows": rows,
        "clicks": clicks,
        "ctr": positives / total_weight,
        "auc": _divide_or_none(concordant_pairs, positives * negatives),
        "logloss": loss_sum / total_weight,
        "normalised_entropy": _divide_or_none(loss_sum, constant_loss_sum),
        "calibration": _divide_or_none(score_sum, positives),
        "rmse": math.sqrt(squared_error_sum / total_weight),
        "accuracy": (true_positives + negatives - false_positives) / total_weight,
        "precision": _divide_or_none(true_positives, true_positives + false_positives),
        "recall": _divide_or_none(true_positives, positives),
        "f1": _divide_or_none(2 * true_positives, positives + true_positives + false_positives),
    }
