"""Runs the experiments, ranks them by validation AUC, and estimates each one's test difference from its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from ctr_models.common.progress import logger, report_progress
from ctr_models.metrics.accumulator import OverallMetrics
from ctr_models.metrics.alignment import PredictionBatches
from ctr_models.metrics.intervals import MetricEstimates, estimate_metrics
from jobs.analysis.comparison.experiments import Experiment
from jobs.analysis.comparison.runner import ExperimentRun, ExperimentRunner
from jobs.analysis.report.notebook import embed_report
from jobs.storage.parquet import read_batches
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.manifest import Manifest


@dataclass
class ExperimentResult:
    experiment: Experiment
    runs: list[list[ExperimentRun]] = field(repr=False)  # [seed][fold]
    estimates: MetricEstimates
    baseline: str | None = None
    difference: MetricEstimates | None = None  # This experiment minus `baseline`.

    @property
    def name(self) -> str:
        return self.experiment.name

    @property
    def all_runs(self) -> list[ExperimentRun]:
        return [run for fold_runs in self.runs for run in fold_runs]

    @property
    def test_counts(self) -> dict[str, int]:
        """The numbers of test `rows` and `clicks`, summed over the folds."""
        return {name: sum(getattr(run.metrics.test, name) for run in self.runs[0]) for name in ("rows", "clicks")}

    def average_metric(self, metric: str) -> float | None:
        """Return the mean of `metric` on the test rows over all runs, or None if it is undefined in any."""
        return _average_values([getattr(run.metrics.test, metric) for run in self.all_runs])

    def average_validation_metric(self, metric: str) -> float | None:
        return _average_values([getattr(run.valid, metric) for run in self.all_runs])

    def to_json(self) -> dict[str, Any]:
        main_metrics = {"auc", "logloss"}
        return {
            "name": self.name,
            "model": self.experiment.spec.model.name,
            "valid": {metric: self.average_validation_metric(metric) for metric in sorted(main_metrics)},
            "test": {metric: self.average_metric(metric) for metric in OverallMetrics.model_fields} | self.test_counts,
            "intervals": self.estimates.model_dump(include=main_metrics),
            "against": self.baseline,
            "difference": self.difference and self.difference.model_dump(include=main_metrics),
            "runs": [
                {"seed": run.seed, "fold": run.fold, "bundle": run.bundle_path, "predictions": run.predictions_path}
                | run.metrics.test.model_dump(include=main_metrics)
                | {"valid": run.valid.model_dump()}
                for run in self.all_runs
            ],
        }


@dataclass
class Comparison:
    ranking: list[ExperimentResult]  # Best on the validation rows first. Without any, in the order given.
    failures: dict[str, Exception]  # By experiment name.
    report_path: str | None = None  # None if the ranking is empty.

    @property
    def failure_messages(self) -> dict[str, str]:
        return {
            name: str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            for name, error in self.failures.items()
        }

    def to_json(self) -> dict[str, Any]:
        ranking = [result.to_json() for result in self.ranking]
        return {"ranking": ranking, "failed": self.failure_messages, "report": self.report_path}

    def make_error(self) -> Exception:
        """Summarize `failures`, which must not be empty: as a UserError if all are, and otherwise as a RuntimeError."""
        name, reason = next(iter(self.failure_messages.items()))
        entry_count = len(self.ranking) + len(self.failures)
        message = f"{len(self.failures)} of {entry_count} entries failed. The first, {name}: {reason}"
        is_user_error = all(isinstance(error, UserError) for error in self.failures.values())
        return UserError(message) if is_user_error else RuntimeError(message)

    def _repr_html_(self) -> str | None:
        return embed_report(self.report_path) if self.report_path else None


def compare_experiments(
    experiments: Sequence[Experiment], store: Store, manifest: Manifest, seed_count: int, worker_count: int = 1
) -> Comparison:
    """An experiment that raises is recorded in `failures`. One whose baseline failed is compared with the best."""
    runner = ExperimentRunner(experiments[0].spec, store, manifest, seed_count, worker_count)
    results, failures = {}, {}
    for experiment in experiments:
        try:
            runs = runner.run_experiment(experiment)
            estimates = estimate_metrics(_read_predictions(runs), [], manifest.keys)
            results[experiment.name] = ExperimentResult(experiment, runs, estimates)
        except Exception as error:
            logger.error("%s failed: %s", experiment.name, error, exc_info=not isinstance(error, UserError))
            # The traceback would keep the model's embedding tables in memory.
            failures[experiment.name] = error.with_traceback(None)

    ranking = sorted(
        results.values(),
        key=lambda result: (
            -(result.average_validation_metric("auc") or 0),
            result.average_validation_metric("logloss") or 0,
        ),
    )
    with report_progress("Estimating paired differences", len(ranking)) as advance:
        for result in ranking:
            baseline = results.get(result.experiment.baseline or "", ranking[0])
            if baseline is not result:
                result.baseline = baseline.name
                result.difference = estimate_metrics(
                    _read_predictions(result.runs), _read_predictions(baseline.runs), manifest.keys
                )
            advance(1)
    return Comparison(ranking, failures)


def _average_values(values: list[Any]) -> float | None:
    return None if None in values else fmean(values)


def _read_predictions(runs: list[list[ExperimentRun]]) -> list[list[PredictionBatches]]:
    return [[read_batches(run.predictions_path) for run in fold_runs] for fold_runs in runs]
