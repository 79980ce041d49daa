"""Sorting, grouping and partitioning of columns that are stored as NumPy arrays."""

from collections.abc import Iterator, Sequence

import numpy as np

from ctr_models.common.ragged import find_group_starts, mark_group_starts
from jobs.kernels.sorting import compute_sort_order, rank_densely

Arrays = dict[str, np.ndarray]
"""A table: columns of equal length, by name."""


def take_rows(arrays: Arrays, indices: np.ndarray) -> Arrays:
    return {name: values[indices] for name, values in arrays.items()}


def concatenate_rows(tables: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def encode_sort_key(*columns: np.ndarray) -> np.ndarray:
    """Encode integer `columns` as one int64 per row that preserves their lexicographic order.

    Sorting this key is much faster than `np.lexsort`. Keys from separate calls are not comparable.
    """
    sort_key, key_range = np.zeros(len(columns[0]), np.int64), 1
    if not len(sort_key):
        return sort_key
    for column in columns:
        minimum = int(column.min())
        column_range = int(column.max()) - minimum + 1
        if column_range > 2**32:
            column, column_range = _compute_dense_ranks(column)
            minimum = 0
        if key_range * column_range >= 2**63:
            sort_key, key_range = _compute_dense_ranks(sort_key)
        sort_key *= column_range
        sort_key += np.subtract(column, minimum, dtype=np.int64)
        key_range *= column_range
    return sort_key


def _compute_dense_ranks(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each value's dense rank, and the number of distinct values."""
    # Equal values are often adjacent, and then only the first of each run is sorted.
    run_starts = find_group_starts(values)
    if len(run_starts) > len(values) // 2:
        ranks, first_indices = rank_densely(values)
        return ranks, len(first_indices)
    ranks, first_indices = rank_densely(values[run_starts])
    return np.repeat(ranks, np.diff(run_starts, append=len(values))), len(first_indices)


def sort_into_groups(arrays: Arrays, *group_columns: np.ndarray) -> tuple[Arrays, np.ndarray]:
    """Return `arrays` sorted by the integer `group_columns`, and a mask of the first row of each group."""
    sort_key = encode_sort_key(*group_columns)
    order = compute_sort_order(sort_key)
    return take_rows(arrays, order), mark_group_starts(sort_key[order])


def group_indices(labels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct label with the indices at which it occurs, both in ascending order."""
    order = compute_sort_order(labels)
    starts = find_group_starts(labels[order])
    return zip(labels[order[starts]].tolist(), np.split(order, starts[1:]), strict=False)


def get_partition_ids(hashes: np.ndarray, partition_count: int) -> np.ndarray:
    """Split the int64 range into `partition_count` equal intervals, and return the interval of each hash.

    Unlike with a modulo, a file written with one partition count overlaps only a few partitions of any other count.
    """
    return (((hashes >> 32) + 2**31) * partition_count >> 32).astype(np.uint16)
