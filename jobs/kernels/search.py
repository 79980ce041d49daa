"""Search in rows that are sorted by a key and a time. Its cost hardly grows with the row count if keys are hashes."""

import numpy as np
from numba import njit, types

from ctr_models.common.jit import compile_kernel

_INTERPOLATION_STEPS = 3
# A read-only array of any layout, which also accepts every other int64 array.
_INPUT = types.Array(types.int64, 1, "A", readonly=True)


@njit(inline="always")
def _is_at_most(keys: np.ndarray, times: np.ndarray, index: int, key: int, time: int) -> bool:
    return keys[index] < key or (keys[index] == key and times[index] <= time)


@compile_kernel((_INPUT, _INPUT, _INPUT, _INPUT))
def count_preceding(keys: np.ndarray, times: np.ndarray, query_keys: np.ndarray, query_times: np.ndarray) -> np.ndarray:
    """Return, for each query, the number of rows whose (key, time) is at most the query's.

    Interpolation guesses the index as if the keys were uniform, and an exponential search corrects the guess. A binary
    search of 10M rows would have about 15 cache misses, where this has about 4.
    """
    row_count, counts = len(keys), np.zeros(len(query_keys), np.int64)
    if not row_count:
        return counts
    density = row_count / (np.float64(keys[-1]) - np.float64(keys[0]) + 1)
    for query in range(len(query_keys)):
        key, time, guess = query_keys[query], query_times[query], 0
        for _ in range(_INTERPOLATION_STEPS):
            guess = int(min(max(guess + (np.float64(key) - np.float64(keys[guess])) * density, 0), row_count - 1))
        # The rows before `low` are at most the query, and those from `high` on are greater.
        low, high, stride = guess, guess, 1
        while high < row_count and _is_at_most(keys, times, high, key, time):
            low, high, stride = high + 1, min(high + stride, row_count), stride * 2
        while low > 0 and not _is_at_most(keys, times, low - 1, key, time):
            low, high, stride = max(low - stride, 0), low - 1, stride * 2
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if _is_at_most(keys, times, middle, key, time) else (low, middle)
        counts[query] = low
    return counts


@compile_kernel((_INPUT, _INPUT, _INPUT, _INPUT))
def find_as_of(keys: np.ndarray, times: np.ndarray, query_keys: np.ndarray, query_times: np.ndarray) -> np.ndarray:
    """Return the index of each query key's last row at or before the query's time, or -1 if it has none."""
    indices = count_preceding(keys, times, query_keys, query_times)
    for query, count in enumerate(indices):
        indices[query] = count - 1 if count and keys[count - 1] == query_keys[query] else -1
    return indices


@compile_kernel((_INPUT, _INPUT, _INPUT, _INPUT, types.int64[::1]))
def update_exact_matches(
    keys: np.ndarray, times: np.ndarray, query_keys: np.ndarray, query_times: np.ndarray, indices: np.ndarray
) -> None:
    """For each query that equals a row in key and time, write that row's index to `indices`."""
    for query, index in enumerate(find_as_of(keys, times, query_keys, query_times)):
        if index >= 0 and times[index] == query_times[query]:
            indices[query] = index


def find_keys(keys: np.ndarray, query_keys: np.ndarray) -> np.ndarray:
    """Return the index of each query key in the sorted `keys`, or -1."""
    return find_as_of(keys, keys, query_keys, query_keys)
