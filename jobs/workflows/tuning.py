"""The workflow of `tune`."""

from collections.abc import Sequence

from jobs.analysis.tuning.result import TuningResult
from jobs.analysis.tuning.space import build_search_groups, parse_space
from jobs.analysis.tuning.study import Study
from jobs.storage.store import Store
from jobs.storage.table_usage import record_table_usage
from jobs.training.runs import validate_model_config, warn_of_unused_settings
from jobs.workflows.features import load_or_build_features
from schemas.errors import UserError
from schemas.spec import Spec


def run_tuning(spec: Spec, store: Store, data: str | None, trial_count: int, search: Sequence[str]) -> TuningResult:
    """Start or continue a study, up to `trial_count` trials. With `data`, build the features first."""
    if trial_count < 1:
        raise UserError(f"--trials is {trial_count}. It must be at least 1.")
    validate_model_config(spec)
    warn_of_unused_settings(spec)
    groups = build_search_groups(spec, parse_space(search))
    manifest = load_or_build_features(spec, store, data)
    record_table_usage(store, spec)
    return Study(spec, store, manifest, groups).run_trials(trial_count)
