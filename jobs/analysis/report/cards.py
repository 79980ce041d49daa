"""The charts and tables that the evaluation and comparison reports share. Mappings are keyed by model name."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from ctr_models.bundle import BundleInfo
from ctr_models.metrics.accumulator import MetricCurves, SliceMetrics
from ctr_models.metrics.intervals import MetricEstimates
from jobs.analysis.report.charts import plot_lines
from jobs.analysis.report.page import Chart, ReportTable, make_bar_cells
from jobs.feature_table.catalog import load_row_counts
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.spec import Spec

METRIC_LABELS = {
    "auc": "AUC",
    "logloss": "Logloss",
    "normalised_entropy": "Normalized entropy",
    "calibration": "Calibration",
    "auc_within_users": "GAUC by user",
    "auc_within_pages": "GAUC by page",
    "rmse": "RMSE",
}
THRESHOLD_METRIC_LABELS = {"accuracy": "Accuracy", "precision": "Precision", "recall": "Recall", "f1": "F1"}
THRESHOLD_NOTE = "A score of {:g} or more counts as a predicted click."


def plot_score_curves(curves: Mapping[str, MetricCurves]) -> list[Chart]:
    """Plot the ROC and calibration curves."""
    roc = {name: model_curves.roc for name, model_curves in curves.items()}
    calibration = {name: model_curves.calibration for name, model_curves in curves.items()}
    return [
        plot_lines("ROC", roc, "False positive rate", "True positive rate", show_diagonal=True),
        plot_lines("Calibration", calibration, "Mean score by decile", "Observed CTR", show_diagonal=True),
    ]


def plot_curves(curves: Mapping[str, MetricCurves], bundles: Mapping[str, BundleInfo]) -> list[Chart]:
    """Plot the ROC, calibration and learning curves."""
    history = {name: [(result.epoch, result.valid_logloss) for result in info.curve] for name, info in bundles.items()}
    # An empty line keeps each model's color the same in all charts.
    lines = {name: points if len(points) > 1 else [] for name, points in history.items()}
    has_trees = any(info.model == "gbdt" for info in bundles.values())
    x_label = "Fraction of the training run" if has_trees else "Epoch"
    if has_trees:  # Trees and epochs share no axis.
        lines = {name: [(x / points[-1][0], y) for x, y in points] for name, points in lines.items()}
    learning_chart = plot_lines("Learning curve", lines, x_label, "Validation logloss")
    if omitted_names := [name for name, points in lines.items() if not points]:
        learning_chart.note = f"Validated at most once, so without a curve: {', '.join(omitted_names)}."
    return [*plot_score_curves(curves), learning_chart]


def plot_daily_metric(
    days_by_model: Mapping[str, Sequence[SliceMetrics]],
    metric: str,
    has_timestamps: bool,
    estimates: Sequence[MetricEstimates | None] = (),
) -> Chart:
    """Plot `metric` by day or, without timestamps, by block of rows. All models must have the same days.

    `estimates` has the first model's intervals on each day.
    """
    day_labels = [str(day.value) for day in next(iter(days_by_model.values()))]
    lines = {name: list(enumerate(getattr(day, metric) for day in days)) for name, days in days_by_model.items()}
    intervals = [getattr(day, metric, None) for day in estimates]
    label, y_mark = METRIC_LABELS[metric], 1 if metric == "calibration" else None
    title, x_label = _get_period_labels(label, has_timestamps)
    return plot_lines(title, lines, x_label, label, day_labels, intervals=intervals, y_mark=y_mark)


def plot_daily_difference(differences: Mapping[str, MetricEstimates], metric: str, has_timestamps: bool) -> Chart:
    """Plot the paired `differences` in `metric`, which are keyed by day."""
    intervals = [getattr(day, metric) for day in differences.values()]
    lines = {metric: [(index, interval and interval.value) for index, interval in enumerate(intervals)]}
    title, x_label = _get_period_labels(f"{METRIC_LABELS[metric]} difference", has_timestamps)
    chart = plot_lines(title, lines, x_label, "Model minus baseline", list(differences), intervals=intervals, y_mark=0)
    chart.note = f"With paired 95% CIs. {'Higher' if metric == 'auc' else 'Lower'} is better."
    return chart


def _get_period_labels(label: str, has_timestamps: bool) -> tuple[str, str]:
    """Return a chart's title and x label."""
    return (f"{label} by day", "") if has_timestamps else (f"{label} by block", "Block")


def build_row_count_table(spec: Spec, store: Store, info: BundleInfo, test_row_count: int) -> ReportTable:
    counts = {}
    # A feature table that was not built in this store has no raw row counts.
    with suppress(UserError):
        counts = load_row_counts(spec, store)
    counts |= {"training": info.train.rows, "validation": info.valid.rows, "test": test_row_count}
    names = [name[0].upper() + name[1:] for name in counts]
    return ReportTable({"Rows": names, "Count": make_bar_cells(list(counts.values()), ",")}, "Row counts")
