"""The inputs of a network: a batch whose ids have been replaced with embeddings.

Shapes here and in `layers` use B for the batch size, F for the number of fields, D for the embedding size, U for the
number of distinct texts or items in the batch, L for the padded text length, and E for the number of context entries.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layout:
    """The schema of `Embedded`, which is known when the network is constructed."""

    fields: tuple[str, ...]  # The feature name of each field.
    numbers: int = 0  # The number of dense numeric inputs.
    texts: tuple[str, ...] = ()  # The features that are also provided as word sequences.
    contexts: tuple[str, ...] = ()
    item_fields: int = 0  # The number of fields of a context entry's item.
    context_numbers: int = 0  # The number of numeric fields that belong to the context entry itself.
    targets: int = 0  # The number of heads beside the click's.
    item_field_indices: tuple[int, ...] = ()  # The index in `fields` of each field of an item.


@dataclass
class Text:
    """One text feature of a batch, deduplicated."""

    words: Tensor  # [U, L, word size]: word embeddings, zero beyond each text's length
    lengths: Tensor  # [U]; may be 0
    of_row: Tensor  # [B]: the index of each row's text in `words`


@dataclass
class Context:
    """One context of a batch: the entries of all rows, concatenated in row order without padding."""

    row: Tensor  # [E]: the index of each entry's batch row
    item: Tensor  # [E]: the index of each entry's item in `Embedded.items`
    lengths: Tensor  # [B]: each row's entry count; may be 0
    numbers: Tensor  # [E, context_numbers, D]


@dataclass
class Embedded:
    """An embedded batch. Inputs that the network's `Needs` do not request are empty.

    A field of tags or words is their mean embedding. A numeric field is its bin's embedding, or a scaled embedding.
    """

    fields: Tensor  # [B, F, D]
    linear: Tensor  # [B, F]: first-order weights, pooled like `fields`
    numbers: Tensor  # [B, numbers]: transformed, standardized and clipped; 0 where missing
    items: Tensor  # [U, item_fields, D]: from the same embedding rows as `fields`
    contexts: dict[str, Context] = field(default_factory=dict)
    texts: dict[str, Text] = field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of fields and the embedding size: (F, D)."""
        return self.fields.shape[1], self.fields.shape[2]

    def project(self, weight: Tensor) -> Tensor:
        """Return [e_1; ...; e_F] W^T, a linear layer on the concatenated fields. [outputs, F * D] -> [B, outputs]."""
        return self.fields.flatten(1) @ weight.T

    def pair_sums(self) -> Tensor:
        """Return the bi-interaction sum_{i<j} e_i * e_j = ((sum_i e_i)^2 - sum_i e_i^2) / 2, as [B, D]."""
        return (self.fields.sum(1).square() - self.fields.square().sum(1)) / 2

    def field_sums(self, signed: int) -> Tensor:
        """Return sum_i e_i for the first `signed` columns and sum_i |e_i| for the rest, as [B, D]."""
        return torch.cat([self.fields[:, :, :signed].sum(1), self.fields[:, :, signed:].abs().sum(1)], 1)
