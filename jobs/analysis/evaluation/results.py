"""The metrics of one evaluation, and their `--json` form."""

from typing import Any, Literal

from pydantic import BaseModel

from ctr_models.metrics.accumulator import MetricCurves, Metrics, OverallMetrics, SliceMetrics
from ctr_models.metrics.intervals import ConfidenceInterval, MetricEstimates
from ctr_models.metrics.variance import METRIC_NAMES
from schemas.base import VersionedRecord

_BASELINE_METRICS = {"auc", "logloss"}


class BaselineComparison(BaseModel):
    """The model against `impressions.baseline`, on the rows that have a baseline score."""

    metrics: Metrics  # The baseline's.
    difference: MetricEstimates  # The model's metrics minus the baseline's.

    def get_model_metric(self, metric: str) -> float | None:
        """Return the model's `metric` on the same rows."""
        difference = getattr(self.difference, metric)
        return difference and getattr(self.metrics, metric) + difference.value

    def to_json(self, total_row_count: int) -> dict[str, Any]:
        counts = {"rows": self.metrics.rows, "missing_rows": total_row_count - self.metrics.rows}
        return {
            "baseline": self.metrics.model_dump(include=_BASELINE_METRICS),
            "baseline_difference": counts | self.difference.model_dump(include=_BASELINE_METRICS),
        }


class SliceResult(SliceMetrics):
    intervals: MetricEstimates | None = None
    baseline: BaselineComparison | None = None

    def to_json(self) -> dict[str, Any]:
        result = self.model_dump(mode="json", exclude={"intervals", "baseline"})
        return result | _dump_estimates(self.intervals, self.baseline, self.rows)


class TargetMetrics(BaseModel):
    """The metrics of an extra target. The field names are `--json` keys."""

    rows: int  # Those with a known outcome.
    mean: float | None = None
    calibration: float | None = None  # The mean score divided by `mean`.


class BinaryTargetMetrics(TargetMetrics):
    kind: Literal["binary"] = "binary"
    positives: int
    auc: float | None
    logloss: float | None
    normalised_entropy: float | None
    intervals: dict[str, ConfidenceInterval | None]  # By metric.


class NumericTargetMetrics(TargetMetrics):
    kind: Literal["numeric"] = "numeric"
    rmse: float | None = None
    mae: float | None = None
    r2: float | None = None


class EvaluationMetrics(VersionedRecord):
    test: OverallMetrics
    curves: MetricCurves
    by_day: list[SliceResult]
    by: dict[str, list[SliceResult]]  # By slice column.
    intervals: MetricEstimates | None = None
    baseline: BaselineComparison | None = None
    baseline_curves: MetricCurves | None = None
    clipped_baseline_row_count: int = 0
    targets: dict[str, BinaryTargetMetrics | NumericTargetMetrics] = {}

    def to_output(self) -> dict[str, Any]:
        """Return the keys that `--json` prints."""
        output = {
            "test": self.test.model_dump(mode="json"),
            "by_day": [day.to_json() for day in self.by_day],
            "by": {name: [result.to_json() for result in slices] for name, slices in self.by.items()},
            **_dump_estimates(self.intervals, self.baseline, self.test.rows),
        }
        if self.baseline:
            output["baseline_difference"]["clipped_rows"] = self.clipped_baseline_row_count
        if self.targets:
            output["targets"] = {name: target.model_dump(mode="json") for name, target in self.targets.items()}
        return output


def _dump_estimates(
    intervals: MetricEstimates | None, baseline: BaselineComparison | None, row_count: int
) -> dict[str, Any]:
    output = {"intervals": intervals.model_dump(include=set(METRIC_NAMES))} if intervals else {}
    return output | (baseline.to_json(row_count) if baseline else {})
