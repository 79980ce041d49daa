"""Layers that pool each context (page, clicked, unclicked) into additional fields: DCIN's user interests."""

import math
from typing import cast

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from ctr_models.inputs import Context, Embedded, Layout
from ctr_models.kernels.dispatch import disable_cpu_autocast
from ctr_models.network import NetworkConfig

MAX_ENTRY_WEIGHT = 20.0
_PRODUCT_SCALE = 8.0  # Embeddings are small, so their products would otherwise be far smaller than the other fields.


class ContextAttentionConfig(NetworkConfig):
    context_hidden: PositiveInt = 32
    """The hidden width of the attention network over a context's entries."""


class ContextPooling(nn.Module):
    """Appends each context's mean entry to the target's fields e_t. `Embedded` -> [B, field_count, D].

    An entry consists of its item's fields and its own numeric fields. An empty context gives zeros.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.context_names = layout.contexts
        self.field_count = len(layout.fields) + len(layout.contexts) * (layout.item_fields + layout.context_numbers)

    def compute_entry_weights(self, inputs: Embedded) -> list[Tensor]:
        """Return each context's entry weights, [E]."""
        contexts = (inputs.contexts[name] for name in self.context_names)
        return [1 / context.lengths.index_select(0, context.row) for context in contexts]

    def forward(self, inputs: Embedded) -> Tensor:
        with disable_cpu_autocast():
            interests = [
                _sum_entries(inputs.contexts[name], inputs.items, weights)
                for name, weights in zip(self.context_names, self.compute_entry_weights(inputs), strict=True)
            ]
        return torch.cat([inputs.fields, *interests], 1)


class ContextMatching(ContextPooling):
    """`ContextPooling` that also appends the elementwise product of each mean item field with the target's."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.field_count += len(layout.contexts) * layout.item_fields
        self.register_buffer("target_indices", torch.tensor(layout.item_field_indices), persistent=False)

    def forward(self, inputs: Embedded) -> Tensor:
        pooled = super().forward(inputs)
        targets = _PRODUCT_SCALE * inputs.fields.index_select(1, cast(Tensor, self.target_indices))
        entries = pooled[:, inputs.fields.shape[1] :].unflatten(1, (len(self.context_names), -1))
        return torch.cat([pooled, (entries[:, :, : targets.shape[1]] * targets[:, None]).flatten(1, 2)], 1)


class ContextAttention(ContextPooling):
    """`ContextPooling` with learned weights and no softmax: a context gives sum_i TargetSimilarity(e_t, e_i) e_i."""

    def __init__(self, layout: Layout, config: ContextAttentionConfig) -> None:
        super().__init__(layout)
        self.similarities = nn.ModuleList(TargetSimilarity(layout, config) for _ in layout.contexts)

    def compute_entry_weights(self, inputs: Embedded) -> list[Tensor]:
        if not self.context_names:
            return []
        # A single matmul for all contexts reads the items only once.
        item_weight = torch.cat([cast(TargetSimilarity, similarity).item_weight for similarity in self.similarities])
        projections = functional.linear(inputs.items.flatten(1), item_weight).float().chunk(len(self.similarities), 1)
        return [
            similarity(inputs.fields, projected_items, inputs.contexts[name])
            for name, similarity, projected_items in zip(
                self.context_names, self.similarities, projections, strict=True
            )
        ]


class TargetSimilarity(nn.Module):
    """The weight of entry e_i for the target e_t: w / (1 + w / MAX_ENTRY_WEIGHT), where w = exp(MLP([e_t; e_i])).

    The hidden layer's matrix is applied in column blocks, so that each target and each distinct item is projected once.
    """

    def __init__(self, layout: Layout, config: ContextAttentionConfig) -> None:
        super().__init__()
        field_counts = len(layout.fields), layout.item_fields, layout.context_numbers
        self.block_widths = [count * config.size for count in field_counts]
        self.hidden = nn.Linear(sum(self.block_widths), config.context_hidden)
        self.output = nn.Linear(config.context_hidden, 1)
        nn.init.kaiming_normal_(self.hidden.weight)
        nn.init.zeros_(self.hidden.bias)
        # Entry weights start near 1. With much smaller ones, the id embeddings overfit before any context is learned.
        nn.init.zeros_(self.output.bias)

    @property
    def item_weight(self) -> Tensor:
        return self.hidden.weight.split(self.block_widths, 1)[1]

    def forward(self, target: Tensor, projected_items: Tensor, context: Context) -> Tensor:
        """Return the entry weights, [E]. `target` is [B, F, D], and `projected_items` is items @ item_weight^T."""
        target_weight, _, number_weight = self.hidden.weight.split(self.block_widths, 1)
        projected_target = functional.linear(target.flatten(1), target_weight, self.hidden.bias).float()
        hidden = projected_target.index_select(0, context.row)
        hidden += projected_items.index_select(0, context.item)
        if number_weight.numel():
            hidden += functional.linear(context.numbers.flatten(1), number_weight)
        exponent = self.output(hidden.relu_()).squeeze(1).float()
        return MAX_ENTRY_WEIGHT * torch.sigmoid(exponent - math.log(MAX_ENTRY_WEIGHT))


def _sum_entries(context: Context, items: Tensor, weights: Tensor) -> Tensor:
    """Return sum_i weights_i e_i for each row, as [B, entry fields, D], without gathering the entries' items."""
    offsets = context.lengths.cumsum(0) - context.lengths
    weights = weights.to(items.dtype)
    item_sums = functional.embedding_bag(
        context.item, items.flatten(1), offsets, mode="sum", per_sample_weights=weights
    )
    numbers = context.numbers * weights[:, None, None]
    number_sums = numbers.new_zeros(len(offsets), *numbers.shape[1:]).index_add(0, context.row, numbers)
    return torch.cat([item_sums.unflatten(1, items.shape[1:]), number_sums], 1)
