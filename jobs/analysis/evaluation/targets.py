"""The metrics of a model's other targets, on the rows where the outcome is known."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctr_models.data.targets import Target
from ctr_models.metrics.accumulator import SCORE_COLUMN, MetricAccumulator, get_weights
from ctr_models.metrics.alignment import AlignedPredictions
from ctr_models.metrics.intervals import estimate_aligned_metrics
from ctr_models.metrics.variance import METRIC_NAMES
from jobs.analysis.evaluation.results import BinaryTargetMetrics, NumericTargetMetrics
from schemas.manifest import LABEL_COLUMN, PAGE_COLUMN, USER_COLUMN, WEIGHT_COLUMN


class BinaryTargetAccumulator:
    def __init__(self, target: Target, keys: Sequence[str]) -> None:
        self._target, self._keys = target, keys
        self._metrics, self._predictions = MetricAccumulator(), AlignedPredictions(1, keys)

    def add_batch(self, rows: pa.Table) -> None:
        values = self._target.get_values(rows)
        labels = pa.array((values > 0).astype(np.int8), mask=np.isnan(values))
        columns = {LABEL_COLUMN: labels, SCORE_COLUMN: rows[self._target.score_column]}
        if WEIGHT_COLUMN in rows.column_names:
            columns[WEIGHT_COLUMN] = rows[WEIGHT_COLUMN]
        self._metrics.add_batch(pa.table(columns))
        identifiers = {
            name: rows[name] for name in (*self._keys, USER_COLUMN, PAGE_COLUMN) if name in rows.column_names
        }
        self._predictions.add_batch(0, pa.table(identifiers | columns))

    def compute_metrics(self) -> BinaryTargetMetrics:
        metrics, estimates = self._metrics.compute_overall_metrics(), estimate_aligned_metrics(self._predictions)
        return BinaryTargetMetrics(
            mean=metrics.ctr,
            positives=metrics.clicks,
            intervals={metric: getattr(estimates, metric) for metric in METRIC_NAMES},
            **metrics.model_dump(include={"rows", "normalised_entropy", *METRIC_NAMES}),
        )


class NumericTargetAccumulator:
    def __init__(self, target: Target) -> None:
        self._target, self._row_count = target, 0
        self._origin: float | None = None  # Subtracted from the values, so that their variance keeps its precision.
        self._sums = np.zeros(6)

    def add_batch(self, rows: pa.Table) -> None:
        values, weights = self._target.get_values(rows), get_weights(rows)
        if not (is_known := ~np.isnan(values)).any():
            return
        values, scores = values[is_known], rows[self._target.score_column].to_numpy()[is_known]
        weights = np.ones(len(values)) if weights is None else weights[is_known]
        self._origin = values[0] if self._origin is None else self._origin
        deviations, errors = values - self._origin, scores - values
        terms = [np.ones(len(values)), values, scores, deviations**2, errors**2, np.abs(errors)]
        self._sums += np.stack(terms) @ weights
        self._row_count += len(values)

    def compute_metrics(self) -> NumericTargetMetrics:
        if self._origin is None or not self._sums[0]:
            return NumericTargetMetrics(rows=self._row_count)
        mean, mean_score, mean_squared_deviation, mse, mae = self._sums[1:] / self._sums[0]
        variance = mean_squared_deviation - (mean - self._origin) ** 2
        return NumericTargetMetrics(
            rows=self._row_count,
            mean=mean,
            calibration=mean_score / mean if mean else None,
            rmse=math.sqrt(mse),
            mae=mae,
            r2=1 - mse / variance if variance > 0 else None,
        )


def make_target_accumulator(target: Target, keys: Sequence[str]) -> BinaryTargetAccumulator | NumericTargetAccumulator:
    return BinaryTargetAccumulator(target, keys) if target.kind == "binary" else NumericTargetAccumulator(target)
