"""Vectorized string operations for building the columns of a text file. A null is written as an empty field."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.ragged import make_list_array

type ColumnValues = pa.Array | np.ndarray


def to_strings(column: ColumnValues) -> pa.Array:
    return pc.cast(column if isinstance(column, pa.Array) else pa.array(column), pa.string())


def concat_strings(*operands: ColumnValues | str, separator: str = "") -> pa.Array:
    """Concatenate columns and constants row by row."""
    strings = [operand if isinstance(operand, str) else to_strings(operand) for operand in operands]
    return pc.binary_join_element_wise(*strings, separator, null_handling="replace")


def take_strings(choices: Sequence[str], indices: np.ndarray) -> pa.Array:
    return pa.array(choices, pa.string()).take(indices)


def keep_where(mask: np.ndarray, column: ColumnValues, otherwise: ColumnValues | str | None = None) -> pa.Array:
    """Return `column` as strings where `mask` is true, and `otherwise` (default null) elsewhere."""
    return pc.if_else(mask, to_strings(column), pa.scalar(None, pa.string()) if otherwise is None else otherwise)


def join_lists(elements: ColumnValues, lengths: np.ndarray, separator: str) -> pa.Array:
    """Split `elements` into consecutive lists of `lengths`, and join each list into one string."""
    return pc.binary_join(make_list_array(to_strings(elements), lengths), separator)
