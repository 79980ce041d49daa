"""Weighted bags of embedding indices, the encoded form of every feature: an id, a binned number, tags or a text."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ctr_models.common.jit import compile_kernel

# The (offsets, indices, weights) of a `JaggedIndices`, as Numba kernels take them.
JaggedArrays = tuple[np.ndarray, np.ndarray, np.ndarray]

_INTERLEAVE_TILE_ROWS = 64


@dataclass(frozen=True)
class JaggedIndices:
    """CSR bags. Bag i pools to the sum of weights[k] * table[indices[k]] over offsets[i] <= k < offsets[i+1]."""

    offsets: np.ndarray  # int64 [bags + 1], starting at 0
    indices: np.ndarray  # int32 [entries]
    weights: np.ndarray  # float32 [entries]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @staticmethod
    def concatenate(chunks: Sequence["JaggedIndices"]) -> "JaggedIndices":
        if len(chunks) == 1:
            return chunks[0]
        starts = accumulate((len(chunk.indices) for chunk in chunks), initial=0)
        shifted_ends = (chunk.offsets[1:] + start for chunk, start in zip(chunks, starts, strict=False))
        return JaggedIndices(
            np.concatenate([np.zeros(1, np.int64), *shifted_ends]),
            np.concatenate([np.empty(0, np.int32), *(chunk.indices for chunk in chunks)]),
            np.concatenate([np.empty(0, np.float32), *(chunk.weights for chunk in chunks)]),
        )

    def interleave(self, column_order: np.ndarray) -> "JaggedIndices":
        """Reorder the bags of consecutive, equally long columns by row. A row has the columns in `column_order`."""
        if not len(self):
            return self
        return JaggedIndices(*_interleave_bags(self.offsets, self.indices, self.weights, column_order))

    def hash_bags(self) -> np.ndarray:
        """Return an int64 hash of each bag's indices and weights, in order."""
        return _hash_bags(self.offsets, self.indices, self.weights.view(np.uint32)).view(np.int64)

    def slice(self, start: int, end: int) -> "JaggedIndices":
        if (start, end) == (0, len(self)):
            return self
        low, high = self.offsets[start], self.offsets[end]
        return JaggedIndices(self.offsets[start : end + 1] - low, self.indices[low:high], self.weights[low:high])

    def take(self, group_indices: np.ndarray, group_size: int = 1) -> "JaggedIndices":
        """Gather groups of `group_size` consecutive bags, such as all the fields of an item."""
        group_indices = group_indices.astype(np.int64, copy=False)
        return JaggedIndices(*_take_bags(self.offsets, self.indices, self.weights, group_indices, group_size))

    def transpose(self, row_count: int) -> "JaggedIndices":
        """Return, for each of `row_count` embedding rows, a bag of the indices of the bags that contain it.

        Pooling the bags' gradients with the result is the backward pass of pooling.
        """
        return JaggedIndices(*_transpose_bags(self.offsets, self.indices, self.weights, row_count))


@compile_kernel()
def _hash_bags(offsets: np.ndarray, indices: np.ndarray, weight_bits: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(offsets) - 1, np.uint64)
    for bag in range(len(hashes)):
        state = np.uint64(offsets[bag + 1] - offsets[bag]) << np.uint64(32)
        for entry in range(offsets[bag], offsets[bag + 1]):
            for word in (np.uint64(indices[entry]), np.uint64(weight_bits[entry])):
                state = (state + word) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
                state ^= state >> np.uint64(29)
        hashes[bag] = state
    return hashes


@compile_kernel()
def _take_bags(
    offsets: np.ndarray, indices: np.ndarray, weights: np.ndarray, group_indices: np.ndarray, group_size: int
) -> JaggedArrays:
    # The loops are short and contain no dependent loads, so that the CPU overlaps many cache misses.
    group_count = len(group_indices)
    input_starts, output_starts = np.empty(group_count, np.int64), np.zeros(group_count + 1, np.int64)
    for index, group in enumerate(group_indices):
        input_starts[index] = offsets[group * group_size]
        output_starts[index + 1] = output_starts[index] + offsets[(group + 1) * group_size] - input_starts[index]
    new_offsets, sources = np.zeros(group_count * group_size + 1, np.int64), np.empty(output_starts[-1], np.uint64)
    for index, group in enumerate(group_indices):
        shift = input_starts[index] - output_starts[index]
        for bag in range(1, group_size + 1):
            new_offsets[np.uint64(index * group_size + bag)] = offsets[np.uint64(group * group_size + bag)] - shift
        for target in range(output_starts[index], output_starts[index + 1]):
            sources[np.uint64(target)] = target + shift
    new_indices, new_weights = np.empty(len(sources), np.int32), np.empty(len(sources), np.float32)
    for target, source in enumerate(sources):
        new_indices[target], new_weights[target] = indices[source], weights[source]
    return new_offsets, new_indices, new_weights


@compile_kernel()
def _interleave_bags(
    offsets: np.ndarray, indices: np.ndarray, weights: np.ndarray, column_order: np.ndarray
) -> JaggedArrays:
    """Process a tile of rows at a time, so that the output being written stays in cache."""
    column_count = len(column_order)
    row_count, new_offsets = (len(offsets) - 1) // column_count, np.zeros(len(offsets), np.int64)
    new_indices, new_weights, increment = np.empty_like(indices), np.empty_like(weights), np.uint64(1)
    for start in range(0, row_count, _INTERLEAVE_TILE_ROWS):
        end = min(row_count, start + _INTERLEAVE_TILE_ROWS)
        tile_offsets = new_offsets[start * column_count : end * column_count + 1]
        entry_count = tile_offsets[0]
        for column, source_column in enumerate(column_order):
            column_offsets = offsets[source_column * row_count + start : source_column * row_count + end + 1]
            for row in range(end - start):
                tile_offsets[np.uint64(row * column_count + column + 1)] = column_offsets[row + 1] - column_offsets[row]
        for bag in range(len(tile_offsets) - 1):
            entry_count += tile_offsets[bag + 1]
            tile_offsets[bag + 1] = entry_count
        for column, source_column in enumerate(column_order):
            column_offsets = offsets[source_column * row_count + start : source_column * row_count + end + 1]
            for row in range(end - start):
                target = np.uint64(tile_offsets[np.uint64(row * column_count + column)])
                source = np.uint64(column_offsets[row])
                while source < np.uint64(column_offsets[row + 1]):
                    new_indices[target], new_weights[target] = indices[source], weights[source]
                    target, source = target + increment, source + increment
    return new_offsets, new_indices, new_weights


@compile_kernel()
def _transpose_bags(offsets: np.ndarray, indices: np.ndarray, weights: np.ndarray, row_count: int) -> JaggedArrays:
    """Counting-sort the entries by embedding row."""
    new_offsets = np.zeros(row_count + 1, np.int64)
    for row in indices:
        new_offsets[row + 1] += 1
    new_offsets = np.cumsum(new_offsets)
    write_positions = new_offsets.copy()
    bag_indices, new_weights = np.empty(len(indices), np.int32), np.empty(len(indices), np.float32)
    for bag in range(len(offsets) - 1):
        for source in range(offsets[bag], offsets[bag + 1]):
            target = write_positions[indices[source]]
            bag_indices[target], new_weights[target] = bag, weights[source]
            write_positions[indices[source]] = target + 1
    return new_offsets, bag_indices, new_weights
