"""Sorting and ranking of int64 keys."""

import numpy as np

from ctr_models.common.ragged import mark_group_starts


def compute_sort_order(keys: np.ndarray) -> np.ndarray:
    """Return the stable `argsort` of integer `keys`.

    NumPy sorts values about four times as fast as indices, so each index is packed into the low bits of its key.
    """
    if not len(keys):
        return np.zeros(0, np.int64)
    minimum, index_bits = int(keys.min()), len(keys).bit_length()
    dropped_bits = max(0, (int(keys.max()) - minimum).bit_length() + index_bits - 64)
    packed = np.subtract(keys, minimum, dtype=np.int64).view(np.uint64)
    packed >>= dropped_bits
    packed <<= index_bits
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    packed &= (1 << index_bits) - 1
    order = packed.view(np.int64)
    if dropped_bits:
        # Keys that differ only in the dropped bits may be out of order. That is rare for hashes.
        sorted_keys = keys[order]
        if (sorted_keys[1:] < sorted_keys[:-1]).any():
            return order[np.argsort(sorted_keys, kind="stable")]
    return order


def rank_densely(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each key's rank among the distinct keys, and the index of the first key of each rank."""
    order, ranks = compute_sort_order(keys), np.empty(len(keys), np.int64)
    is_first = mark_group_starts(keys[order])
    ranks[order] = np.cumsum(is_first) - 1
    return ranks, order[is_first]
