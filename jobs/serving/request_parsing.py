"""Converts the Python values of a request to typed columns, with the parsing rules of ingestion."""

import difflib
from collections.abc import Collection, Mapping, Sized
from contextlib import suppress
from datetime import date
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from ctr_models.common.buffers import make_contiguous
from jobs.dataframes.conversion import check_column_names, convert_to_arrow, is_frame_of, list_pandas_columns
from jobs.ingestion.casting.values import ARROW_TYPES, cast_column, describe_cast_failure
from jobs.serving.request_graph import RequestGraph
from schemas.errors import UserError
from schemas.lineage import ColumnRef

# Values of these types need no parsing, unless they are out of range.
_EXACT_PYTHON_TYPES = {pa.int32(): {int, NoneType}, pa.int64(): {int, NoneType}, pa.float64(): {float, NoneType}}
TYPE_NAMES = {data_type: name for name, data_type in ARROW_TYPES.items()}
# An unknown column is ignored, unless its name is this similar to that of an optional column that the request lacks.
_MISSPELLING_SIMILARITY = 0.85
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def to_columns(rows: Any, argument_name: str) -> tuple[dict[str, Any], int]:
    """Return the columns of a mapping or a data frame by name, and their length. Raises UserError if they have none."""
    if not hasattr(rows, "items"):
        # A single column has a stream too, but no schema.
        if not hasattr(rows, "__arrow_c_stream__") or hasattr(rows, "dtype") or isinstance(rows, pa.ChunkedArray):
            raise UserError(f"{argument_name} has type {type(rows).__name__}. Pass a DataFrame, or a dict of lists.")
        table = convert_to_arrow(rows, argument_name)
        return dict(zip(table.column_names, table.columns, strict=True)), len(table)
    if is_frame_of(rows, "pandas"):
        named_columns = list_pandas_columns(rows)
        check_column_names([name for name, _ in named_columns], argument_name)
        return dict(named_columns), len(rows)
    columns = dict(rows.items())
    first_name = next(iter(columns), None)
    for name, values in columns.items():
        if (
            not isinstance(values, Sized)
            or isinstance(values, str | bytes | Mapping | set | frozenset)
            or not getattr(values, "ndim", 1)
        ):
            raise UserError(
                f"'{name}' has the single value {values!r:.80} in {argument_name}. Pass a value for each row."
            )
        if len(values) != len(columns[first_name]):
            raise UserError(
                f"'{name}' has {len(values):,} values in {argument_name}, "
                f"but '{first_name}' has {len(columns[first_name]):,}."
            )
    return columns, len(columns[first_name]) if columns else 0


def resolve_names(
    graph: RequestGraph, shared_names: Collection[str], row_names: Collection[str], optional_names: Collection[str]
) -> dict[ColumnRef, str]:
    """Return the request's name of each column of the spec that it has. Raises UserError if a name is ambiguous."""
    names_by_column: dict[ColumnRef, str] = {}
    unknown_names = []
    for name in [*shared_names, *row_names]:
        if not (column := _resolve_name(graph, name)):
            unknown_names.append(name)
        elif column in names_by_column:
            hint = _describe_alternatives(graph, column)
            raise UserError(f"The request has the column '{name}' twice. {hint or 'Pass it once.'}")
        else:
            names_by_column[column] = name
    for column, name in names_by_column.items():
        if name in row_names and name == column.name and column.alias in graph.join_keys:
            key_columns = graph.find_columns(graph.join_keys[column.alias].left_nodes)
            has_shared_key = all(names_by_column.get(key) in shared_names for key in key_columns)
            if has_shared_key and (hint := _describe_alternatives(graph, column)):
                raise UserError(f"'{name}' is ambiguous among the candidates' columns. {hint}")
    absent_names = {name.lower(): name for name in optional_names if _resolve_name(graph, name) not in names_by_column}
    for name in unknown_names:
        if matches := difflib.get_close_matches(str(name).lower(), absent_names, 1, _MISSPELLING_SIMILARITY):
            raise UserError(f"'{name}' is not a column of the spec. Did you mean '{absent_names[matches[0]]}'?")
    return names_by_column


def _resolve_name(graph: RequestGraph, name: str) -> ColumnRef | None:
    """As in a spec, the first table that has a column wins."""
    unqualified = (column for column in graph.named_columns.values() if column.name == name)
    qualified = (column for column in graph.named_columns.values() if f"{column.alias}.{column.name}" == name)
    return next(unqualified, None) or next(qualified, None)


def _describe_alternatives(graph: RequestGraph, column: ColumnRef) -> str | None:
    """Name the joined tables that have a column of this name outside their key, if there are several."""
    spec = graph.spec
    tables = {join.name: spec.tables[join.table] for join in spec.impressions.join}
    aliases = [alias for alias, table in tables.items() if column.name in {*table.column_names} - {*table.key}]
    return f"Name it {' or '.join(f'{alias}.{column.name}' for alias in aliases)}." if len(aliases) > 1 else None


def parse_column(graph: RequestGraph, column: ColumnRef, name: str, values: Any) -> pa.Array:
    """Return `values` in the type of `column`. Raises UserError, which names the column `name`, if one is invalid."""
    spec, data_type = graph.spec, graph.column_nodes[column].data_type
    if type(values) is list and set(map(type, values)) <= _EXACT_PYTHON_TYPES.get(data_type, set()):
        with suppress(*_CONVERSION_ERRORS):
            return pa.array(values, data_type, from_pandas=True)
    try:
        is_arrow = isinstance(values, pa.Array | pa.ChunkedArray)
        raw_values = make_contiguous(values if is_arrow else _convert_values(values))
        if data_type not in TYPE_NAMES:
            return raw_values.cast(data_type)
        table = spec.tables[spec.tables_by_alias[column.alias]]
        result = cast_column(raw_values, TYPE_NAMES[data_type], table, table.explode.get(column.name, column.name))
    except _CONVERSION_ERRORS as error:
        raise UserError(f"'{name}' has values that are not of one type: {error}") from None
    if len(result.unreadable_indices):
        value = raw_values[int(result.unreadable_indices[0])].as_py()
        raise UserError(f"{describe_cast_failure(value, TYPE_NAMES[data_type], name)}.")
    return result.values


def _convert_values(values: Any) -> pa.Array | pa.ChunkedArray:
    """Scalars of mixed types become text, as in a DataFrame that is ingested."""
    try:
        return pa.array(values, from_pandas=True)
    except _CONVERSION_ERRORS:
        # Arrow refuses NumPy arrays that are not one-dimensional, and times in units such as minutes.
        values = [value.tolist() if isinstance(value, np.ndarray | np.generic) else value for value in values]
    try:
        return pa.array(values, from_pandas=True)
    except _CONVERSION_ERRORS:
        return pa.array([_format_scalar(value) for value in values], from_pandas=True)


def _format_scalar(value: Any) -> Any:
    """NaN and NaT, which do not equal themselves, stay missing."""
    return str(value) if isinstance(value, int | float | date) and value == value else value
