"""Encoding of hashed categories, tags and words as embedding indices, and the id counts that select a vocabulary."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from ctr_models.common.buffers import make_contiguous
from ctr_models.common.columns import ArrowColumn
from ctr_models.common.hashing import hash_splitmix64
from ctr_models.common.jit import compile_kernel
from ctr_models.common.ragged import find_group_starts
from ctr_models.encoding.id_map import IdMap
from ctr_models.encoding.jagged import JaggedArrays
from ctr_models.encoding.stacking import StackedIds

RESERVED_ROW_COUNT = 2  # The rows for nulls and for out-of-vocabulary ids.


class CategoricalEncoder(BaseModel, frozen=True):
    """Maps one column's ids to embedding rows, by a vocabulary or by hashing. Its fields are stored in encoder.json."""

    missing: int  # The row for nulls. The next is for out-of-vocabulary ids, and the hash buckets follow it.
    buckets: int | None = None  # The number of hash buckets, or None to use the vocabulary.
    signed: bool = False  # Whether the hash also gives each id a weight of 1 or -1.

    def encode_ids(self, values: ArrowColumn, vocabulary: IdMap) -> tuple[np.ndarray, np.ndarray]:
        """Return each id's embedding index and sign."""
        ids = StackedIds.from_array(make_contiguous(values).cast("int64"), [0, len(values)])
        return StackedIdEncoder([self], [vocabulary]).encode_ids(ids)


class StackedIdEncoder:
    """Applies each of `encoders`, with its vocabulary, to one column of `StackedIds`."""

    def __init__(self, encoders: Sequence[CategoricalEncoder], vocabularies: Sequence[IdMap]) -> None:
        self._encoders, self._vocabularies = encoders, vocabularies
        self.null_rows = np.array([encoder.missing for encoder in encoders], np.int32)

    def encode_ids(self, ids: StackedIds) -> tuple[np.ndarray, np.ndarray]:
        """Return each id's int32 embedding index and float32 sign."""
        indices, signs = np.empty(len(ids.values), np.int32), np.ones(len(ids.values), np.float32)
        for encoder, vocabulary, column in zip(self._encoders, self._vocabularies, ids.column_slices, strict=True):
            if encoder.buckets:
                hashes = hash_splitmix64(ids.values[column])
                indices[column] = hashes % np.uint64(encoder.buckets) + (encoder.missing + RESERVED_ROW_COUNT)
                if encoder.signed:
                    signs[column] -= 2 * (hashes >> np.uint64(63))
            else:
                vocabulary.lookup_slice(ids.values, column, encoder.missing + 1, indices)
        if len(ids.null_indices):
            null_columns = np.searchsorted([column.stop for column in ids.column_slices], ids.null_indices, "right")
            indices[ids.null_indices], signs[ids.null_indices] = self.null_rows[null_columns], 1
        return indices, signs


@compile_kernel(error_model="numpy")
def make_mean_bags(
    indices: np.ndarray, signs: np.ndarray, weights: np.ndarray, lengths: np.ndarray, null_rows: np.ndarray
) -> JaggedArrays:
    """Return a bag for each list of `lengths` [columns, rows] that pools to the weighted mean of its ids.

    A non-finite weight counts as 1. An empty list maps to its column's element of `null_rows`.
    """
    entry_count = len(indices) + np.count_nonzero(lengths == 0)
    offsets = np.zeros(lengths.size + 1, np.int64)
    bag_indices, bag_weights = np.empty(entry_count, np.int32), np.empty(entry_count, np.float32)
    start = target = 0
    for column in range(len(lengths)):
        for row, length in enumerate(lengths[column]):
            if length == 0:
                bag_indices[target], bag_weights[target] = null_rows[column], 1
                target += 1
            l1_norm = 0.0
            for source in range(start, start + length):
                l1_norm += abs(weights[source]) if np.isfinite(weights[source]) else 1
            for source in range(start, start + length):
                weight = weights[source] if np.isfinite(weights[source]) else 1
                bag_indices[target] = indices[source]
                bag_weights[target] = signs[source] * (weight / max(l1_norm, 1e-300))
                target += 1
            start += length
            offsets[column * lengths.shape[1] + row + 1] = target
    return offsets, bag_indices, bag_weights


class IdCounter:
    """Counts ids in bounded memory: exactly for up to `capacity` distinct ids, and then by evicting the rarest."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # Pairs of (ids, counts). The first is the result of the last merge.
        self._runs = [(np.empty(0, np.int64), np.empty(0, np.int64))]
        self._unmerged_count = 0

    def add(self, ids: np.ndarray, counts: np.ndarray | None = None) -> None:
        """Count each element of `ids` once, or by its element of `counts`."""
        self._runs.append(np.unique(ids, return_counts=True) if counts is None else (ids, counts))
        self._unmerged_count += len(self._runs[-1][0])
        if self._unmerged_count > max(len(self._runs[0][0]), 1 << 16):
            self.get_counts()

    def get_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Merge the pending runs, and return the sorted ids and their counts."""
        ids, counts = (np.concatenate(arrays) for arrays in zip(*self._runs, strict=True))
        order = np.argsort(ids, kind="stable")  # A stable sort exploits the runs that are already sorted.
        ids, counts = ids[order], counts[order]
        starts = find_group_starts(ids)
        ids, counts = ids[starts], np.add.reduceat(counts, starts)
        if len(ids) > self._capacity:
            retained = np.sort(find_most_frequent(counts, self._capacity))
            ids, counts = ids[retained], counts[retained]
        self._runs, self._unmerged_count = [(ids, counts)], 0
        return ids, counts


def find_most_frequent(counts: np.ndarray, limit: int) -> np.ndarray:
    """Return the indices of the `limit` largest `counts`, in descending order of count."""
    return np.argsort(-counts, kind="stable")[:limit]
