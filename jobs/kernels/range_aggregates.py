"""Sums, minima and maxima over ranges of rows that are sorted by key and time.

A partial aggregate is a tuple (value, error, count). The exact sum is `value + error`, so the order of additions does
not show even if large values cancel. No result is a difference of prefixes, so a value affects only its own ranges.
"""

import math

import numpy as np
from numba import njit, types

from ctr_models.common.jit import FLAGS, FLOAT64S, INT64S, compile_kernel
from jobs.kernels.search import count_preceding

OPERATIONS = {"sum": 0, "min": 1, "max": 2}
_MIN, _MAX = OPERATIONS["min"], OPERATIONS["max"]
_COLUMNS = (FLOAT64S, FLOAT64S, FLOAT64S)
_QUERY = types.Array(types.int64, 1, "A", readonly=True)

type _Aggregate = tuple[float, float, float]


@njit(inline="always")
def _combine(operation: int, left: _Aggregate, right: _Aggregate) -> _Aggregate:
    count = left[2] + right[2]
    if operation == _MIN:
        return min(left[0], right[0]), 0.0, count
    if operation == _MAX:
        return max(left[0], right[0]), 0.0, count
    total = left[0] + right[0]
    if not math.isfinite(total):
        return total, 0.0, count
    # Knuth's TwoSum gives the rounding error of `total`.
    right_part = total - left[0]
    error = (left[0] - (total - right_part)) + (right[0] - right_part) + (left[1] + right[1])
    value = total + error
    return value, error - (value - total), count


@compile_kernel((types.int64, types.int64, FLAGS, INT64S, *_COLUMNS))
def scan_groups(
    operation: int,
    half_life: int,
    is_start: np.ndarray,
    times: np.ndarray,
    values: np.ndarray,
    errors: np.ndarray,
    counts: np.ndarray,
) -> np.ndarray:
    """Return each row's aggregate with the earlier rows of its group, as an array [3, row count].

    Unless `half_life` is 0, the result is decayed to the latest of those rows' `times`, which may be in any order.
    """
    result, total, latest_time = np.empty((3, len(values))), (0.0, 0.0, 0.0), 0
    for index in range(len(values)):
        row = values[index], errors[index], counts[index]
        if is_start[index]:
            total, latest_time = row, times[index]
        else:
            if half_life:
                if times[index] > latest_time:
                    total, row = row, total
                decay = 2.0 ** (-abs(times[index] - latest_time) / half_life)
                row = row[0] * decay if math.isfinite(row[0]) else row[0], row[1] * decay, row[2] * decay
                latest_time = max(latest_time, times[index])
            total = _combine(operation, total, row)
        result[0, index], result[1, index], result[2, index] = total
    return result


@compile_kernel((types.int64, INT64S, *_COLUMNS))
def build_jumps(
    operation: int, keys: np.ndarray, values: np.ndarray, errors: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's span, and the aggregate of the `span` rows that end with it, as an array [3, row count].

    The spans of a key are the skew-binary jump pointers 1, 1, 3, 1, 1, 3, 7, ..., which cover any range of n rows in
    O(log n) steps. They are relative, so the results for different keys can be concatenated.
    """
    spans, jumps, key_start = np.ones(len(keys), np.int64), np.empty((3, len(keys))), 0
    for index in range(len(keys)):
        total = values[index], errors[index], counts[index]
        if keys[index] != keys[key_start]:
            key_start = index
        elif index > key_start:
            near, far = index - 1, index - 1 - spans[index - 1]
            if far >= key_start and spans[far] == spans[near]:
                spans[index] = 2 * spans[near] + 1
                for child in (near, far):
                    total = _combine(operation, total, (jumps[0, child], jumps[1, child], jumps[2, child]))
        jumps[0, index], jumps[1, index], jumps[2, index] = total
    return spans, jumps


@compile_kernel((types.int64, INT64S, _QUERY, _QUERY, INT64S, INT64S, INT64S, *_COLUMNS, *_COLUMNS))
def aggregate_windows(
    operation: int,
    windows: np.ndarray,
    query_keys: np.ndarray,
    cutoffs: np.ndarray,
    keys: np.ndarray,
    times: np.ndarray,
    spans: np.ndarray,
    values: np.ndarray,
    errors: np.ndarray,
    counts: np.ndarray,
    jump_values: np.ndarray,
    jump_errors: np.ndarray,
    jump_counts: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Aggregate each query key's rows in [cutoff - window, cutoff), for each of the ascending `windows`.

    Returns the indices of the queries whose longest window has a row, and their values and counts, each as an array
    [window count, index count]. An empty window has the value and count 0.
    """
    ends, shape = count_preceding(keys, times, query_keys, cutoffs - 1), (len(windows), len(cutoffs))
    indices, result_values, result_counts = np.empty(len(cutoffs), np.int64), np.empty(shape), np.empty(shape)
    result_count = 0
    for query, end in enumerate(ends):
        index, key, total = end - 1, query_keys[query], (0.0, 0.0, 0.0)
        for window_index, window in enumerate(windows):
            start_time = cutoffs[query] - window
            while index >= 0 and keys[index] == key and times[index] >= start_time:
                if times[index - spans[index] + 1] >= start_time:
                    part = jump_values[index], jump_errors[index], jump_counts[index]
                    index -= spans[index]
                else:
                    part = values[index], errors[index], counts[index]
                    index -= 1
                total = _combine(operation, total, part) if total[2] else part
            result_values[window_index, result_count], result_counts[window_index, result_count] = total[0], total[2]
        if total[2]:
            indices[result_count] = query
            result_count += 1
    return indices[:result_count], result_values[:, :result_count], result_counts[:, :result_count]
