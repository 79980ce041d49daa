"""The workflow of `models`. The field names of the results are the `--json` keys."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from ctr_models.common.model_registry import CLASSIC_BACKENDS
from ctr_models.models import ALL_MODEL_NAMES, load_model_class


@dataclass(frozen=True)
class ModelSetting:
    default: Any  # None if the setting is required.
    description: str


@dataclass(frozen=True)
class ModelDescription:
    summary: str
    settings: dict[str, ModelSetting]  # By key of the spec's `model` section.


def describe_models(name: str | None = None) -> dict[str, ModelDescription]:
    """Describe all built-in models, or only the model with this `name` or import path."""
    return {model_name: _describe_model(model_name) for model_name in ([name] if name else ALL_MODEL_NAMES)}


def _describe_model(name: str) -> ModelDescription:
    model = resolve_name(CLASSIC_BACKENDS[name]) if name in CLASSIC_BACKENDS else load_model_class(name)
    settings = {
        key: ModelSetting(
            default=None if field.is_required() else field.get_default(call_default_factory=True),
            description=field.description or "",
        )
        for key, field in model.Config.model_fields.items()
    }
    return ModelDescription((model.__doc__ or "").strip().partition("\n")[0], settings)
