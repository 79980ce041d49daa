"""The result of a study, as JSON and as text."""

import json
from dataclasses import dataclass, field
from typing import Any

import yaml
from scipy.special import ndtri

from ctr_models.metrics.intervals import CONFIDENCE_LEVEL, ConfidenceInterval
from jobs.analysis.report.page import ReportTable, format_interval, format_number
from jobs.analysis.tuning.records import StudyRecord, TrialRecord

_LISTED_TRIAL_COUNT = 5
_TRIAL_KEYS = {"number", "state", "parameters", "logloss", "auc", "seconds", "error"}


@dataclass(frozen=True)
class TuningResult:
    """The field and property names are the `--json` keys. All metrics are on validation rows."""

    study: str  # The study's directory.
    trials: list[TrialRecord] = field(repr=False)
    best: TrialRecord
    # The best trial's logloss minus that of trial 0. None if trial 0 is the best, or has failed.
    difference: ConfidenceInterval | None

    @property
    def current(self) -> TrialRecord:
        return self.trials[0]

    @property
    def significant(self) -> bool:
        """Whether the gain over the current settings is beyond the sampling noise of the validation rows."""
        return self.difference is not None and self.difference.high is not None and self.difference.high < 0

    @property
    def settings(self) -> dict[str, dict[str, Any]]:
        """The sections that replace the spec's to reproduce the best trial."""
        return self.best.settings

    @property
    def yaml(self) -> str:
        return yaml.dump(self.settings, Dumper=_SettingsDumper, sort_keys=False, allow_unicode=True, width=120)

    def to_json(self) -> dict[str, Any]:
        return {
            "study": self.study,
            "trials": [trial.model_dump(include=_TRIAL_KEYS) for trial in self.trials],
            "current": self.current.model_dump(include=_TRIAL_KEYS),
            "best": self.best.model_dump(include=_TRIAL_KEYS),
            "difference": self.difference and self.difference.model_dump(),
            "significant": self.significant,
            "settings": self.settings,
            "yaml": self.yaml,
        }


class _SettingsDumper(yaml.SafeDumper):
    """Writes lists of scalars on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, not any(isinstance(item, dict) for item in sequence))


def summarize_study(record: StudyRecord, directory: str, difference: ConfidenceInterval | None) -> TuningResult:
    """`difference` is widened by Bonferroni's correction, because the best trial was chosen on the same rows."""
    if difference and difference.low is not None and difference.high is not None:
        tail_probability, candidate_count = (1 - CONFIDENCE_LEVEL) / 2, len(record.trials) - 1
        scale = ndtri(tail_probability / candidate_count) / ndtri(tail_probability)
        value, margin = difference.value, float(scale) * (difference.high - difference.value)
        difference = ConfidenceInterval(value=value, low=value - margin, high=value + margin)
    return TuningResult(directory, record.trials, record.complete_trials[0], difference)


def describe_trial(trial: TrialRecord) -> str:
    assignments = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in trial.parameters.items()]
    return " ".join(assignments) or "the current settings"


def format_tuning_result(result: TuningResult) -> str:
    """List the best trials and the verdict, and end with the YAML."""
    states = [trial.state for trial in result.trials]
    counts = ", ".join(f"{states.count(state)} {state}" for state in ("complete", "pruned", "failed"))
    listed_trials = StudyRecord(trials=result.trials).complete_trials[:_LISTED_TRIAL_COUNT]
    listed_trials += [] if result.current in listed_trials else [result.current]
    table = ReportTable(
        {
            "Trial": [str(trial.number or "0 (current)") for trial in listed_trials],
            "Validation logloss": [format_number(trial.logloss) for trial in listed_trials],
            "Validation AUC": [format_number(trial.auc) for trial in listed_trials],
            "Training (s)": [f"{trial.seconds:,.1f}" for trial in listed_trials],
        }
    )
    return (
        f"Trials: {counts}. Study: {result.study}\n\n{table.to_text()}\n\n{_describe_gain(result)}\n\n"
        f"# Trial {result.best.number}. Replace these sections of the spec.\n{result.yaml.rstrip()}"
    )


def _describe_gain(result: TuningResult) -> str:
    if result.best is result.current:
        return "No trial is better than the current settings."
    if result.difference is None:
        return f"The current settings failed, so there is no gain to measure: {result.current.error}"
    verdict = "beyond noise" if result.significant else "within noise, so the current settings may be as good"
    return (
        f"Trial {result.best.number} changes the validation logloss by {result.difference.value:+.4f} "
        f"(95% CI, corrected for {len(result.trials)} trials: {format_interval(result.difference, '+.4f')}).\n"
        f"The gain is {verdict}."
    )
