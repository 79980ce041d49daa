"""Parsing an input split into typed Arrow batches. Invalid rows stay in the batches, with a rejection reason."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.ragged import compute_list_indices, compute_positions
from jobs.ingestion.casting.values import ARROW_TYPES, cast_column, describe_cast_failure
from jobs.ingestion.formats.detection import FileSchema
from jobs.ingestion.formats.readers import InputSplit, RawBatch, count_raw_rows, read_raw_batches
from jobs.ingestion.records import BROKEN_FILE, EMPTY_LIST, REJECTION_COLUMNS, UNREADABLE
from schemas.tables import TableConfig

_MAX_ROW_TEXT_LENGTH = 10_000

# The reason and the detail of each rejected row, by row index.
type Rejections = dict[int, tuple[str, str]]


class ExplodedLists(NamedTuple):
    """The result of `explode_lists`. Each array has one entry for each output row."""

    row_indices: np.ndarray
    """The index of the input row."""
    element_indices: np.ndarray
    """The index of the element in its list."""
    elements: dict[str, pa.Array]


def get_parsed_schema(table: TableConfig) -> pa.Schema:
    """Return the schema of `parse_split`: the table's columns before `derive`, `_row` and `REJECTION_COLUMNS`."""
    types = {name: ARROW_TYPES[type_name] for name, type_name in table.columns.items()}
    types |= {name: types[list_name].value_type for name, list_name in table.explode.items()}
    types |= {table.element_number: pa.int32()} if table.element_number else {}
    # Repeating an exploded list for each of its elements is expensive, and only `derive` can still read it.
    derive_text = " ".join(table.derive.values()).lower()
    unused_lists = [name for name in table.explode.values() if name.lower() not in derive_text]
    types = {name: arrow_type for name, arrow_type in types.items() if name not in unused_lists}
    return pa.schema(types | {"_row": pa.int64()} | dict.fromkeys(REJECTION_COLUMNS, pa.string()))


def parse_split(split: InputSplit, table: TableConfig) -> Iterator[pa.RecordBatch]:
    """Read, cast and explode the rows of `split`. `_row` numbers the non-blank input rows from `split.first_row`.

    An I/O or decoding error ends the split with one row whose `_reason` is `BROKEN_FILE`.
    """
    schema, first_row = get_parsed_schema(table), split.first_row
    try:
        for raw_batch in read_raw_batches(split, table):
            columns, rejections = _cast_columns(raw_batch, split.schema, table)
            first_row += raw_batch.skipped_row_count
            row_indices = np.arange(raw_batch.row_count)
            columns["_row"] = pa.array(first_row + row_indices)
            first_row += raw_batch.row_count
            if table.explode:
                columns, row_indices = _explode_columns(columns, rejections, table, split.schema, schema)
            yield pa.record_batch(columns | _make_rejection_columns(rejections, raw_batch, row_indices), schema)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        row = {"_row": first_row, "_reason": BROKEN_FILE, "_detail": " ".join(str(error).split()), "_text": ""}
        yield pa.RecordBatch.from_pylist([row], schema)


def count_rows(split: InputSplit, table: TableConfig) -> int:
    """Return the number of non-blank input rows of `split`."""
    try:
        return count_raw_rows(split, table)
    except OSError, UnicodeError, pa.ArrowException:
        return 0  # `parse_split` gets the same error, and reports it.


def explode_lists(list_columns: Mapping[str, pa.ListArray], unexploded_rows: Collection[int] = ()) -> ExplodedLists:
    """Explode parallel list columns into one row for each element. An empty or null list gives no row.

    Args:
        list_columns: The lists, by the name of their element column. The lists of a row must be equally long.
        unexploded_rows: The indices of rows that give one row with null elements instead, whatever their lengths.
    """
    lengths = _get_list_lengths(next(iter(list_columns.values())))
    lengths[list(unexploded_rows)] = 1
    row_indices, element_indices = compute_list_indices(lengths), compute_positions(lengths)
    is_unexploded = np.isin(row_indices, list(unexploded_rows))
    elements = {
        name: lists.values.take(pa.array(lists.offsets.to_numpy()[row_indices] + element_indices, mask=is_unexploded))
        for name, lists in list_columns.items()
    }
    return ExplodedLists(row_indices, element_indices, elements)


def _get_list_lengths(lists: pa.ListArray) -> np.ndarray:
    return np.array(pc.list_value_length(lists).fill_null(0), np.int64)


def _cast_columns(
    raw_batch: RawBatch, file_schema: FileSchema, table: TableConfig
) -> tuple[dict[str, pa.Array], Rejections]:
    """Cast the declared columns, and reject each malformed or uncastable row with its first error."""
    columns = {}
    rejections = {row_index: (UNREADABLE, error) for row_index, error in raw_batch.row_errors.items()}
    for name, type_name in table.columns.items():
        raw_values = raw_batch.get_column(file_schema, name)
        result = cast_column(raw_values, type_name, table, name)
        columns[name] = result.values
        unreadable_texts = [str(value) for value in raw_values.take(result.unreadable_indices).to_pylist()]
        details = {text: describe_cast_failure(text, type_name, name) for text in set(unreadable_texts)}
        for row_index, text in zip(result.unreadable_indices.tolist(), unreadable_texts, strict=True):
            rejections.setdefault(row_index, (UNREADABLE, details[text]))
    return columns, rejections


def _explode_columns(
    columns: dict[str, pa.Array], rejections: Rejections, table: TableConfig, file_schema: FileSchema, schema: pa.Schema
) -> tuple[dict[str, pa.Array], np.ndarray]:
    """Apply `table.explode`, and add the rows with empty or unequal lists to `rejections`.

    Returns the columns of `schema`, and the index of each output row's input row. A rejected row stays one row.
    """
    # A list that the file may lack, such as the labels of rows to score, gives null elements.
    present_lists = {name: source for name, source in table.explode.items() if source in file_schema.column_mapping}
    list_columns = {name: columns[list_name] for name, list_name in (present_lists or table.explode).items()}
    lengths = np.array([_get_list_lengths(lists) for lists in list_columns.values()])  # [column, row]
    for row_index in np.flatnonzero((lengths != lengths[0]).any(axis=0)).tolist():
        rejections.setdefault(row_index, (UNREADABLE, "its lists differ in length"))
    for row_index in np.flatnonzero(lengths[0] == 0).tolist():
        rejections.setdefault(row_index, (EMPTY_LIST, "its list has no element to explode"))
    row_indices, element_indices, elements = explode_lists(list_columns, rejections)
    for name in table.explode.keys() - elements.keys():
        elements[name] = pa.nulls(len(row_indices), schema.field(name).type)
    columns = {name: column.take(row_indices) for name, column in columns.items() if name in schema.names} | elements
    if table.element_number:
        columns[table.element_number] = pa.array(element_indices + 1, pa.int32())
    return columns, row_indices


def _make_rejection_columns(
    rejections: Rejections, raw_batch: RawBatch, row_indices: np.ndarray
) -> dict[str, pa.Array]:
    """Return `REJECTION_COLUMNS` for output rows that come from the rows `row_indices` of `raw_batch`."""
    if not rejections:
        return dict.fromkeys(REJECTION_COLUMNS, pa.nulls(len(row_indices), pa.string()))
    reasons, details = zip(*rejections.values(), strict=True)
    texts = [raw_batch.get_row_text(row_index)[:_MAX_ROW_TEXT_LENGTH] for row_index in rejections]
    rejection_indices = pc.index_in(pa.array(row_indices), pa.array(list(rejections)))
    columns = [pa.array(values).take(rejection_indices) for values in (reasons, details, texts)]
    return dict(zip(REJECTION_COLUMNS, columns, strict=True))
