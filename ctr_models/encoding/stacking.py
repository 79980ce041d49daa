"""Concatenation of equally typed columns. Arrow's overhead for each call then applies once, and not to every column."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, wraps
from typing import Any

import numpy as np
import pyarrow as pa

from ctr_models.common.buffers import view_numbers
from ctr_models.common.columns import flatten_lists, get_null_mask, to_float64
from ctr_models.common.ragged import compute_offsets

CHUNK_ROWS = 8_192  # The number of rows to encode at a time. It bounds the temporary arrays.

_ID_TYPE, _NUMBER_TYPE = pa.int64(), pa.float64()
_ID_LIST_TYPE = pa.list_(_ID_TYPE)
# The table of the innermost `share_stacks` block, and its stacks by function and column names.
_SHARED_STACKS: ContextVar[tuple[pa.Table | None, dict[Any, Any]]] = ContextVar("shared_stacks")

type _StackFunction[Stack] = Callable[[pa.Table, Sequence[str]], Stack]


@dataclass(frozen=True)
class StackedIds:
    """The ids of C columns of N rows: those of the first column, then those of the second, and so on."""

    values: np.ndarray  # read-only int64 [ids]; undefined where null
    null_indices: np.ndarray  # The indices of the nulls in `values`.
    column_slices: list[slice]  # [C], into `values`

    @classmethod
    def from_array(cls, ids: pa.Array, column_offsets: Sequence[int]) -> "StackedIds":
        """Split int64 `ids` at the C + 1 `column_offsets`."""
        values = view_numbers(ids, np.int64)
        values.setflags(write=False)  # Otherwise that depends on the buffer, and Numba would compile for each case.
        null_indices = get_null_mask(ids).nonzero()[0] if ids.null_count else np.empty(0, np.int64)
        return cls(values, null_indices, list(map(slice, column_offsets, column_offsets[1:])))


def split_rows(rows: pa.Table, chunk_rows: int = CHUNK_ROWS) -> list[pa.Table]:
    """Return consecutive slices of `rows`. A table that needs no slicing is returned itself, for `share_stacks`."""
    if len(rows) <= chunk_rows:
        return [rows]
    return [rows.slice(start, chunk_rows) for start in range(0, len(rows), chunk_rows)]


@contextmanager
def share_stacks(rows: pa.Table) -> Iterator[None]:
    """Within the block, the calling thread stacks the same columns of `rows` only once, such as for several models."""
    shared_rows, stacks = _SHARED_STACKS.get((None, {}))
    token = _SHARED_STACKS.set((rows, stacks if rows is shared_rows else {}))
    try:
        yield
    finally:
        _SHARED_STACKS.reset(token)


def _reuse_shared_stack[Stack](stack_columns: _StackFunction[Stack]) -> _StackFunction[Stack]:
    @wraps(stack_columns)
    def get_stack(rows: pa.Table, names: Sequence[str]) -> Stack:
        shared_rows, stacks = _SHARED_STACKS.get((None, {}))
        if rows is not shared_rows:
            return stack_columns(rows, names)
        if (key := (stack_columns, *names)) not in stacks:
            stacks[key] = stack_columns(rows, names)
        return stacks[key]

    return get_stack


@_reuse_shared_stack
def stack_numbers(rows: pa.Table, names: Sequence[str]) -> np.ndarray:
    """Return float64 [C, N]. Nulls become NaN."""
    return to_float64(_concatenate_columns(rows, names, _NUMBER_TYPE)).reshape(len(names), len(rows))


@_reuse_shared_stack
def stack_categories(rows: pa.Table, names: Sequence[str]) -> StackedIds:
    """Return the C * N ids of category columns."""
    column_offsets = (len(rows) * np.arange(len(names) + 1)).tolist()
    return StackedIds.from_array(_concatenate_columns(rows, names, _ID_TYPE), column_offsets)


@_reuse_shared_stack
def stack_id_lists(rows: pa.Table, names: Sequence[str]) -> tuple[StackedIds, np.ndarray]:
    """Return the elements of list columns, and the lists' lengths [C, N]. A null list has length 0."""
    ids, lengths = flatten_lists(_concatenate_columns(rows, names, _ID_LIST_TYPE))
    lengths = lengths.reshape(len(names), len(rows))
    return StackedIds.from_array(ids, compute_offsets(lengths.sum(1)).tolist()), lengths


@lru_cache
def _make_schema(names: tuple[str, ...], data_type: pa.DataType) -> pa.Schema:
    return pa.schema((name, data_type) for name in names)


def _concatenate_columns(rows: pa.Table, names: Sequence[str], data_type: pa.DataType) -> pa.Array:
    columns, schema = rows.select(names), _make_schema(tuple(names), data_type)
    columns = columns if columns.schema.equals(schema) else columns.cast(schema, safe=False)
    batches = [batch.columns for batch in columns.to_batches()]
    chunks = [chunk for column_chunks in zip(*batches, strict=True) for chunk in column_chunks]
    return pa.concat_arrays(chunks) if chunks else pa.nulls(0, data_type)
