"""Batches of tensors, in which embedding rows, context items and texts are deduplicated."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, is_dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ctr_models.common.ragged import compute_list_indices, compute_offsets
from ctr_models.encoding.encoder import FIELD_TABLE, WORD_TABLE, EncodedRows, EncodedTexts, FeatureEncoder
from ctr_models.encoding.feature_selection import FeatureSelection
from ctr_models.encoding.id_map import factorize_ids
from ctr_models.encoding.jagged import JaggedIndices


@dataclass(frozen=True)
class JaggedTensor:
    """`JaggedIndices` as the arguments of `torch.nn.functional.embedding_bag`."""

    offsets: Tensor  # int32 [bags + 1]
    indices: Tensor  # int32 [entries]
    weights: Tensor  # float32 [entries]

    @classmethod
    def from_numpy(cls, bags: JaggedIndices) -> Self:
        return cls(*map(torch.from_numpy, (bags.offsets.astype(np.int32), bags.indices, bags.weights)))


@dataclass(frozen=True)
class EmbeddingLookup:
    """The rows that a batch reads from one embedding table, and the bags into which it pools them."""

    row_indices: Tensor  # Distinct table rows, grouped by the rank that stores them.
    split_sizes: list[int]  # The number of `row_indices` for each rank.
    bags: JaggedTensor  # Its indices are positions in `row_indices`.
    transposed_bags: JaggedTensor | None  # For the backward pass on a CPU; otherwise None.


@dataclass(frozen=True)
class ContextIndex:
    """The entries of one context, concatenated in row order."""

    row_indices: Tensor  # [entries], into the batch's rows
    item_indices: Tensor  # [entries], into the batch's distinct items
    lengths: Tensor  # [rows]


@dataclass(frozen=True)
class TextIndex:
    """The distinct texts of one text column."""

    lengths: Tensor  # [distinct texts]
    text_indices: Tensor  # [rows], into the distinct texts
    max_length: int


@dataclass(frozen=True)
class Batch:
    """The inputs of one step, before the embedding lookup."""

    row_count: int
    lookups: dict[str, EmbeddingLookup]  # By embedding table name.
    numbers: Tensor  # [rows, standardized columns]
    item_count: int  # The number of distinct items in all contexts.
    contexts: dict[str, ContextIndex]
    texts: dict[str, TextIndex]
    labels: Tensor | None  # [rows]
    weights: Tensor | None = None  # [rows], 0 for padding; None if all rows count equally
    # [rows, targets]. For training, the labels of the heads. For validation, the output targets' values, or NaN.
    targets: Tensor | None = None
    target_weights: Tensor | None = None  # [rows, targets], for training. They multiply `weights`.

    def get_bag_shapes(self, features: FeatureSelection) -> dict[str, list[tuple[int, int]]]:
        """Return the (count, bags per element) of the consecutive segments of each table's bags.

        FIELD_TABLE has the rows' fields, the items' fields and then each context's numbers. WORD_TABLE has each text
        column's distinct texts, with one bag per word and empty bags up to `max_length`.
        """
        field_shapes = [(self.row_count, len(features.columns)), (self.item_count, len(features.item_fields))]
        field_shapes += [(len(index.row_indices), len(features.context_numbers)) for index in self.contexts.values()]
        word_shapes = [(len(index.lengths), index.max_length) for index in self.texts.values()]
        return {FIELD_TABLE: field_shapes, WORD_TABLE: word_shapes}

    def to(self, device: torch.device) -> Self:
        if device.type == "cpu":
            return self
        return map_leaves(self, Tensor, lambda tensor: tensor.to(device, non_blocking=True))


def map_leaves(value: Any, leaf_type: type, function: Callable[[Any], Any]) -> Any:
    """Copy a tree of dataclasses and dicts, applying `function` to each leaf of type `leaf_type`."""
    if isinstance(value, leaf_type):
        return function(value)
    if isinstance(value, dict):
        return {key: map_leaves(child, leaf_type, function) for key, child in value.items()}
    if is_dataclass(value):
        return type(value)(**map_leaves(vars(value), leaf_type, function))  # type: ignore[misc]
    return value


class BatchCollator:
    """Encodes rows of a feature table into batches, for embedding tables sharded over `world_size` ranks.

    `items` has the item versions that contexts reference. They are encoded once.
    """

    def __init__(self, encoder: FeatureEncoder, items: Iterable[pa.Table], world_size: int = 1) -> None:
        self._encoder, self._features, self._world_size = encoder, encoder.config.choice, world_size
        self._items = encoder.encode_items(items)

    def make_batches(
        self,
        rows: pa.Table,
        bounds: Iterable[tuple[int, int]],
        labels: np.ndarray | None = None,
        transpose: bool = False,
    ) -> list[Batch]:
        """Return a batch of `rows[start:end]` for each pair in `bounds`. `transpose` adds `transposed_bags`."""
        encoded = self._encoder.encode(rows, self._items)
        return [self._make_batch(encoded, int(start), int(end), labels, transpose) for start, end in bounds]

    def _make_batch(
        self, encoded: EncodedRows, start: int, end: int, labels: np.ndarray | None, transpose: bool
    ) -> Batch:
        field_count = len(self._features.columns)
        field_bags = encoded.fields.slice(start * field_count, end * field_count)
        item_count, context_bags, contexts = self._collate_contexts(encoded, start, end)
        bags_by_table = {FIELD_TABLE: JaggedIndices.concatenate([field_bags, *context_bags])}
        texts = {name: _deduplicate_texts(column, start, end) for name, column in encoded.texts.items()}
        if texts:
            bags_by_table[WORD_TABLE] = JaggedIndices.concatenate([words for words, _ in texts.values()])
        return Batch(
            row_count=end - start,
            lookups={name: self._make_lookup(bags, transpose) for name, bags in bags_by_table.items()},
            numbers=torch.from_numpy(encoded.numbers[start:end]),
            item_count=item_count,
            contexts=contexts,
            texts={name: index for name, (_, index) in texts.items()},
            labels=None if labels is None else torch.from_numpy(labels[start:end].astype(np.float32)),
        )

    def _collate_contexts(
        self, encoded: EncodedRows, start: int, end: int
    ) -> tuple[int, list[JaggedIndices], dict[str, ContextIndex]]:
        """Return the distinct item count, the bags of those items and of each context's numbers, and the indices."""
        if not encoded.contexts:
            return 0, [], {}
        field_count, number_count = len(self._features.item_fields), len(self._features.context_numbers)
        spans = [(context, slice(*context.offsets[[start, end]])) for context in encoded.contexts.values()]
        referenced_items = np.concatenate([context.item_indices[entries] for context, entries in spans])
        first_indices, inverse = factorize_ids(referenced_items)
        bags, contexts = [self._items.fields.take(referenced_items[first_indices], field_count)], {}
        for name, (context, entries) in zip(encoded.contexts, spans, strict=True):
            bags.append(context.numbers.slice(entries.start * number_count, entries.stop * number_count))
            lengths = np.diff(context.offsets[start : end + 1])
            item_indices, inverse = np.split(inverse, [entries.stop - entries.start])
            contexts[name] = ContextIndex(*map(_to_long_tensor, (compute_list_indices(lengths), item_indices, lengths)))
        return len(first_indices), bags, contexts

    def _make_lookup(self, bags: JaggedIndices, transpose: bool) -> EmbeddingLookup:
        first_indices, inverse = factorize_ids(bags.indices)
        row_indices, split_sizes = bags.indices[first_indices], [len(first_indices)]
        if self._world_size > 1:
            ranks = (row_indices % self._world_size).astype(np.uint16)
            order = np.argsort(ranks, kind="stable")
            inverse_order = np.empty(len(row_indices), np.int32)
            inverse_order[order] = np.arange(len(row_indices))
            row_indices, inverse = row_indices[order], inverse_order.take(inverse)
            split_sizes = np.bincount(ranks, minlength=self._world_size).tolist()
        local_bags = JaggedIndices(bags.offsets, inverse, bags.weights)
        transposed = JaggedTensor.from_numpy(local_bags.transpose(len(row_indices))) if transpose else None
        return EmbeddingLookup(
            _to_long_tensor(row_indices), split_sizes, JaggedTensor.from_numpy(local_bags), transposed
        )


def _to_long_tensor(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.int64, copy=False))


def _deduplicate_texts(column: EncodedTexts, start: int, end: int) -> tuple[JaggedIndices, TextIndex]:
    """Return [distinct texts * max_length] bags, which have one word or are empty, and their index."""
    first_indices, inverse = factorize_ids(column.hashes[start:end])
    texts = column.words.take(first_indices + start)
    lengths = np.diff(texts.offsets)
    max_length = int(lengths.max(initial=1))
    has_word = np.arange(max_length) < lengths[:, None]
    word_bags = JaggedIndices(compute_offsets(has_word.ravel()), texts.indices, texts.weights)
    return word_bags, TextIndex(_to_long_tensor(lengths), _to_long_tensor(inverse), max_length)
