"""The workflow of `compare`."""

from collections.abc import Mapping, Sequence
from typing import Any

from jobs.analysis.comparison.experiments import build_experiments, load_preset
from jobs.analysis.comparison.ranking import Comparison, compare_experiments
from jobs.analysis.comparison.report import build_comparison_page
from jobs.storage.store import Store
from jobs.training.runs import validate_model_config
from jobs.workflows.features import load_or_build_features
from schemas.base import compute_config_hash
from schemas.errors import UserError


def run_comparison(
    spec_source: str | Mapping[str, Any],
    store: Store,
    data: str | None,
    *,
    models: Sequence[str],
    preset_name: str | None,
    overrides: Sequence[str],
    vary: Sequence[str],
    seed_count: int,
    baseline: str | None,
    worker_count: int,
) -> Comparison:
    """Train and rank the entries, and write a report unless all fail. With `data`, build the features first."""
    if seed_count < 1:
        raise UserError(f"--seeds is {seed_count}. It must be at least 1.")
    preset = load_preset(preset_name, models)
    experiments = build_experiments(spec_source, preset, overrides, vary, baseline)
    spec = experiments[0].spec
    # An invalid --model fails the command at once. An invalid preset entry fails only that entry.
    for experiment in experiments if preset_name is None else ():
        validate_model_config(experiment.spec, worker_count)
    manifest = load_or_build_features(spec, store, data)
    comparison = compare_experiments(experiments, store, manifest, seed_count, worker_count)
    if comparison.ranking:
        predictions = [run.predictions_path for result in comparison.ranking for run in result.all_runs]
        report_path = f"{store.get_reports_directory(spec.name)}/compare-{compute_config_hash(predictions)}/report.html"
        build_comparison_page(comparison, store, preset.description).write_html(report_path)
        comparison.report_path = report_path
    return comparison
