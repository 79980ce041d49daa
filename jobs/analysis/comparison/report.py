"""Presents a comparison as text and HTML. Its ranking must not be empty."""

from collections.abc import Sequence
from statistics import fmean

from jobs.analysis.comparison.ranking import Comparison, ExperimentResult
from jobs.analysis.report import cards
from jobs.analysis.report.cards import METRIC_LABELS
from jobs.analysis.report.charts import COLORS, plot_intervals
from jobs.analysis.report.page import (
    UNDEFINED,
    BarCell,
    Chart,
    ReportPage,
    ReportSection,
    ReportTable,
    Tile,
    format_difference,
    format_interval,
    format_number,
)
from jobs.storage.store import Store

_MAIN_METRICS = {"auc": "AUC", "logloss": "logloss"}


def format_comparison(comparison: Comparison) -> str:
    return f"{_build_ranking_table(comparison.ranking).to_text()}\n\n{_describe_method(comparison.ranking[0])}"


def build_comparison_page(comparison: Comparison, store: Store, description: str) -> ReportPage:
    ranking, best = comparison.ranking, comparison.ranking[0]
    spec, best_run = best.experiment.spec, best.runs[0][0]
    plotted_runs = {result.name: result.runs[0][0] for result in ranking[: len(COLORS)]}
    curve_charts = cards.plot_curves(
        {name: run.metrics.curves for name, run in plotted_runs.items()},
        {name: run.info for name, run in plotted_runs.items()},
    )
    days_by_model = {name: run.metrics.by_day for name, run in plotted_runs.items()}
    daily_charts = [
        cards.plot_daily_metric(days_by_model, metric, spec.schedule.has_timestamps)
        for metric in ("auc", "calibration")
    ]
    row_count_table = cards.build_row_count_table(spec, store, best_run.info, best_run.metrics.test.rows)
    auc, logloss = (format_number(best.average_metric(metric)) for metric in _MAIN_METRICS)
    return ReportPage(
        title=f"Models compared on {spec.name}",
        subtitle=f"{description} {_describe_method(best)}",
        tiles=[
            Tile("Best entry", best.name, f"of {len(ranking)}, by validation AUC")
            if _is_ranked(best)
            else Tile("First entry", best.name, f"of {len(ranking)}, not ranked"),
            Tile("Test AUC", auc, f"95% CI: {format_interval(best.estimates.auc)}"),
            Tile("Test logloss", logloss, f"95% CI: {format_interval(best.estimates.logloss)}"),
            Tile("Test rows", f"{best.test_counts['rows']:,}", f"{best.test_counts['clicks']:,} clicks"),
        ],
        sections=[
            ReportSection("Ranking", [_build_ranking_table(ranking)]),
            ReportSection("", _plot_auc_intervals(ranking)),
            ReportSection("Curves", curve_charts, f"The first run of each of the {len(plotted_runs)} best entries."),
            ReportSection("", [*daily_charts, row_count_table]),
            ReportSection("Other metrics", [_build_other_metrics_table(ranking)]),
        ],
        warnings=[f"{name} failed: {message}" for name, message in comparison.failure_messages.items()],
    )


def _build_ranking_table(ranking: list[ExperimentResult]) -> ReportTable:
    columns: dict[str, Sequence[str | BarCell]] = {
        "Entry": [result.name for result in ranking],
        "Baseline": [result.baseline or UNDEFINED for result in ranking],
        "Validation AUC": [format_number(result.average_validation_metric("auc")) for result in ranking],
    }
    for metric, label in _MAIN_METRICS.items():
        columns[f"Test {label}"] = [format_number(result.average_metric(metric)) for result in ranking]
        columns[f"{METRIC_LABELS[metric]} difference (95% CI)"] = [
            format_difference(getattr(result.difference, metric, None)) for result in ranking
        ]
    if any(result.experiment.published_auc for result in ranking):
        columns["Published AUC"] = [format_number(result.experiment.published_auc) for result in ranking]
    columns["Training (s)"] = [f"{fmean(run.info.seconds for run in result.all_runs):,.1f}" for result in ranking]
    return ReportTable(columns, text_column_count=2)


def _build_other_metrics_table(ranking: list[ExperimentResult]) -> ReportTable:
    columns = {
        label: [format_number(result.average_metric(metric)) for result in ranking]
        for metric, label in METRIC_LABELS.items()
        if metric not in _MAIN_METRICS
    }
    names = [result.name for result in ranking]
    return ReportTable({"Entry": names, **columns})


def _plot_auc_intervals(ranking: list[ExperimentResult]) -> list[Chart]:
    aucs = {result.name: result.estimates.auc for result in ranking if result.estimates.auc}
    differences = {
        result.name: result.difference.auc for result in ranking if result.difference and result.difference.auc
    }
    charts = [plot_intervals("Test AUC", aucs, "95% CI")] if aucs else []
    if differences:
        baselines = {result.baseline for result in ranking if result.baseline}
        title = f"AUC difference from {baselines.pop() if len(baselines) == 1 else 'each baseline'}"
        charts.append(plot_intervals(title, differences, "Paired 95% CI; gray if it includes 0", compare_to_zero=True))
    return charts


def _is_ranked(result: ExperimentResult) -> bool:
    return result.average_validation_metric("logloss") is not None


def _describe_method(result: ExperimentResult) -> str:
    order = "Ranked by validation AUC." if _is_ranked(result) else "Not ranked, because `split` has no validation rows."
    return f"{order} {_describe_intervals(result)}"


def _describe_intervals(result: ExperimentResult) -> str:
    seed_count, fold_count = len(result.runs), len(result.runs[0])
    rows = f"{result.test_counts['rows']:,} test rows" + (f" in {fold_count} folds" if fold_count > 1 else "")
    if seed_count == 1:
        return f"One seed on {rows}. Intervals cover the sampling variance of the rows, not the variance between seeds."
    return f"Means of {seed_count} seeds on {rows}. Intervals cover the variance from both the rows and the seeds."
