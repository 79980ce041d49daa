"""The charts and tables that describe how one model was trained. Members of a blend are keyed by their names."""

import math
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import yaml

from ctr_models.bundle import BundleInfo, LabelCounts, read_bundle_info
from ctr_models.data.row_filter import RowFilter
from ctr_models.metrics.accumulator import Metrics
from jobs.analysis.importance import PermutationImportance
from jobs.analysis.report.charts import plot_lines
from jobs.analysis.report.page import UNDEFINED, Chart, CodeBlock, ReportTable, format_number, make_bar_cells
from schemas.manifest import Manifest
from schemas.timing import MICROSECONDS_PER_DAY, from_epoch_day


def load_members(bundle_path: str, info: BundleInfo) -> dict[str, BundleInfo]:
    """Return the records of a blend's members, or {} for another model."""
    directories = info.details.get("parts", {}) if "shares" in info.details else {}
    return {name: read_bundle_info(f"{bundle_path}/{directory}") for name, directory in directories.items()}


def plot_learning_curves(models: Mapping[str, BundleInfo]) -> list[Chart]:
    """Plot each model that was validated more than once. Each has a chart, since trees and epochs share no axis."""
    charts = []
    for name, info in models.items():
        points = [(result.epoch, result.valid_logloss) for result in info.curve if result.valid_logloss is not None]
        if len(points) < 2:
            continue
        unit = "Trees" if info.model == "gbdt" else "Epoch"
        best_epoch = best.epoch if (best := info.best_validation) else None
        chart = plot_lines(f"Learning curve: {name}", {name: points}, unit, "Validation logloss", x_mark=best_epoch)
        chart.note = "" if best_epoch is None else "The dashed line marks the checkpoint that was kept."
        charts.append(chart)
    return charts


def build_member_table(info: BundleInfo, members: Mapping[str, BundleInfo]) -> ReportTable:
    best_results = [member.best_validation for member in members.values()]
    return ReportTable(
        {
            "Member": list(members),
            "Settings": [_format_member_settings(member) for member in members.values()],
            "Weight": [format_number(weight, ".2f") for weight in info.details["shares"]],
            "Validation AUC": [format_number(result.valid_auc if result else None) for result in best_results],
            "Validation logloss": [format_number(result.valid_logloss if result else None) for result in best_results],
            "Training (s)": [f"{member.seconds:,.1f}" for member in members.values()],
        },
        "Members",
        text_column_count=2,
    )


def _format_member_settings(member: BundleInfo) -> str:
    settings = member.spec.get("model", {}) | member.spec.get("train", {})
    shown = {key: value for key, value in settings.items() if key not in ("name", "features") and value is not None}
    return _format_inline(shown)


def _format_inline(settings: Mapping[str, Any]) -> str:
    """Format `settings` as a YAML flow mapping without its braces."""
    text = yaml.safe_dump(settings, default_flow_style=True, sort_keys=False, allow_unicode=True, width=math.inf)
    return text.strip()[1:-1]


def build_split_table(info: BundleInfo, manifest: Manifest, test: Metrics) -> ReportTable:
    splits, counts = info.splits, [info.train, info.valid, LabelCounts(rows=test.rows, clicks=test.clicks)]
    columns = {"Split": ["Training", "Validation", "Test"]}
    if manifest.timed:
        periods = [_format_period(split, manifest) for split in (splits.train, splits.valid, splits.test)]
        columns["Period (UTC)"] = [
            period if count.rows else UNDEFINED for period, count in zip(periods, counts, strict=True)
        ]
    text_column_count = len(columns)
    columns |= {"Rows": [f"{count.rows:,}" for count in counts], "Clicks": [f"{count.clicks:,}" for count in counts]}
    note = "Split by time." if manifest.timed else "Split in the order of the log's rows."
    if splits.is_random:
        note = "Split at random, so a training row can be later than a test row."
    return ReportTable({**columns}, "Splits", note, text_column_count)


def _format_period(split: RowFilter, manifest: Manifest) -> str:
    """Return the split's first and last day, each with a time if the split's bound falls within it."""
    if not (days := [file.day for file in split.get_files(manifest)]):
        return UNDEFINED
    start = max(min(days) * MICROSECONDS_PER_DAY, -sys.maxsize if split.start is None else split.start)
    end = min((max(days) + 1) * MICROSECONDS_PER_DAY, sys.maxsize if split.end is None else split.end)

    def format_bound(timestamp: int, day: int) -> str:
        if timestamp % MICROSECONDS_PER_DAY:
            return f"{datetime.fromtimestamp(timestamp / 1e6, UTC):%Y-%m-%d %H:%M}"
        return from_epoch_day(day).isoformat()

    return " to ".join(dict.fromkeys([format_bound(start, min(days)), format_bound(end, max(days))]))


def build_feature_table(info: BundleInfo, importance: PermutationImportance) -> ReportTable:
    """List every feature and context by descending importance, followed by the features that have none."""
    definitions, auc_drops = info.spec["features"], importance.auc_drops
    names = list(dict.fromkeys([*auc_drops, *definitions]))
    note = "Permutation importance is undefined: the validation rows must contain both labels."
    if auc_drops:
        note = f"The drop in AUC when a feature's values are permuted, on {importance.row_count:,} validation rows."
        note += " The model does not read a feature with a dash." * (len(names) > len(auc_drops))
    return ReportTable(
        {
            "Feature": names,
            "Definition": [_format_inline(definitions.get(name, {})) for name in names],
            "AUC drop": make_bar_cells([auc_drops.get(name) for name in names], "z.4f"),
        },
        "Permutation importance",
        note,
        text_column_count=2,
    )


def build_settings_table(bundle_path: str, info: BundleInfo, manifest: Manifest) -> ReportTable:
    settings = {
        "Spec": info.spec.get("name"),
        "Model": info.model,
        "Trained": f"{info.created.astimezone(UTC):%Y-%m-%d %H:%M} UTC",
        "Warm start": info.warm_start,
        "Bundle": bundle_path,
        "Feature table": manifest.table,
        "Table version in training": info.version,
        "Table version in this report": manifest.version,
        "Baseline": info.spec["impressions"].get("baseline"),
        "Weight": info.spec["impressions"].get("weight"),
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    return ReportTable(
        {"Setting": list(settings), "Value": list(map(str, settings.values()))}, "Run", text_column_count=2
    )


def show_spec(info: BundleInfo) -> CodeBlock:
    text = yaml.safe_dump(info.spec, default_flow_style=None, sort_keys=False, allow_unicode=True, width=math.inf)
    return CodeBlock("Spec", text, "The keys that were set in training. The others have their defaults.")
