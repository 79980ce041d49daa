"""Search spaces: each model's default, and the user's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import FiniteFloat, model_validator

from ctr_models.classic.blend import make_member_specs
from ctr_models.classic.unused_settings import get_unused_keys
from ctr_models.models import MODELS, load_model_class
from ctr_models.training.backend import get_backend
from schemas.base import StrictConfig
from schemas.errors import UserError, format_suggestion
from schemas.loading import parse_yaml
from schemas.spec import Spec
from schemas.training import EncodingConfig, TrainConfig


class Range(StrictConfig):
    """An inclusive range: of integers if both bounds are integers, and otherwise of floats."""

    low: int | FiniteFloat
    high: int | FiniteFloat
    log: bool = False
    """Sample the logarithm uniformly."""

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"`low` ({self.low}) must be less than `high` ({self.high}).")
        if self.log and self.low <= 0:
            raise ValueError(f"`low` is {self.low}, but `log: true` needs a positive one.")
        return self


type SearchSpace = dict[str, Range | list[Any]]  # A range or the choices, by dotted key.


@dataclass(frozen=True)
class SearchGroup:
    """The keys that one trial samples together. `member` is the 1-based blend member that they belong to, or 0."""

    member: int
    space: SearchSpace


def _make_log_range(low: float, high: float) -> Range:
    return Range(low=low, high=high, log=True)


_EMBEDDING_SPACE: SearchSpace = {
    "train.embedding_learning_rate": _make_log_range(0.005, 0.2),
    "train.embedding_l2": _make_log_range(0.001, 10.0),
}
_OPTIMIZER_SPACE: SearchSpace = _EMBEDDING_SPACE | {
    "train.learning_rate": _make_log_range(0.0003, 0.01),
    "train.l2": _make_log_range(1e-7, 1e-3),
}
_SIZES = [4, 8, 16, 32]
# A built-in network searches those of these keys that it has.
_ARCHITECTURE_SPACE: SearchSpace = {
    "model.size": _SIZES,
    "model.hidden": [[128, 64], [256, 128], [512, 256]],
    "model.dropout": Range(low=0.0, high=0.5),
    "model.layers": Range(low=1, high=4),
}
_BELIEF_NETWORK_SPACE: SearchSpace = _OPTIMIZER_SPACE | {"model.dropout": Range(low=0.0, high=0.5)}
_SPACES_BY_MODEL: dict[str, SearchSpace] = {
    "lr": {
        "train.embedding_learning_rate": _make_log_range(0.01, 0.5),
        "model.l1": _make_log_range(0.001, 10.0),
        "model.l2": _make_log_range(0.01, 100.0),
    },
    "fm": _EMBEDDING_SPACE | {"model.size": _SIZES},
    "mlr": _EMBEDDING_SPACE | {"model.regions": [4, 8, 12, 24]},
    "fdnn": _BELIEF_NETWORK_SPACE,
    "dbnlr": _BELIEF_NETWORK_SPACE,
    "lr-owlqn": {"model.l1": _make_log_range(0.01, 30.0), "model.l2": _make_log_range(0.1, 300.0)},
    "gbdt": {
        "model.leaves": _make_log_range(8, 128),
        "model.shrinkage": _make_log_range(0.02, 0.2),
        "model.leaf_rows": _make_log_range(10, 500),
        "model.l2": _make_log_range(1.0, 3000.0),
        "model.column_share": _make_log_range(0.1, 0.8),
    },
    "gbdt-fm": {
        **_EMBEDDING_SPACE,
        "model.trees": _make_log_range(10, 100),
        "model.leaves": _make_log_range(8, 64),
        "model.shrinkage": _make_log_range(0.05, 0.5),
        "model.size": _SIZES,
    },
    "blend": {},  # Its members have the spaces.
}
# With another value of one of these, a trial's validation logloss would not be comparable with the others'.
_FIXED_KEYS = {"model.name", "model.members", "train.seed", "train.valid_rows"}
_INPUT_KEYS = ["model.features", "model.contexts", "model.targets"]


def get_default_space(model_name: str) -> SearchSpace:
    if model_name in _SPACES_BY_MODEL:
        return _SPACES_BY_MODEL[model_name]
    model_keys = _list_hyperparameters(model_name) if model_name in MODELS else []
    return _OPTIMIZER_SPACE | {key: values for key, values in _ARCHITECTURE_SPACE.items() if key in model_keys}


def parse_space(assignments: Sequence[str]) -> SearchSpace:
    """Parse `KEY=[A, B]` and `KEY={low: A, high: B}` assignments."""
    space: SearchSpace = {}
    for assignment in assignments:
        key, _, values_yaml = assignment.partition("=")
        values = parse_yaml(values_yaml, f"--search {key}")
        if not values or not isinstance(values, dict | list):
            raise UserError(
                f"--search {assignment}: expected choices or a range, as in --search 'model.size=[8, 16]' or "
                "--search 'train.learning_rate={low: 0.0001, high: 0.01, log: true}'."
            )
        space[key.strip()] = values if isinstance(values, list) else Range.from_dict(values, f"--search {key}")
    return space


def build_search_groups(spec: Spec, user_space: SearchSpace) -> list[SearchGroup]:
    """Divide `user_space`, or the default if it is empty, into groups. Raise UserError for an unsupported key.

    In a blend, a key such as `model.size` belongs to each member that uses it, and `model.members.2.size` to one.
    """
    members = dict(enumerate(make_member_specs(spec), 1)) if spec.model.name == "blend" else {}
    shared_keys = _list_searchable_keys(spec)
    if members:
        shared_keys = [key for key in shared_keys if not key.startswith("train.")]
    valid_keys = list(shared_keys)
    shared_space = {key: values for key, values in user_space.items() if key in shared_keys}
    groups = [SearchGroup(0, shared_space if user_space else get_default_space(spec.model.name))]
    for number, member in members.items():
        source, member_space = user_space or get_default_space(member.model.name), {}
        for key in _list_searchable_keys(member):
            if key not in shared_keys:
                member_key = f"model.members.{number}.{key.removeprefix('model.')}"
                valid_keys += [key, member_key]
                if values := source.get(member_key) or source.get(key):
                    member_space[member_key] = values
        groups.append(SearchGroup(number, member_space))
    for key in user_space:
        if key not in valid_keys:
            reason = f"{spec.model.name} does not use it" if key in get_unused_keys(spec) else "it cannot be tuned"
            raise UserError(f"--search {key}: {reason}. {format_suggestion(key, valid_keys)}")
    if not any(group.space for group in groups):
        raise UserError("No member of this blend has a default search space. Pass --search, or tune another --model.")
    return [group for group in groups if group.space]


def _list_hyperparameters(model_name: str) -> list[str]:
    config_class = getattr(get_backend(model_name), "Config", None) or load_model_class(model_name).Config
    return [f"model.{name}" for name in config_class.model_fields]


def _list_searchable_keys(spec: Spec) -> list[str]:
    keys = [*_list_hyperparameters(spec.model.name), *_INPUT_KEYS]
    keys += [f"train.{name}" for name in TrainConfig.model_fields]
    keys += [f"encoding.{name}" for name in EncodingConfig.model_fields]
    excluded_keys = _FIXED_KEYS | get_unused_keys(spec)
    return [key for key in keys if key not in excluded_keys]
