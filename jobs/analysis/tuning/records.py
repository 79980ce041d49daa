"""The stored state of a study. It is one JSON file, so that it is replaced atomically, also on S3."""

from typing import Any, Literal

from pydantic import BaseModel

from schemas.base import VersionedRecord

type Curve = list[tuple[float, float]]  # Pairs of (progress, validation logloss).


class TrialRecord(BaseModel):
    number: int  # Trial 0 has the spec's current settings.
    state: Literal["complete", "pruned", "failed"] = "complete"
    parameters: dict[str, Any] = {}  # The sampled values, by dotted key.
    settings: dict[str, dict[str, Any]]
    member: int | None = None  # The search group of `parameters`.
    curves: dict[int, Curve] = {}  # By search group. A member's curve is of that member alone.
    # The validation metrics of the whole model, if the trial is complete.
    logloss: float | None = None
    auc: float | None = None
    seconds: float = 0.0
    error: str | None = None


class StudyRecord(VersionedRecord):
    trials: list[TrialRecord] = []

    @property
    def complete_trials(self) -> list[TrialRecord]:
        """Best first. Of equal trials, the earliest is the best."""
        return sorted(
            (trial for trial in self.trials if trial.state == "complete"), key=lambda trial: trial.logloss or 0
        )

    @property
    def best_trial(self) -> TrialRecord | None:
        return next(iter(self.complete_trials), None)
