"""Resolution of `model.targets` against the spec and the model."""

from ctr_models.common.model_registry import CLASSIC_BACKENDS
from ctr_models.data.targets import SCORE_COLUMN, get_score_column
from ctr_models.models import load_model_class
from schemas.errors import UserError, format_suggestion
from schemas.spec import Spec
from schemas.training import TargetConfig


def accepts_targets(model_name: str) -> bool:
    """Return whether the model is a network that can learn targets."""
    return model_name not in CLASSIC_BACKENDS and load_model_class(model_name).supports_targets()


def reject_targets(spec: Spec) -> None:
    """Raise UserError if the spec lists targets. A model that predicts only the click calls this."""
    if spec.model.targets:
        raise UserError(
            f"model.targets: {spec.model.name} predicts only the click. Remove the key, or use dcnv2, mmoe, ple or a "
            "network that implements `forward_targets`."
        )


def select_targets(spec: Spec) -> list[TargetConfig]:
    """Return a network's targets in the order of its heads, auxiliary ones last. Raise UserError if one is invalid."""
    network_class, impressions = load_model_class(spec.model.name), spec.impressions
    if not network_class.supports_targets():
        reject_targets(spec)
        return []
    targets = spec.model.targets
    if targets is None:
        targets = [TargetConfig(name=name) for name in impressions.outcomes if network_class.targets_all_outcomes]
    for target in targets:
        if target.name not in impressions.outcomes:
            hint = format_suggestion(target.name, impressions.outcomes) if impressions.outcomes else "Add it there."
            raise UserError(f"model.targets: '{target.name}' is not in impressions.outcomes. {hint}")
        score_column = get_score_column(target.name)
        has_conflict = target.name == SCORE_COLUMN or score_column in (*impressions.key, *impressions.keep)
        if has_conflict and not target.auxiliary:
            raise UserError(
                f"model.targets: the output of '{target.name}' conflicts with the click's `{SCORE_COLUMN}` or with a "
                f"key or keep column `{score_column}`. Rename the outcome with `derive`."
            )
    return sorted(targets, key=lambda target: target.auxiliary)
