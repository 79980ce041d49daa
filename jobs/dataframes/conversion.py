"""Conversion of in-memory DataFrames to Arrow, and back."""

import sys
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pandas as pd

from schemas.errors import UserError

type DataFrame = Any
"""A pandas or Spark DataFrame, or any table with `__arrow_c_stream__`, such as Polars' and Arrow's."""


def is_frame_of(frame: object, module_name: str) -> bool:
    """Return whether `frame` is an instance of that module's `DataFrame`, without importing the module."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(frame, module.DataFrame)


def is_spark_frame(frame: object) -> bool:
    return is_frame_of(frame, "pyspark.sql")


def check_frame(frame: object, frame_name: str) -> None:
    """Raise UserError unless `frame` is a supported DataFrame that can be read repeatedly."""
    if isinstance(frame, pa.RecordBatchReader):
        raise UserError(f"{frame_name} is a RecordBatchReader, which can be read only once. Pass its `read_all()`.")
    if not (is_spark_frame(frame) or hasattr(frame, "__arrow_c_stream__")) or not hasattr(frame, "columns"):
        hint = " Pass its `collect()`." if type(frame).__name__ == "LazyFrame" else ""
        type_name = type(frame).__name__
        raise UserError(f"{frame_name}: expected a pandas, Polars, Arrow or Spark DataFrame, not {type_name}.{hint}")


def check_column_names(names: list[str], frame_name: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UserError(f"{frame_name} has {count} columns named '{name}'. Rename all but one.")


def list_pandas_columns(frame: pd.DataFrame) -> list[tuple[str, pd.Series | pd.Index]]:
    """Return the named levels of the index, and the columns."""
    index_names = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns = [*((name, frame.index.get_level_values(name)) for name in index_names), *frame.items()]
    return [(str(name), values) for name, values in columns]


def convert_to_arrow(frame: DataFrame, frame_name: str) -> pa.Table:
    """Convert any supported frame but Spark's. The named levels of a pandas index become columns."""
    if is_frame_of(frame, "pandas"):
        columns = list_pandas_columns(frame)
        table = pa.table([_convert_pandas_column(values) for _, values in columns], [name for name, _ in columns])
    else:
        table = pa.table(frame)
        table = pa.table(
            [column.cast(_replace_view_types(column.type)) for column in table.columns], table.column_names
        )
    check_column_names(table.column_names, frame_name)
    return table


def convert_from_arrow(table: pa.Table, source: DataFrame, source_indices: np.ndarray) -> DataFrame:
    """Convert `table` to the type of `source`, or keep it if that is neither pandas nor Polars.

    Row i of `table` belongs to row `source_indices[i]` of `source`, whose pandas index label it gets.
    """
    if is_frame_of(source, "pandas"):
        return table.to_pandas().set_axis(source.index[source_indices])
    return sys.modules["polars"].DataFrame(table) if is_frame_of(source, "polars") else table


def _replace_view_types(arrow_type: pa.DataType) -> pa.DataType:
    """Polars exports strings as views, which Arrow can neither `take` from nor write to Parquet in a dictionary."""
    if pa.types.is_dictionary(arrow_type):
        return pa.dictionary(arrow_type.index_type, _replace_view_types(arrow_type.value_type), arrow_type.ordered)
    if pa.types.is_large_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type):
        return pa.large_list(_replace_view_types(arrow_type.value_type))
    if pa.types.is_struct(arrow_type):
        return pa.struct(field.with_type(_replace_view_types(field.type)) for field in arrow_type)
    if pa.types.is_string_view(arrow_type):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(arrow_type) else arrow_type


def _convert_pandas_column(values: pd.Series | pd.Index) -> pa.Array | pa.ChunkedArray:
    """NaN, NaT and NA become null. A column that Arrow cannot represent, such as one of mixed types, becomes text."""
    try:
        return pa.array(values, from_pandas=True)
    except pa.ArrowException, TypeError, OverflowError:
        return pa.array([str(value) for value in values], pa.string(), mask=np.asarray(values.isna()))
