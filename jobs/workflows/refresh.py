"""The workflow of `refresh`."""

from dataclasses import dataclass
from datetime import date
from enum import StrEnum

from jobs.engines.selection import release_engine
lazy from jobs.refreshing.steps import DailyRefresh, StepResult
lazy from jobs.storage.store import Store
lazy from jobs.training.launchers import choose_launcher
lazy from jobs.training.runs import validate_model_config
lazy from schemas.spec import Spec


class RefreshStepName(StrEnum):
    FEATURES = "features"
    TRAIN = "train"
    GATE = "gate"


@dataclass(frozen=True)
class RefreshResult:
    promoted: bool
    reason: str
    champion: int | None  # The champion's version after the refresh.
    has_failed: bool  # The day is quarantined, the champion cannot be compared, or there is still no champion.


def run_refresh(
    spec: Spec,
    data: str,
    store: Store,
    day: date,
    *,
    full: bool,
    accept: bool,
    only_step: RefreshStepName | None,
    worker_count: int,
    hosts: str | None,
    on_spark: bool,
) -> RefreshResult:
    """Run `only_step` or, by default, each step until one leaves no work for the next."""
    refresh = DailyRefresh(spec, store, day, full)
    worker_count, launcher = choose_launcher(worker_count, hosts, on_spark)
    if only_step in (None, RefreshStepName.TRAIN):
        validate_model_config(spec, worker_count)

    def run_train_step() -> StepResult:
        if only_step is None and not on_spark:
            release_engine()
        return refresh.run_train_step(worker_count, launcher)

    steps = {
        RefreshStepName.FEATURES: lambda: refresh.run_features_step(data, accept),
        RefreshStepName.TRAIN: run_train_step,
        RefreshStepName.GATE: refresh.run_gate_step,
    }
    with refresh.acquire_lock():
        for name in [only_step] if only_step else RefreshStepName:
            outcome = steps[name]()
            if not outcome.should_continue:
                break
    champion = refresh.registry.get_champion()
    has_failed = outcome.is_quarantined or outcome.is_blocked
    return RefreshResult(outcome.is_promoted, outcome.message, champion.version if champion else None, has_failed)
