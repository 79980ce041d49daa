"""The layout of an evaluation's HTML report and text output."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ctr_models.metrics.accumulator import DEFAULT_THRESHOLD
from ctr_models.metrics.variance import METRIC_NAMES
from jobs.analysis.evaluation.baseline import MIN_BASELINE_SCORE, NO_COMPARISON
from jobs.analysis.evaluation.results import (
    BaselineComparison,
    BinaryTargetMetrics,
    EvaluationMetrics,
    NumericTargetMetrics,
    SliceResult,
)
from jobs.analysis.evaluation.slicing import format_slice_value
from jobs.analysis.report import cards, model_cards
from jobs.analysis.report.cards import METRIC_LABELS, THRESHOLD_METRIC_LABELS
from jobs.analysis.report.page import (
    BarCell,
    Chart,
    CodeBlock,
    MarkedCell,
    ReportPage,
    ReportSection,
    ReportTable,
    Tile,
    format_difference,
    format_interval,
    format_number,
    make_bar_cells,
)
from jobs.analysis.report.text import format_table
from jobs.storage.store import Store
from schemas.manifest import Manifest
from schemas.spec import Spec

if TYPE_CHECKING:
    from jobs.analysis.evaluation.evaluator import Evaluation

_MAX_SLICE_ROWS = 30
_BASELINE_NAME = "baseline"
_PAIRED_METRICS = ("auc", "logloss")


def format_evaluation(evaluation: Evaluation) -> str:
    metrics = evaluation.metrics
    lines = [
        f"{evaluation.info.model} on {_describe_rows(evaluation)}",
        format_table([(f"  {label}", value, note) for label, value, note in _build_tiles(metrics)], "<><"),
    ]
    for table in [*_build_baseline_tables(metrics), *_build_slice_tables(metrics), *_build_target_tables(metrics)]:
        lines += ["", *filter(None, [table.title, table.to_text(), table.note])]
    paths = [f"Predictions: {evaluation.predictions_path}", f"Report: {evaluation.report_path}"]
    return "\n".join([*lines, *[""] * (len(lines) > 2), *paths])


def build_evaluation_page(evaluation: Evaluation, spec: Spec, store: Store, manifest: Manifest) -> ReportPage:
    info, metrics = evaluation.info, evaluation.metrics
    members = model_cards.load_members(evaluation.bundle_path, info)
    curves = {info.model: metrics.curves}
    if metrics.baseline_curves:
        curves[_BASELINE_NAME] = metrics.baseline_curves
    data_tables = [
        model_cards.build_split_table(info, manifest, metrics.test),
        cards.build_row_count_table(spec, store, info, metrics.test.rows),
    ]
    settings: list[ReportTable | CodeBlock] = [
        model_cards.build_settings_table(evaluation.bundle_path, info, manifest),
        model_cards.show_spec(info),
    ]
    training_cards = model_cards.plot_learning_curves(members or {info.model: info})
    return ReportPage(
        title=f"{info.model} on {spec.name}",
        subtitle=f"{_describe_rows(evaluation)}. Trained in {info.seconds:,.0f} s.",
        tiles=_build_tiles(metrics),
        sections=[
            ReportSection("Against the baseline", _build_baseline_tables(metrics, title="")),
            ReportSection("", _plot_daily_differences(metrics, manifest.timed)),
            *(ReportSection("", [table]) for table in _build_slice_tables(metrics)),
            *(
                ReportSection("" if index else "Other targets", [table])
                for index, table in enumerate(_build_target_tables(metrics))
            ),
            ReportSection("Over time", _plot_daily_metrics(info.model, metrics, manifest.timed), "With 95% CIs."),
            ReportSection("Curves", [*cards.plot_score_curves(curves), *_build_threshold_tables(evaluation)]),
            ReportSection("Data", data_tables),
            ReportSection("Training", training_cards),
            ReportSection("", [model_cards.build_member_table(info, members)] if members else []),
            ReportSection("Features", [model_cards.build_feature_table(info, evaluation.importance)]),
            ReportSection("Settings", settings),
        ],
        warnings=_list_warnings(metrics),
    )


def _describe_rows(evaluation: Evaluation) -> str:
    test, weight = evaluation.metrics.test, evaluation.info.spec["impressions"].get("weight")
    return f"{test.rows:,} test rows with {test.clicks:,} clicks" + (f", weighted by {weight}" if weight else "")


def _list_warnings(metrics: EvaluationMetrics) -> list[str]:
    if not metrics.baseline:
        return []
    if not metrics.baseline.metrics.rows:
        return ["No test row has a baseline score. Check impressions.baseline."]
    return [
        f"The model's {METRIC_LABELS[metric].replace('Logloss', 'logloss')} is significantly worse than the baseline's."
        for metric in _PAIRED_METRICS
        if _make_difference_cell(metrics.baseline, metric).mark == "worse"
    ]


def _build_tiles(metrics: EvaluationMetrics) -> list[Tile]:
    test = metrics.test
    auc_note, logloss_note = (
        f"95% CI: {format_interval(getattr(metrics.intervals, metric, None))}" for metric in _PAIRED_METRICS
    )
    tiles = [
        Tile("AUC", format_number(test.auc), auc_note),
        Tile("Logloss", format_number(test.logloss), logloss_note),
        Tile("Normalized entropy", format_number(test.normalised_entropy), "1 for a constant prediction"),
        Tile("Calibration", format_number(test.calibration, ".3f"), "predicted / observed clicks"),
    ]
    for metric, note in (("auc_within_users", "weighted by rows"), ("auc_within_pages", "mean of the pages")):
        if (value := getattr(test, metric)) is not None:
            tiles.append(Tile(METRIC_LABELS[metric], format_number(value), note))
    return tiles


def _make_difference_cell(comparison: BaselineComparison, metric: str) -> MarkedCell:
    """Mark the model's difference from the baseline if its interval excludes 0."""
    interval = getattr(comparison.difference, metric)
    if interval is None or interval.low is None or interval.low <= 0 <= interval.high:
        return MarkedCell(format_difference(interval))
    return MarkedCell(format_difference(interval), "better" if (interval.value > 0) == (metric == "auc") else "worse")


def _build_baseline_tables(metrics: EvaluationMetrics, title: str = "Against the baseline") -> list[ReportTable]:
    if not (comparison := metrics.baseline):
        return []
    differences = [_make_difference_cell(comparison, metric) for metric in _PAIRED_METRICS]
    note = f"Both are measured on the same {comparison.metrics.rows:,} rows."
    if missing_row_count := metrics.test.rows - comparison.metrics.rows:
        note += f" Rows without a baseline score, which are left out: {missing_row_count:,}."
    if clipped_count := metrics.clipped_baseline_row_count:
        note += f" Clipped baseline scores (within {MIN_BASELINE_SCORE:g} of 0 or 1): {clipped_count:,}."
    columns: dict[str, Sequence[str | MarkedCell]] = {
        "Metric": [METRIC_LABELS[metric] for metric in _PAIRED_METRICS],
        "Model": [format_number(comparison.get_model_metric(metric)) for metric in _PAIRED_METRICS],
        "Baseline": [format_number(getattr(comparison.metrics, metric)) for metric in _PAIRED_METRICS],
        "Difference (95% CI)": differences,
        "The model is": [MarkedCell(cell.mark or "not significantly different", cell.mark) for cell in differences],
    }
    return [ReportTable(columns, title, note)]


def _build_slice_tables(metrics: EvaluationMetrics) -> list[ReportTable]:
    return [_build_slice_table(name, slices, metrics.baseline is not None) for name, slices in metrics.by.items()]


def _build_slice_table(column: str, slices: Sequence[SliceResult], has_baseline: bool) -> ReportTable:
    """Tabulate the first slices or, without a baseline, the largest. Their order is kept."""
    indices = range(len(slices)) if has_baseline else sorted(range(len(slices)), key=lambda index: -slices[index].rows)
    shown = [slices[index] for index in sorted(indices[:_MAX_SLICE_ROWS])]
    columns: dict[str, Sequence[str | BarCell | MarkedCell]] = {
        "Value": [format_slice_value(result.value) for result in shown],
        "Rows": [f"{result.rows:,}" for result in shown],
    }
    notes = []
    if has_baseline:
        for metric in reversed(_PAIRED_METRICS):
            cells = [_make_difference_cell(result.baseline or NO_COMPARISON, metric) for result in shown]
            columns[f"{METRIC_LABELS[metric]} difference (95% CI)"] = cells
        notes.append("Model minus baseline, worst first. The intervals are not adjusted for multiple comparisons.")
    columns |= {
        "CTR": make_bar_cells([result.ctr for result in shown], ".2%"),
        "AUC": [format_number(result.auc) for result in shown],
        "Logloss": [format_number(result.logloss) for result in shown],
        "Calibration": [format_number(result.calibration, ".3f") for result in shown],
    }
    if len(shown) < len(slices):
        notes.append(
            f"The {len(shown)} {'worst' if has_baseline else 'largest'} of {len(slices):,} slices; --json lists all."
        )
    return ReportTable(columns, f"By {column}", " ".join(notes))


def _build_target_tables(metrics: EvaluationMetrics) -> list[ReportTable]:
    """Return a table for each kind of target that the model has."""
    rows_by_title: dict[str, list[dict[str, str]]] = {}
    for name, target in metrics.targets.items():
        rows_by_title.setdefault(f"{target.kind.capitalize()} targets", []).append(_format_target(name, target))
    note = "On the rows where the outcome is known."
    return [
        ReportTable({header: [row[header] for row in rows] for header in rows[0]}, title, note)
        for title, rows in rows_by_title.items()
    ]


def _format_target(name: str, target: BinaryTargetMetrics | NumericTargetMetrics) -> dict[str, str]:
    cells = {"Target": name, "Rows": f"{target.rows:,}"}
    if isinstance(target, BinaryTargetMetrics):
        cells["Rate"] = format_number(target.mean, ".2%")
        for metric in _PAIRED_METRICS:
            value, interval = format_number(getattr(target, metric)), format_interval(target.intervals[metric])
            cells[f"{METRIC_LABELS[metric]} (95% CI)"] = f"{value} ({interval})"
    else:
        values = {"Mean": target.mean, "RMSE": target.rmse, "MAE": target.mae}
        cells |= {header: format_number(value, ",.6g") for header, value in values.items()}
        cells["R2"] = format_number(target.r2)
    return cells | {"Calibration": format_number(target.calibration, ".3f")}


def _plot_daily_metrics(model: str, metrics: EvaluationMetrics, has_timestamps: bool) -> list[Chart]:
    days = {model: metrics.by_day}
    estimates = [day.intervals for day in metrics.by_day]
    return [cards.plot_daily_metric(days, metric, has_timestamps, estimates) for metric in METRIC_NAMES]


def _plot_daily_differences(metrics: EvaluationMetrics, has_timestamps: bool) -> list[Chart]:
    if not metrics.baseline or len(metrics.by_day) < 2:
        return []
    differences = {str(day.value): (day.baseline or NO_COMPARISON).difference for day in metrics.by_day}
    return [cards.plot_daily_difference(differences, metric, has_timestamps) for metric in _PAIRED_METRICS]


def _build_threshold_tables(evaluation: Evaluation) -> list[ReportTable]:
    """Few click probabilities reach the default threshold, so these metrics are shown only for another one."""
    if evaluation.threshold == DEFAULT_THRESHOLD:
        return []
    values = [format_number(getattr(evaluation.metrics.test, metric)) for metric in THRESHOLD_METRIC_LABELS]
    columns: dict[str, Sequence[str]] = {"Metric": list(THRESHOLD_METRIC_LABELS.values()), "Value": values}
    return [ReportTable(columns, "At the threshold", cards.THRESHOLD_NOTE.format(evaluation.threshold))]
