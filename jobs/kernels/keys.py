"""Join keys: their common types, their encoding as 64-bit codes, and an index of rows by code."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import ArrowColumn, get_null_mask, to_int64
from ctr_models.common.ragged import mark_group_starts
from jobs.kernels.casts import cast_values
from jobs.kernels.hashing import hash_columns
from jobs.kernels.sorting import compute_sort_order
from jobs.kernels.types import format_type
from schemas.errors import UserError
from schemas.tables import is_string_comparison

# Codes whose range is at most this many times their count are looked up in an array instead of by binary search.
_MAX_SPARSITY = 4
_MIN_DIRECT_RANGE = 1 << 16


def unify_key_types(left: pa.Field, right: pa.Field) -> pa.DataType:
    """Return the type in which two key columns are compared. Raises UserError if there is none."""
    types = [left.type, right.type]
    if is_string_comparison(*map(format_type, types)):
        return pa.string()
    if all(pa.types.is_integer(data_type) or pa.types.is_boolean(data_type) for data_type in types):
        return pa.int64()
    if left.type == right.type:
        return left.type
    if all(pa.types.is_timestamp(data_type) or pa.types.is_date(data_type) for data_type in types):
        return pa.timestamp("us", "UTC")
    if not any(pa.types.is_temporal(data_type) or pa.types.is_nested(data_type) for data_type in types):
        if any(map(pa.types.is_floating, types)):
            return pa.float64()
        if any(map(pa.types.is_decimal, types)):
            return pa.decimal128(38, max(getattr(data_type, "scale", 0) for data_type in types))
    raise UserError(
        f"A join compares a column of type {format_type(left.type)} with one of type {format_type(right.type)}. "
        "Declare the two key columns with the same type."
    )


def encode_keys(
    columns: Sequence[ArrowColumn], types: Sequence[pa.DataType] | None = None, null_safe: bool = True
) -> np.ndarray:
    """Return an int64 for each row of `columns`, after a cast to `types`. Equal keys have equal codes.

    Unless `null_safe`, the code of a key with a null is arbitrary, and a single integer is its own code. Any other key
    is identified by its 64-bit hash, as the keys of the features are.
    """
    types = types or [column.type for column in columns]
    if not null_safe and len(columns) == 1 and pa.types.is_integer(types[0]):
        return to_int64(columns[0])
    return hash_columns([cast_values(column, data_type) for column, data_type in zip(columns, types, strict=True)])


def find_null_keys(columns: Sequence[ArrowColumn]) -> np.ndarray:
    """Return a mask of the rows that have a null in any of `columns`."""
    is_null = np.zeros(len(columns[0]), bool)
    for column in columns:
        if column.null_count:
            is_null |= get_null_mask(column)
    return is_null


class KeyIndex:
    """Finds rows by their key's code and, if they have `times`, as of a time. A row without a match gets -1."""

    def __init__(self, codes: np.ndarray, times: np.ndarray | None = None) -> None:
        order = compute_sort_order(codes) if times is None else np.lexsort([times, codes])
        is_key_start = mark_group_starts(codes[order])
        self._codes = codes[order[is_key_start]]
        # The key rank -1 selects the appended -1.
        self._rows = np.append(order[is_key_start] if times is None else order, -1)
        self._ranks_by_offset = None
        if len(codes) and int(self._codes[-1]) - int(self._codes[0]) < max(
            _MAX_SPARSITY * len(codes), _MIN_DIRECT_RANGE
        ):
            self._ranks_by_offset = np.full(self._codes[-1] - self._codes[0] + 2, -1, np.int32)
            self._ranks_by_offset[self._codes - self._codes[0]] = np.arange(len(self._codes))
        if times is not None:
            self._times, time_ranks = np.unique(times[order], return_inverse=True)
            self._sort_keys = (np.cumsum(is_key_start) - 1) * len(self._times) + time_ranks

    def find_rows(self, codes: np.ndarray) -> np.ndarray:
        """Return the index of a row with each code."""
        return self._rows[self._find_key_ranks(codes)]

    def find_as_of(self, codes: np.ndarray, times: np.ndarray, is_forward: bool) -> np.ndarray:
        """Return the index of each code's last row at or before its time or, if `is_forward`, the first from it."""
        key_ranks, time_count = self._find_key_ranks(codes), len(self._times)
        if not time_count:
            return key_ranks
        time_ranks = np.searchsorted(self._times, times, "left" if is_forward else "right")
        positions = np.searchsorted(self._sort_keys, key_ranks.astype(np.int64) * time_count + time_ranks)
        positions -= not is_forward
        is_in_range = (positions >= 0) & (positions < len(self._sort_keys))
        is_match = is_in_range & (self._sort_keys.take(positions, mode="clip") // time_count == key_ranks)
        return self._rows[np.where(is_match, positions, -1)]

    def _find_key_ranks(self, codes: np.ndarray) -> np.ndarray:
        if not len(self._codes):
            return np.full(len(codes), -1)
        if self._ranks_by_offset is not None:
            # An offset that is negative or too large selects the final -1.
            offsets = np.minimum((codes - self._codes[0]).view(np.uint64), len(self._ranks_by_offset) - 1)
            return self._ranks_by_offset[offsets.view(np.int64)]
        # A binary search for sorted values has far fewer cache misses.
        order, ranks = compute_sort_order(codes), np.empty(len(codes), np.int64)
        ranks[order] = np.searchsorted(self._codes, codes[order])
        return np.where(self._codes.take(ranks, mode="clip") == codes, ranks, -1)
