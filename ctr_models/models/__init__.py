"""The registry of built-in neural models. Importing this package does not import torch.

Each model maps `Embedded` to logits [B]. In their formulas, e_i is the embedding of field i, w_i is its first-order
weight, [x; y] is a concatenation, and * is an elementwise product. `clickmill models` prints the first line of each
class's docstring, and the docstrings of its config's fields.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ctr_models.common.model_registry import CLASSIC_BACKENDS
from schemas.base import StrictConfig
from schemas.errors import UserError, format_suggestion

if TYPE_CHECKING:
    from ctr_models.network import Network

MODELS = {
    "lr": "ctr_models.models.lr:LR",
    "fm": "ctr_models.models.fm:FM",
    "mlr": "ctr_models.models.mlr:MLR",
    "fnn": "ctr_models.models.fnn:FNN",
    "wide-deep": "ctr_models.models.wide_deep:WideDeep",
    "deepfm": "ctr_models.models.deepfm:DeepFM",
    "nfm": "ctr_models.models.nfm:NFM",
    "afm": "ctr_models.models.afm:AFM",
    "pnn": "ctr_models.models.pnn:PNN",
    "ccpm": "ctr_models.models.ccpm:CCPM",
    "xdeepfm": "ctr_models.models.xdeepfm:XDeepFM",
    "dcn": "ctr_models.models.dcn:DCN",
    "dcnv2": "ctr_models.models.dcnv2:DCNv2",
    "finalmlp": "ctr_models.models.finalmlp:FinalMLP",
    "mmoe": "ctr_models.models.multi_task:MMoE",
    "ple": "ctr_models.models.multi_task:PLE",
    "dfin": "ctr_models.models.dfin:DFIN",
    "context-pooling": "ctr_models.models.deep_context:PoolingNetwork",
    "context-attention": "ctr_models.models.deep_context:AttentionNetwork",
    "dcin-pooling": "ctr_models.models.dcin:DCINPooling",
    "dcin-attention": "ctr_models.models.dcin:DCINAttention",
    "tafm": "ctr_models.models.tafm:TAFM",
    "dbnlr": "ctr_models.models.fdnn:DBNLR",
    "fdnn": "ctr_models.models.fdnn:FDNN",
}

ALL_MODEL_NAMES = [*MODELS, *CLASSIC_BACKENDS]


def load_model_class(name: str) -> "type[Network]":
    """Import the class for a built-in model name, `package.module:Class` or `package.module.Class`.

    Raises UserError if the class is missing or is not a valid `Network`.
    """
    path = MODELS.get(name, name)
    module_name, _, class_name = path.rpartition(":" if ":" in path else ".")
    if not all(identifier.isidentifier() for identifier in [*module_name.split("."), class_name]):
        raise UserError(
            f"model.name: unknown model '{name}'. {format_suggestion(name, ALL_MODEL_NAMES)} "
            "Specify a custom model as package.module:Class."
        )
    from ctr_models.network import Network

    try:
        module = import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise UserError(
            f"model.name: cannot import '{module_name}': {error}. It must be installed or on PYTHONPATH."
        ) from None
    network_classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Network) and value is not Network
    }
    if class_name not in network_classes:
        raise UserError(
            f"model.name: '{module_name}' has no subclass of ctr_models.network.Network named '{class_name}'. "
            f"{format_suggestion(class_name, network_classes)}"
        )
    network_class = network_classes[class_name]
    if not issubclass(network_class.Config, StrictConfig):
        raise UserError(f"model.name: {class_name}.Config must be a subclass of ctr_models.network.NetworkConfig.")
    return network_class
