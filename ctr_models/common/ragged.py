"""Ragged arrays: lists stored as flat values with lengths, and groups of equal rows in sorted columns.

Spark workers import this module, so it depends only on NumPy and Arrow.
"""

import numpy as np
import pyarrow as pa


def compute_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return each list's start offset, followed by the total length: [2, 0, 3] -> [0, 2, 2, 5]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def compute_positions(lengths: np.ndarray) -> np.ndarray:
    """Return each element's position in its list: [2, 0, 3] -> [0, 1, 0, 1, 2]."""
    return expand_ranges(0, lengths)


def compute_list_indices(lengths: np.ndarray) -> np.ndarray:
    """Return the index of each element's list: [2, 0, 3] -> [0, 0, 2, 2, 2]."""
    return np.repeat(np.arange(len(lengths)), lengths)


def expand_ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """Concatenate the ranges [start, start + length): [10, 20], [2, 3] -> [10, 11, 20, 21, 22]."""
    offsets = compute_offsets(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


def make_list_array(values: np.ndarray | pa.Array, lengths: np.ndarray) -> pa.ListArray:
    """Split flat `values` into consecutive lists of the given `lengths`."""
    return pa.ListArray.from_arrays(compute_offsets(lengths), values)


def mark_group_starts(*sorted_columns: np.ndarray) -> np.ndarray:
    """Return a mask of the first row of each group of equal rows: [7, 7, 9] -> [True, False, True]."""
    is_start = np.zeros(len(sorted_columns[0]), bool)
    is_start[:1] = True
    for column in sorted_columns:
        is_start[1:] |= column[1:] != column[:-1]
    return is_start


def find_group_starts(*sorted_columns: np.ndarray) -> np.ndarray:
    """Return the index of the first row of each group of equal rows: [7, 7, 9] -> [0, 2]."""
    return np.flatnonzero(mark_group_starts(*sorted_columns))


def broadcast_group_starts(is_start: np.ndarray) -> np.ndarray:
    """Return, for each row, the index of its group's first row: [True, False, True] -> [0, 0, 2]."""
    return np.maximum.accumulate(np.where(is_start, np.arange(len(is_start)), 0))


def broadcast_group_ends(is_start: np.ndarray) -> np.ndarray:
    """Return, for each row, its group's exclusive end index: [True, False, True] -> [2, 2, 3]."""
    return np.append(np.flatnonzero(is_start)[1:], len(is_start))[np.cumsum(is_start) - 1]
