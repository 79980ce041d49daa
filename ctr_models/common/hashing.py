"""Deterministic 64-bit hashes of integers, strings, columns and rows.

Hash buckets, stored splits and the choice among duplicate rows depend on these values, so they must not change.
"""

import numpy as np
import pyarrow as pa

from ctr_models.common.buffers import get_string_buffers, make_contiguous, wrap_numbers
from ctr_models.common.columns import ArrowColumn, flatten_lists, get_null_mask, to_float64, to_int64
from ctr_models.common.ragged import compute_offsets, compute_positions


def hash_splitmix64(values: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return SplitMix64's uint64 output for the states `values + seed`."""
    mixed = values.astype(np.uint64) + np.uint64((seed + 0x9E3779B97F4A7C15) % 2**64)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def hash_to_unit_interval(values: np.ndarray, seed: int) -> np.ndarray:
    """Map each integer to a uniformly distributed float in [0, 1)."""
    return (hash_splitmix64(hash_splitmix64(values), seed) >> np.uint64(11)) / 2.0**53


def hash_strings(strings: ArrowColumn) -> pa.Array:
    """Return XXH64 with seed 42 of each string's UTF-8 bytes, as int64. A null stays null."""
    import ctr_models.common.xxh64 as xxh64  # It loads Numba, which the other hashes do not need.

    strings = make_contiguous(strings)
    data, offsets = get_string_buffers(strings)
    hashes = xxh64.make_seeds(len(strings))
    xxh64.update_with_bytes(hashes, data, offsets[:-1], offsets[1:])
    return wrap_numbers(hashes.view(np.int64), nulls_from=strings)


def hash_column(column: ArrowColumn) -> np.ndarray:
    """Return a uint64 for each scalar or list. Integer width does not affect it, and a null hashes to 0."""
    if not pa.types.is_nested(column.type):
        return np.where(get_null_mask(column), np.uint64(0), hash_splitmix64(_to_bits(column)))
    elements, lengths = flatten_lists(column)
    element_hashes = hash_splitmix64(hash_splitmix64(compute_positions(lengths)) + hash_column(elements))
    prefix_sums = np.zeros(len(elements) + 1, np.uint64)
    np.cumsum(element_hashes, out=prefix_sums[1:])
    return np.diff(prefix_sums[compute_offsets(lengths)])


def hash_rows(rows: pa.Table) -> np.ndarray:
    """Return a uint64 for each row that depends only on that row's values, in column order."""
    hashes = np.zeros(len(rows), np.uint64)
    for column in rows.columns:
        hashes = hash_splitmix64(hashes + hash_column(column))
    return hashes


def _to_bits(column: ArrowColumn) -> np.ndarray:
    """Represent each scalar as a 64-bit integer."""
    if pa.types.is_floating(column.type):
        return (to_float64(column) + 0.0).view(np.int64)  # Adding 0.0 turns -0.0 into 0.0.
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type) or pa.types.is_timestamp(column.type):
        return to_int64(column)
    from pandas.util import hash_array

    return hash_array(column.cast(pa.string()).to_numpy(zero_copy_only=False))
