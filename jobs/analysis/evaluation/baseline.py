"""The paired comparison of a model with `impressions.baseline`, the incumbent's logged probability."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from ctr_models.metrics.accumulator import SCORE_COLUMN, MetricAccumulator, MetricCurves, Metrics
from ctr_models.metrics.alignment import AlignedPredictions
from ctr_models.metrics.intervals import MetricEstimates, estimate_aligned_metrics, estimate_slice_metrics
from jobs.analysis.evaluation.results import BaselineComparison, SliceResult
from schemas.manifest import BASELINE_COLUMN, LABEL_COLUMN, WEIGHT_COLUMN

# A logged 0 or 1 is usually rounded. Its unbounded loss would flatter the model, and widen every interval.
MIN_BASELINE_SCORE = 1e-6
NO_COMPARISON = BaselineComparison(metrics=Metrics(), difference=MetricEstimates(row_count=0, auc=None, logloss=None))


def make_baseline_predictions(rows: pa.Table) -> pa.Table:
    """Return the `rows` that have a baseline score, with its clipped value as their `score`."""
    rows = rows.filter(rows[BASELINE_COLUMN].is_valid())
    scores = np.clip(rows[BASELINE_COLUMN].to_numpy(), MIN_BASELINE_SCORE, 1 - MIN_BASELINE_SCORE)
    return rows.set_column(rows.schema.get_field_index(SCORE_COLUMN), SCORE_COLUMN, pa.array(scores))


class BaselineAccumulator:
    """Accumulates the baseline's metrics and the model's paired differences from them, in bounded memory."""

    def __init__(self, keys: Sequence[str], slice_columns: Sequence[str]) -> None:
        self.clipped_row_count = 0
        self._accumulator = MetricAccumulator(slice_columns)
        self._predictions = AlignedPredictions(2, keys)

    def add_batch(self, rows: pa.Table, slice_ids: Mapping[str, np.ndarray]) -> None:
        """Add labelled rows with `score` and `_baseline`. `slice_ids` is from `MetricAccumulator.add_batch`."""
        baseline = make_baseline_predictions(rows)
        self._predictions.add_batch(0, rows, slice_ids)
        self._predictions.add_batch(1, baseline)
        is_clipped = baseline[SCORE_COLUMN].to_numpy() != baseline[BASELINE_COLUMN].to_numpy()
        self.clipped_row_count += int(is_clipped.sum())
        has_score = rows[BASELINE_COLUMN].is_valid().to_numpy()
        columns = {name: baseline[name] for name in {LABEL_COLUMN, SCORE_COLUMN, WEIGHT_COLUMN} & {*rows.column_names}}
        self._accumulator.add_batch(pa.table(columns | {name: ids[has_score] for name, ids in slice_ids.items()}))

    def compare_overall(self) -> BaselineComparison:
        metrics = self._accumulator.compute_overall_metrics()
        return BaselineComparison(metrics=metrics, difference=estimate_aligned_metrics(self._predictions))

    def compare_slices(self, slice_column: str) -> dict[int, BaselineComparison]:
        """Return the comparison in each slice that has a baseline score, by slice id."""
        metrics = {result.value: result for result in self._accumulator.compute_slice_metrics(slice_column)}
        return {
            slice_id: BaselineComparison(metrics=metrics[slice_id], difference=difference)
            for slice_id, difference in estimate_slice_metrics(self._predictions, slice_column).items()
        }

    def compute_curves(self) -> MetricCurves:
        return self._accumulator.compute_curves()


def sort_worst_first(slices: Sequence[SliceResult]) -> list[SliceResult]:
    """Sort by descending logloss difference. Significantly worse slices come first, and those with no interval last."""

    def get_sort_key(result: SliceResult) -> tuple[bool, bool, float]:
        difference = result.baseline.difference.logloss if result.baseline else None
        if difference is None or difference.low is None:
            return True, True, -difference.value if difference else np.inf
        return False, difference.low <= 0, -difference.value

    return sorted(slices, key=get_sort_key)
