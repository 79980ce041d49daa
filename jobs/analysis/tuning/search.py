"""Optuna's sampler and pruner, as functions of the finished trials.

Each call rebuilds an in-memory Optuna study from the records, so a resumed study equals an uninterrupted one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from jobs.analysis.tuning.records import Curve, TrialRecord
from jobs.analysis.tuning.space import Range, SearchGroup

_RANDOM_TRIAL_COUNT = 5
_MAX_DRAWS = 50  # To find values that no trial has had.
_MIN_TRIALS_FOR_PRUNING = 3
_MIN_PROGRESS_FOR_PRUNING = 1.0


def suggest_parameters(group: SearchGroup, trials: Sequence[TrialRecord], seed: int) -> dict[str, Any]:
    """Sample the next trial's values by TPE. They repeat an earlier trial's only if the space is nearly exhausted."""
    distributions = {key: _make_distribution(values) for key, values in group.space.items()}
    group_trials = [trial for trial in trials if trial.member == group.member]
    history = [_freeze_trial(trial, group, distributions) for trial in group_trials]
    for draw, sampler_seed in enumerate(
        np.random.SeedSequence([seed, len(trials)]).generate_state(_MAX_DRAWS).tolist()
    ):
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIAL_COUNT, multivariate=True, seed=sampler_seed)
        study = _create_study(history, sampler=optuna.samplers.RandomSampler(sampler_seed) if draw else sampler)
        sampled_values = study.ask(distributions).params
        parameters = {key: _decode_value(values, sampled_values[key]) for key, values in group.space.items()}
        if all(trial.parameters != parameters for trial in group_trials):
            break
    return parameters


def should_prune(curve: Curve, complete_curves: Sequence[Curve]) -> bool:
    """Return whether the best logloss on `curve` is worse than the median of the others' best at the same progress.

    Trials validate at different points and stop early, so each curve is read at `curve`'s latest progress.
    """
    progress = curve[-1][0]
    if progress < _MIN_PROGRESS_FOR_PRUNING:
        return False
    earlier_losses = [[loss for position, loss in other if position <= progress] for other in complete_curves]
    history = [
        create_trial(value=min(losses), intermediate_values={0: min(losses)}) for losses in earlier_losses if losses
    ]
    trial = _create_study(history, pruner=optuna.pruners.MedianPruner(n_startup_trials=_MIN_TRIALS_FOR_PRUNING)).ask()
    trial.report(min(loss for _, loss in curve), 0)
    return trial.should_prune()


def _create_study(trials: Sequence[FrozenTrial], **options: Any) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(**options)
    finally:
        optuna.logging.set_verbosity(verbosity)
    study.add_trials(trials)
    return study


def _make_distribution(values: Range | list[Any]) -> BaseDistribution:
    if isinstance(values, list):  # By index, because Optuna's choices must be scalars.
        return CategoricalDistribution(range(len(values)))
    if isinstance(values.low, int) and isinstance(values.high, int):
        return IntDistribution(values.low, values.high, values.log)
    return FloatDistribution(values.low, values.high, values.log)


def _decode_value(values: Range | list[Any], sampled_value: Any) -> Any:
    """Return the choice at an index, or a range's value. A float is rounded to 3 digits, for a readable spec."""
    if isinstance(values, list):
        return values[sampled_value]
    if isinstance(sampled_value, int):
        return sampled_value
    rounded_value = float(f"{sampled_value:.3g}")
    return rounded_value if values.low <= rounded_value <= values.high else sampled_value


def _freeze_trial(trial: TrialRecord, group: SearchGroup, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    """A failed trial becomes a pruned one without values, which TPE ranks last and so avoids."""
    encoded_values = {
        key: values.index(trial.parameters[key]) if isinstance(values, list) else trial.parameters[key]
        for key, values in group.space.items()
    }
    losses = [loss for _, loss in trial.curves.get(group.member, ())]
    is_complete = trial.state == "complete"
    return create_trial(
        state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,
        value=min(losses) if is_complete else None,
        params=encoded_values,
        distributions=distributions,
        intermediate_values={0: min(losses)} if trial.state == "pruned" else {},
    )
