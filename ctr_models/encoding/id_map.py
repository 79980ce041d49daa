"""Linear-probing hash tables for integer keys, which are several times faster than sorting or binary search.

A table is a [slots, 2] array of (key, value). An empty slot has the value -1.
"""

import numpy as np

from ctr_models.common.jit import compile_kernel


class IdMap:
    """An immutable map from distinct int64 `keys` to non-negative int32 `values`."""

    def __init__(self, keys: np.ndarray, values: np.ndarray) -> None:
        self.keys, self.values = np.array(keys, np.int64), np.array(values, np.int32)
        self._slots = _allocate_slots(self.keys)
        _insert_keys(self._slots, self.keys, self.values)

    def __len__(self) -> int:
        return len(self.keys)

    def lookup(self, keys: np.ndarray, default: int = -1) -> np.ndarray:
        """Return each key's value, or `default` for an unknown key."""
        values = np.empty(len(keys), np.int32)
        self.lookup_slice(keys, slice(0, len(keys)), default, values)
        return values

    def lookup_slice(self, keys: np.ndarray, key_slice: slice, default: int, values: np.ndarray) -> None:
        """Write the lookup of `keys[key_slice]` to `values[key_slice]`, which is faster than creating those views."""
        _lookup_keys(self._slots, keys, key_slice.start, key_slice.stop, default, values)


def factorize_ids(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int32 `(first_indices, inverse)`, such that `keys[first_indices][inverse]` equals `keys`.

    `first_indices` has the first occurrence of each distinct key, in order of appearance.
    """
    return _factorize_keys(_allocate_slots(keys), keys)


def _allocate_slots(keys: np.ndarray) -> np.ndarray:
    """Allocate a power-of-two table in which `keys` give a load factor below 2/3."""
    return np.full((1 << max(6, (3 * len(keys) // 2).bit_length()), 2), -1, keys.dtype)


@compile_kernel(inline="always")
def _find_slot(slots: np.ndarray, key: int) -> np.uint64:
    """Return the slot that contains `key`, or the empty slot in which to insert it."""
    mask = np.uint64(len(slots) - 1)  # Numba skips the wraparound check for an unsigned index.
    slot = ((np.uint64(key) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)) & mask
    while slots[slot, 0] != key and slots[slot, 1] >= 0:
        slot = (slot + np.uint64(1)) & mask
    return slot


@compile_kernel()
def _insert_keys(slots: np.ndarray, keys: np.ndarray, values: np.ndarray) -> None:
    for index in range(len(keys)):
        slot = _find_slot(slots, keys[index])
        slots[slot, 0], slots[slot, 1] = keys[index], values[index]


@compile_kernel()
def _lookup_keys(slots: np.ndarray, keys: np.ndarray, start: int, end: int, default: int, values: np.ndarray) -> None:
    keys, values = keys[start:end], values[start:end]
    for index in range(len(keys)):
        value = slots[_find_slot(slots, keys[index]), 1]
        values[index] = value if value >= 0 else default


@compile_kernel()
def _factorize_keys(slots: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    first_indices, inverse, distinct_count = np.empty(len(keys), np.int32), np.empty(len(keys), np.int32), 0
    for index in range(len(keys)):
        slot = _find_slot(slots, keys[index])
        if slots[slot, 1] < 0:
            slots[slot, 0], slots[slot, 1], first_indices[distinct_count] = keys[index], distinct_count, index
            distinct_count += 1
        inverse[index] = slots[slot, 1]
    return first_indices[:distinct_count], inverse
