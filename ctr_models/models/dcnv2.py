from dataclasses import replace

import torch
from pydantic import PositiveInt
from torch import Tensor

from ctr_models.inputs import Embedded, Layout
from ctr_models.layers.context import ContextMatching
from ctr_models.layers.cross import MatrixCross
from ctr_models.layers.mlp import Deep, DeepConfig, Heads, Logit, fields_and_numbers
from ctr_models.network import Needs, Network


class DCNv2Config(DeepConfig):
    layers: PositiveInt = 3
    """The number of cross layers."""
    rank: PositiveInt | None = 64
    """The rank of a cross layer's matrix; null for a full-rank matrix."""
    stacked: bool = False
    """Feed the cross layers' output to the MLP, instead of running the two in parallel."""
    pool_contexts: bool = False
    """Add each context's mean entry to the fields, and its products with the target's fields."""


class DCNv2(Network):
    """Deep & Cross network with a weight matrix in each cross layer.

    logit = v . Cross(x) + MLP(x), or MLP(Cross(x)) if stacked,  x = [e_1; ...; e_F; numbers]

    Each target is a linear head on the inputs of the click's output layers.
    """

    Config = DCNv2Config

    def __init__(self, config: DCNv2Config, layout: Layout) -> None:
        super().__init__(config, layout)
        self.interests = ContextMatching(layout) if config.pool_contexts and layout.contexts else None
        field_count = self.interests.field_count if self.interests else len(layout.fields)
        input_size = field_count * config.size + layout.numbers
        self.cross = MatrixCross(input_size, config.layers, config.rank)
        self.deep = Deep(input_size, config)
        # The cross network's output layer in the parallel structure.
        self.beside = None if config.stacked else Logit(input_size)
        shared_size = config.hidden[-1] + (0 if config.stacked else input_size)
        self.heads = Heads(shared_size, layout.targets) if layout.targets else None

    @classmethod
    def needs(cls, config: DCNv2Config) -> Needs:
        return Needs(size=config.size, numbers=True, contexts=config.pool_contexts)

    def forward(self, inputs: Embedded) -> Tensor:
        inputs = self._add_interests(inputs)
        crossed = self.cross(fields_and_numbers(inputs))
        if self.beside is None:
            return self.deep(crossed)
        return self.beside(crossed) + self.deep.on_fields(inputs, after=inputs.numbers)

    def _add_interests(self, inputs: Embedded) -> Embedded:
        return replace(inputs, fields=self.interests(inputs)) if self.interests else inputs

    def forward_targets(self, inputs: Embedded, target_count: int) -> Tensor:
        assert self.heads is not None, "the network has no targets"
        _, mlp, logit = self.deep
        inputs = self._add_interests(inputs)
        crossed = self.cross(fields_and_numbers(inputs))
        if self.beside is None:
            shared = mlp(crossed)
            click_logits = logit(shared)
        else:
            hidden = self.deep.compute_hidden(inputs, after=inputs.numbers)
            shared, click_logits = torch.cat([crossed, hidden], 1), self.beside(crossed) + logit(hidden)
        return torch.cat([click_logits[:, None], self.heads.compute_outputs(shared, target_count)], 1)
