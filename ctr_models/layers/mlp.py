"""Fully connected layers and their configs. Users' models import these names, so they must not change."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Annotated, cast

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ctr_models.inputs import Embedded
from ctr_models.kernels.cpu.activations import compute_active_units
from ctr_models.kernels.dispatch import should_use_inference_kernels
from ctr_models.layers.dense import Dense, apply_linear
from ctr_models.layers.dropout import Dropout
from ctr_models.network import NetworkConfig

Widths = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
Share = Annotated[float, Field(ge=0, lt=1)]  # A probability below 1.

_MIN_ROWS_TO_SKIP_UNITS = 512  # In a smaller batch, selecting the active units' weights costs more than it saves.


class DropoutConfig(NetworkConfig):
    dropout: Share = 0.0
    """The dropout probability of hidden units."""


class DeepConfig(DropoutConfig):
    hidden: Widths = (512, 256)
    """The widths of the MLP's hidden layers."""


class MLP(nn.Sequential):
    """A multilayer perceptron: h <- Dropout(ReLU(W h + b)) for each of `widths`. [B, inputs] -> [B, widths[-1]]."""

    def __init__(self, inputs: int, widths: Sequence[int], dropout: float) -> None:
        super().__init__()
        for in_features, out_features in pairwise([inputs, *widths]):
            self.extend([Dense(in_features, out_features), nn.ReLU(inplace=True), Dropout(dropout)])


class Logit(nn.Linear):
    """The output layer w . x + b, where x is a row's `inputs` values, flattened. [B, ...] -> [B].

    It runs in fp32 even under autocast, because bf16 logits would make most scores tie.
    """

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs, 1)

    def forward(self, input: Tensor) -> Tensor:
        with _disable_autocast(input.device.type):
            return input.flatten(1).to(self.weight.dtype) @ self.weight[0] + self.bias


class Heads(nn.Linear):
    """One `Logit` for each of `out_features` targets, on the same input."""

    def compute_outputs(self, inputs: Tensor, head_count: int) -> Tensor:
        """Apply the first `head_count` heads. [B, in_features] -> [B, head_count]."""
        with _disable_autocast(inputs.device.type):
            return torch.addmm(self.bias[:head_count], inputs.to(self.weight.dtype), self.weight[:head_count].T)


def _disable_autocast(device_type: str) -> AbstractContextManager[object]:
    return torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext()


class Deep(nn.Sequential):
    """An `MLP` on a row's `inputs` values, flattened, followed by a `Logit`. [B, ...] -> [B]."""

    def __init__(self, inputs: int, config: DeepConfig) -> None:
        super().__init__(nn.Flatten(), MLP(inputs, config.hidden, config.dropout), Logit(config.hidden[-1]))

    def on_fields(self, inputs: Embedded, before: Tensor | None = None, after: Tensor | None = None) -> Tensor:
        """Return `self([before; e_1; ...; e_F; after])`. `before` and `after` are optional inputs, [B, any width].

        The first layer goes through `Embedded.project`, which is faster on a CPU when ids repeat within the batch.
        """
        return self[2](self.compute_hidden(inputs, before, after))

    def compute_hidden(self, inputs: Embedded, before: Tensor | None = None, after: Tensor | None = None) -> Tensor:
        """Return the last hidden layer of `on_fields`, [B, hidden[-1]]."""
        _, mlp, _ = self
        first_layer, *later_layers = cast(MLP, mlp)
        weight, bias = cast(Tensor, first_layer.weight), cast(Tensor, first_layer.bias)
        if before is None and after is None:
            hidden = inputs.project(weight)
        else:
            widths = [0 if before is None else before.shape[1], math.prod(inputs.shape)]
            before_weight, field_weight, after_weight = weight.split(
                [*widths, 0 if after is None else after.shape[1]], 1
            )
            hidden = inputs.project(field_weight)
            for extra_inputs, extra_weight in ((before, before_weight), (after, after_weight)):
                if extra_inputs is not None:
                    hidden = torch.addmm(hidden, extra_inputs, extra_weight.T)
        if should_use_inference_kernels(hidden) and len(hidden) >= _MIN_ROWS_TO_SKIP_UNITS and _is_plain_relu(mlp):
            return self._infer_hidden(hidden)
        hidden = hidden.add_(bias)
        for layer in later_layers:
            hidden = layer(hidden)
        return hidden

    def _infer_hidden(self, hidden: Tensor) -> Tensor:
        """Apply the rest of the MLP to `hidden`, the first layer's product without its bias. This overwrites it."""
        _, mlp, _ = self
        layers = [layer for layer in mlp.children() if isinstance(layer, Dense)]
        for previous_layer, layer in pairwise(layers):
            activations, unit_indices = compute_active_units(hidden, previous_layer.bias)
            hidden = apply_linear(activations, layer.weight.index_select(1, unit_indices))
        return hidden.add_(layers[-1].bias).relu_()


def _is_plain_relu(mlp: nn.Module) -> bool:
    """Return whether `mlp` has only the layers that `MLP` creates, and applies no dropout."""
    layers = list(mlp.children())
    has_default_layers = list(map(type, layers)) == [Dense, nn.ReLU, Dropout] * (len(layers) // 3)
    return has_default_layers and not any(layer.training for layer in layers)


def fields_and_numbers(inputs: Embedded) -> Tensor:
    """Return the concatenation [e_1; ...; e_F; numbers], as [B, F * D + numbers]."""
    return torch.cat([inputs.fields.flatten(1), inputs.numbers], 1)
