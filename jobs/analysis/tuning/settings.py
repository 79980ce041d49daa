"""A trial's settings: the spec's `model`, `train` and `encoding` sections, in the form that a user pastes."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from ctr_models.classic.blend import BlendBackend, list_members
from ctr_models.classic.unused_settings import get_unused_keys
from ctr_models.training.job import TrainingJob
from jobs.analysis.tuning.space import Range, SearchGroup
from jobs.training.runs import validate_model_config
from schemas.errors import UserError
from schemas.spec import Spec

type Settings = dict[str, dict[str, Any]]


def get_settings(spec: Spec) -> Settings:
    raw_spec = spec.to_dict()
    settings = {"model": {"name": spec.model.name} | raw_spec.get("model", {}), "train": raw_spec.get("train", {})}
    return settings | ({"encoding": raw_spec["encoding"]} if raw_spec.get("encoding") else {})


def apply_settings(spec: Spec, settings: Settings) -> Spec:
    return Spec.from_dict(spec.to_dict() | settings, "")


def apply_parameters(settings: Settings, parameters: Mapping[str, Any]) -> Settings:
    """Return a copy of `settings` with the values of dotted keys, in which a number is a 1-based list index."""
    settings = deepcopy(settings)
    for key, value in parameters.items():
        *parent_keys, last_key = key.split(".")
        section: Any = settings
        for name in parent_keys:
            section = section[int(name) - 1] if isinstance(section, list) else section.setdefault(name, {})
        section[last_key] = deepcopy(value)
    return settings


def expand_members(job: TrainingJob, groups: Sequence[SearchGroup]) -> Settings:
    """Return settings that train the same model as `job`, and in which the keys of `groups` can be set.

    A blend's members are listed with the defaults that they have on this table. The spec's `train` keys override a
    member's, so those that are searched move into the members.
    """
    settings = get_settings(job.spec)
    if not any(group.member for group in groups):
        return settings
    searched_names = {key.partition(".train.")[2] for group in groups for key in group.space}
    settings["train"] = {name: value for name, value in settings["train"].items() if name not in searched_names}
    configs = list_members(job.spec)
    members = []
    for config, child_job in zip(configs, BlendBackend().make_child_jobs(job), strict=True):
        child_settings, unused_keys = get_settings(child_job.spec), get_unused_keys(child_job.spec)
        inherited_names = {"features"} | {
            name for name in ("contexts", "targets") if child_settings["model"].get(name) == settings["model"].get(name)
        }
        inherited_names -= config.model_fields_set
        member = {name: value for name, value in child_settings["model"].items() if name not in inherited_names}
        train = {
            name: value
            for name, value in child_settings["train"].items()
            if name not in {"seed", *settings["train"]} and f"train.{name}" not in unused_keys
        }
        members.append(member | ({"train": train} if train else {}))
    settings["model"]["members"] = members
    return settings


def validate_space(spec: Spec, settings: Settings, groups: Sequence[SearchGroup]) -> None:
    """Raise UserError if a bound or a choice is not a valid value of its key."""
    for key, values in (item for group in groups for item in group.space.items()):
        for value in (values.low, values.high) if isinstance(values, Range) else values:
            try:
                validate_model_config(apply_settings(spec, apply_parameters(settings, {key: value})))
            except UserError as error:
                raise UserError(f"--search {key}: {value!r} is not valid: {error}") from None
