"""Dividing raw files into input splits, and reading a split as batches of columns that are not cast yet."""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ctr_models.common import files
from ctr_models.common.buffers import make_contiguous
from jobs.ingestion.casting.values import ARROW_TYPES, MAX_FIELD_BYTES
from jobs.ingestion.discovery import open_raw_parquet, open_raw_stream
from jobs.ingestion.formats.delimited import count_delimited_rows, read_delimited_text
from jobs.ingestion.formats.detection import FileSchema
from jobs.ingestion.formats.flattening import flatten_table, parse_json_object
from jobs.ingestion.formats.quoting import QuoteScanner, find_next_line
from schemas.tables import TableConfig

SPLIT_BYTES = 16 << 20
COMPRESSION_RATIO = 4  # The approximate size of text relative to the same rows in gzip or Parquet.
_PARQUET_BATCH_ROWS = 65_536
# The number of bytes on each side of an offset that are read to find the next row boundary.
_BOUNDARY_MARGIN_BYTES = 2 * MAX_FIELD_BYTES

# Takes text and an offset in it, and returns the offset of the next row.
type RowFinder = Callable[[bytes, int], int]


@dataclass(frozen=True)
class InputSplit:
    """The rows of a file that start in the byte range `[start, end)`."""

    schema: FileSchema
    start: int
    end: int
    source_index: int = 0
    """The index of the file among the files that are scanned together."""
    first_row: int = 0
    """The `_row` of the split's first row."""
    stripe_index: int = 0
    stripe_count: int = 1
    """Several tasks can stream one text file. Each parses the chunks whose index modulo this is its `stripe_index`."""
    needs_row_numbers: bool = True
    """If False, the rows of other stripes are not counted, and `_row` is only ascending."""


@dataclass
class RawBatch:
    """Consecutive rows of a split, before casting."""

    row_count: int
    columns: dict[str, pa.Array]
    """By the file's field names."""
    get_row_text: Callable[[int], str]
    """Returns the text of the row at an index, for the report of rejected rows."""
    row_errors: dict[int, str] = field(default_factory=dict)
    """The error message of each malformed row, by row index."""
    skipped_row_count: int = 0
    """The number of rows of other stripes between the previous batch and this one."""

    def get_column(self, schema: FileSchema, column_name: str) -> pa.Array:
        """Return a declared column: a field of the file, a repeated partition value, or nulls."""
        field_name = schema.column_mapping.get(column_name, "")
        if field_name in self.columns:
            return self.columns[field_name]
        return pa.repeat(pa.scalar(schema.file.partition_values.get(field_name), pa.string()), self.row_count)


def plan_splits(schema: FileSchema, table: TableConfig, split_bytes: int = SPLIT_BYTES) -> list[InputSplit]:
    """Divide a file into splits of `split_bytes`. A gzipped or transcoded file is not seekable, so it is one split."""
    size = schema.file.size
    if schema.file.is_gzipped or table.encoding != "utf-8":
        return [InputSplit(schema, 0, size)]
    return [InputSplit(schema, start, min(start + split_bytes, size)) for start in range(0, size, split_bytes)]


def read_raw_batches(split: InputSplit, table: TableConfig) -> Iterator[RawBatch]:
    """Yield the rows of `split` in file order, without blank rows and repeated headers."""
    schema, skipped_row_count = split.schema, 0
    if schema.format == "parquet":
        yield from _read_parquet_batches(split)
        return
    for index, text in enumerate(_read_texts(split, table)):
        if index % split.stripe_count != split.stripe_index:
            skipped_row_count += _count_text_rows(text, schema) if split.needs_row_numbers else len(text)
            continue
        batch = _parse_json(text, schema, table) if schema.format == "json" else _parse_delimited(text, schema)
        batch.skipped_row_count, skipped_row_count = skipped_row_count, 0
        yield batch


def count_raw_rows(split: InputSplit, table: TableConfig) -> int:
    """Return the number of rows in all stripes of `split`, if possible without parsing them."""
    if split.schema.format == "parquet":
        return sum(batch.row_count for batch in _read_parquet_batches(split))
    return sum(_count_text_rows(text, split.schema) for text in _read_texts(split, table))


def _count_text_rows(text: bytes, schema: FileSchema) -> int:
    return len(_split_json_lines(text)) if schema.format == "json" else count_delimited_rows(text, schema)


def _read_texts(split: InputSplit, table: TableConfig) -> Iterator[bytes]:
    schema = split.schema
    find_next_row = find_next_line if schema.format == "json" else QuoteScanner(schema.separator).find_next_row
    return (text for text in _read_chunks(split, table.encoding, find_next_row) if text and not text.isspace())


def _read_chunks(split: InputSplit, encoding: str, find_next_row: RowFinder) -> Iterator[bytes]:
    """Yield text that ends at row boundaries. An entire file is streamed in chunks of about `SPLIT_BYTES`."""
    if split.end - split.start < split.schema.file.size:
        yield _read_byte_range(split, find_next_row)
        return
    with open_raw_stream(split.schema.file, encoding) as stream:
        stream.read(split.schema.data_offset)
        buffer = b""
        while chunk := stream.read(SPLIT_BYTES):
            buffer += chunk
            if len(buffer) >= SPLIT_BYTES:
                boundary = find_next_row(buffer, len(buffer) - _BOUNDARY_MARGIN_BYTES)
                if boundary < len(buffer):
                    yield buffer[:boundary]
                    buffer = buffer[boundary:]
        yield buffer


def _read_byte_range(split: InputSplit, find_next_row: RowFinder) -> bytes:
    """Read the text of `split`, with both of its ends moved forward to row boundaries."""
    schema = split.schema
    filesystem, path = files.resolve_location(schema.file.location)
    with filesystem.open_input_file(path) as file:

        def find_row_boundary(offset: int) -> int:
            if not schema.data_offset < offset < schema.file.size:
                return max(offset, schema.data_offset)
            window_start = max(schema.data_offset, offset - _BOUNDARY_MARGIN_BYTES)
            window = file.read_at(2 * _BOUNDARY_MARGIN_BYTES, window_start)
            return window_start + find_next_row(window, offset - window_start)

        start, end = find_row_boundary(split.start), find_row_boundary(split.end)
        return file.read_at(end - start, start) if end > start else b""


def _parse_delimited(text: bytes, schema: FileSchema) -> RawBatch:
    rows, malformed_rows, has_invalid_utf8 = read_delimited_text(text, schema)
    names, mapped_fields = schema.field_names, set(schema.column_mapping.values())
    row_errors = {
        index: f"it has {row.actual_columns} fields, not {len(names)}" for index, row in malformed_rows.items()
    }
    columns = {name: make_contiguous(rows[index]) for index, name in enumerate(names) if name in mapped_fields}
    if has_invalid_utf8:
        for name, column in columns.items():
            row_indices = pc.indices_nonzero(pc.match_substring(column, "\ufffd")).to_pylist()
            row_errors |= dict.fromkeys(row_indices, f"'{name}' is not UTF-8 text: set the table's `encoding`")

    def get_row_text(row_index: int) -> str:
        if row_index in malformed_rows:
            return malformed_rows[row_index].text
        return schema.separator.join(column[row_index].as_py() for column in rows.columns)

    return RawBatch(rows.num_rows, columns, get_row_text, row_errors)


def _split_json_lines(text: bytes) -> list[bytes]:
    return [line for line in text.splitlines() if line.strip()]


def _parse_json(text: bytes, schema: FileSchema, table: TableConfig) -> RawBatch:
    lines = _split_json_lines(text)

    def get_row_text(row_index: int) -> str:
        return lines[row_index].decode(errors="replace")

    type_names = {
        field_name: table.columns[column_name]
        for column_name, field_name in schema.column_mapping.items()
        if field_name not in schema.file.partition_values
    }
    rows = _read_flat_json(text, type_names)
    if rows and rows.num_rows == len(lines):
        return RawBatch(len(lines), {name: make_contiguous(rows[name]) for name in type_names}, get_row_text)
    records = [parse_json_object(line) for line in lines]
    columns = {
        name: _make_string_column([record and record.get(name) for record in records], type_name, table.list_separator)
        for name, type_name in type_names.items()
    }
    row_errors = {index: "it is not a JSON object" for index, record in enumerate(records) if record is None}
    return RawBatch(len(lines), columns, get_row_text, row_errors)


def _read_flat_json(text: bytes, type_names: Mapping[str, str]) -> pa.Table | None:
    """Try Arrow's fast reader. Returns None if a field is nested, or a value does not have its declared type."""
    if any("." in name for name in type_names):
        return None
    arrow_types = ARROW_TYPES | {"timestamp": pa.string()}
    schema = pa.schema({name: arrow_types[type_name] for name, type_name in type_names.items()})
    try:
        rows = pa.json.read_json(
            io.BytesIO(text),
            pa.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        rows.validate(full=True)
    except pa.ArrowInvalid:
        return None
    return rows


def _make_string_column(values: list, type_name: str, list_separator: str) -> pa.Array:
    """Convert parsed JSON values to strings or, if `type_name` is an array type, to lists of strings."""

    def to_string(value: object) -> str | None:
        if value is None or value == {}:
            return None
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return text.encode(errors="replace").decode()  # JSON escapes can produce unpaired surrogates.

    def to_string_list(value: object) -> list | None:
        if isinstance(value, list):
            return [to_string(element) for element in value]
        text = to_string(value)
        return text.split(list_separator) if text else None

    if type_name.startswith("array"):
        return pa.array(map(to_string_list, values), pa.list_(pa.string()))
    return pa.array(map(to_string, values), pa.string())


def _read_parquet_batches(split: InputSplit) -> Iterator[RawBatch]:
    """Read the row groups whose offset, estimated from their first row's number, is in `split`."""
    file, mapped_fields = split.schema.file, set(split.schema.column_mapping.values())
    parquet = open_raw_parquet(file)
    group_sizes = [parquet.metadata.row_group(index).num_rows for index in range(parquet.num_row_groups)]
    *first_rows, total_row_count = accumulate(group_sizes, initial=0)
    physical_columns = [
        name
        for name in parquet.schema_arrow.names
        if any(f"{field_name}.".startswith(f"{file.logical_names.get(name, name)}.") for field_name in mapped_fields)
    ]
    # Rows past the end of a deletion vector are live.
    bitmap = (file.live_row_bitmap or b"").ljust(total_row_count // 8 + 1, b"\xff")
    is_live = np.unpackbits(np.frombuffer(bitmap, np.uint8))
    for group_index, first_row in enumerate(first_rows):
        if split.start <= first_row * file.size // max(1, total_row_count) < split.end:
            for batch in parquet.iter_batches(_PARQUET_BATCH_ROWS, [group_index], physical_columns, use_threads=False):
                rows = flatten_table(file, pa.table(batch))
                if file.live_row_bitmap:
                    rows = rows.filter(is_live[first_row : first_row + batch.num_rows].astype(bool))
                first_row += batch.num_rows
                columns = {name: rows[name].combine_chunks() for name in rows.column_names}
                yield RawBatch(rows.num_rows, columns, partial(_format_row_as_json, rows))


def _format_row_as_json(rows: pa.Table, row_index: int) -> str:
    return json.dumps(rows.slice(row_index, 1).to_pylist()[0], default=str, ensure_ascii=False)
