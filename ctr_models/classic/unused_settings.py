"""The `train` and `encoding` keys that have no effect on a model.

They are not errors, because `--model` and `compare` apply one spec's sections to several models.
"""

from ctr_models.classic.blend import make_member_specs
from schemas.spec import Spec
from schemas.training import EncodingConfig

_NETWORK_KEYS = frozenset(
    {
        "train.epochs",
        "train.stop_on_regression",
        "train.checks_per_epoch",
        "train.batch_size",
        "train.learning_rate",
        "train.embedding_learning_rate",
        "train.decay",
        "train.l2",
        "train.embedding_l2",
        "train.averaging",
        "train.precision",
        "train.device",
        "train.compile",
        "train.graphs",
        "train.checkpoint_steps",
        "train.reader",
    }
)
_UNUSED_KEYS = {
    "gbdt": _NETWORK_KEYS | {f"encoding.{key}" for key in EncodingConfig.model_fields if key != "min_count"},
    "lr-owlqn": _NETWORK_KEYS | {"train.patience"},
}


def get_unused_keys(spec: Spec) -> frozenset[str]:
    """Return the dotted keys that the spec's model does not read. For a blend, those that no member reads."""
    if spec.model.name == "blend":
        return frozenset.intersection(*map(get_unused_keys, make_member_specs(spec)))
    return _UNUSED_KEYS.get(spec.model.name, frozenset())


def find_unused_settings(spec: Spec) -> list[str]:
    """Return the dotted keys that `spec` sets and its model does not read."""
    keys = [f"{section}.{key}" for section in ("train", "encoding") for key in getattr(spec, section).model_fields_set]
    unused_settings = sorted(get_unused_keys(spec).intersection(keys))
    if spec.model.name == "blend":
        members = zip(spec.model.hyperparameters.get("members") or (), make_member_specs(spec), strict=False)
        for number, (member, member_spec) in enumerate(members, 1):
            member_keys = [f"train.{key}" for key in member.get("train", ())] if isinstance(member, dict) else []
            unused_keys = get_unused_keys(member_spec)
            unused_settings += [f"model.members.{number}.{key}" for key in member_keys if key in unused_keys]
    return unused_settings
