"""Padding of batches to the static shapes that CUDA graphs require. It affects neither the loss nor the weights."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ctr_models.data.batch import Batch, ContextIndex, EmbeddingLookup, JaggedTensor, TextIndex
from ctr_models.encoding.encoder import EncoderConfig

# One GPU thread sums each bag, so the padding entries are distributed over this many extra bags.
_PADDING_BAG_COUNT = 1024


class BatchPadder:
    """Pads each variable dimension to a capacity that only grows, so that shapes converge after a few batches.

    `batch_size` is the maximum row count of a batch.
    """

    def __init__(self, config: EncoderConfig, batch_size: int) -> None:
        self._config = config
        # The contexts' padding entries are assigned to padding rows, so even a full batch needs some.
        extra_row_count = 1 + batch_size // 32 if config.choice.contexts else 0
        self._row_count = _round_up_to_8(batch_size + extra_row_count)
        self._capacities: dict[tuple[str, str], int] = {}

    def pad_batch(self, batch: Batch) -> Batch:
        """Return a padded copy of a labelled `batch`, whose padding rows have a weight of 0."""
        assert batch.labels is not None
        item_count = self._reserve_capacity("items", "", batch.item_count) if batch.contexts else 0
        weights = torch.ones(batch.row_count) if batch.weights is None else batch.weights
        padded = replace(
            batch,
            row_count=self._row_count,
            numbers=_pad_tensor(batch.numbers, self._row_count),
            item_count=item_count,
            contexts={name: self._pad_context(name, index, item_count) for name, index in batch.contexts.items()},
            texts={name: self._pad_texts(name, index) for name, index in batch.texts.items()},
            labels=_pad_tensor(batch.labels, self._row_count),
            weights=_pad_tensor(weights, self._row_count),
            targets=None if batch.targets is None else _pad_tensor(batch.targets, self._row_count),
            target_weights=None if batch.target_weights is None else _pad_tensor(batch.target_weights, self._row_count),
        )
        shapes, padded_shapes = batch.get_bag_shapes(self._config.choice), padded.get_bag_shapes(self._config.choice)
        lookups = {
            name: self._pad_lookup(name, lookup, shapes[name], padded_shapes[name])
            for name, lookup in batch.lookups.items()
        }
        return replace(padded, lookups=lookups)

    def _reserve_capacity(self, dimension: str, name: str, count: int) -> int:
        """Return the capacity of `dimension` for the input `name`, growing it with a margin if `count` exceeds it."""
        # A race between threads only loses a margin: each caller still gets a capacity of at least its `count`.
        capacity = self._capacities.get((dimension, name), -1)
        if capacity < count:
            margin = count // 32 + 8 * math.isqrt(count) + 1
            capacity = self._capacities[dimension, name] = _round_up_to_8(count + margin)
        return capacity

    def _pad_context(self, name: str, index: ContextIndex, item_count: int) -> ContextIndex:
        """Distribute the padding entries evenly over the padding rows and over all items."""
        entry_count = self._reserve_capacity("context_entries", name, len(index.row_indices))
        padding_count = entry_count - len(index.row_indices)
        padding_rows = np.arange(len(index.lengths), self._row_count)
        padding_lengths = np.diff(_split_evenly(padding_count, len(padding_rows)))
        return ContextIndex(
            _pad_tensor(index.row_indices, entry_count, np.repeat(padding_rows, padding_lengths)),
            _pad_tensor(index.item_indices, entry_count, np.arange(padding_count) % item_count),
            _pad_tensor(index.lengths, self._row_count, padding_lengths),
        )

    def _pad_texts(self, name: str, index: TextIndex) -> TextIndex:
        max_length = max(self._capacities.get(("text_length", name), 0), index.max_length)
        self._capacities["text_length", name] = max_length
        text_count = self._reserve_capacity("texts", name, len(index.lengths))
        return TextIndex(
            _pad_tensor(index.lengths, text_count), _pad_tensor(index.text_indices, self._row_count), max_length
        )

    def _pad_lookup(
        self, name: str, lookup: EmbeddingLookup, shapes: list[tuple[int, int]], padded_shapes: list[tuple[int, int]]
    ) -> EmbeddingLookup:
        """Insert empty bags to match `padded_shapes`, and append zero-weight entries in extra bags.

        Padding elements of `row_indices` point to the table's padding row, which follows its last real row.
        """
        bags = lookup.bags
        row_count = self._reserve_capacity("table_rows", name, len(lookup.row_indices))
        entry_count = self._reserve_capacity("bag_entries", name, len(bags.indices))
        padding_count = entry_count - len(bags.indices)
        offsets, first_bag, offset_segments = bags.offsets.numpy(), 0, []
        for (count, width), (padded_count, padded_width) in zip(shapes, padded_shapes, strict=True):
            end_bag = first_bag + count * width
            starts = offsets[first_bag:end_bag]
            if padded_width > width:
                ends = offsets[first_bag + width : end_bag + 1 : width, None]
                starts = np.hstack([starts.reshape(count, width), ends.repeat(padded_width - width, 1)]).ravel()
            offset_segments += [starts, np.full((padded_count - count) * padded_width, offsets[end_bag])]
            first_bag = end_bag
        offset_segments.append(len(bags.indices) + _split_evenly(padding_count, _PADDING_BAG_COUNT))
        padded_bags = JaggedTensor(
            torch.from_numpy(np.concatenate(offset_segments, dtype=np.int32)),
            _pad_tensor(bags.indices, entry_count, np.arange(padding_count) % row_count),
            _pad_tensor(bags.weights, entry_count),
        )
        row_indices = _pad_tensor(lookup.row_indices, row_count, self._config.table_rows[name])
        return EmbeddingLookup(row_indices, [row_count], padded_bags, None)


def _round_up_to_8(count: int) -> int:
    return count + -count % 8


def _split_evenly(count: int, group_count: int) -> np.ndarray:
    """Return the [group_count + 1] offsets that divide `count` elements into nearly equal groups."""
    return np.arange(group_count + 1) * count // group_count


def _pad_tensor(tensor: Tensor, length: int, fill_value: np.ndarray | int = 0) -> Tensor:
    """Extend dimension 0 to `length`."""
    values = tensor.numpy()
    padded = np.empty((length, *values.shape[1:]), values.dtype)
    padded[: len(values)], padded[len(values) :] = values, fill_value
    return torch.from_numpy(padded)
