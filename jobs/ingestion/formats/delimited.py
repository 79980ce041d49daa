"""Splitting delimited text into rows of string fields."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ctr_models.common.buffers import make_contiguous
from jobs.ingestion.casting.values import may_contain_whitespace
from jobs.ingestion.formats.detection import FileSchema
from jobs.ingestion.formats.quoting import QuoteScanner


def read_delimited_text(text: bytes, schema: FileSchema) -> tuple[pa.Table, dict[int, pa.csv.InvalidRow], bool]:
    """Return the rows and the malformed rows, as `_read_csv` does, and whether `text` has invalid UTF-8."""
    text, has_invalid_utf8 = _replace_invalid_utf8(QuoteScanner(schema.separator).repair_quotes(text))
    return *_read_csv(text, schema), has_invalid_utf8


def count_delimited_rows(text: bytes, schema: FileSchema) -> int:
    """Count the rows of non-empty `text`. It is parsed only if it may have quotes, blank rows or a repeated header."""
    first_name = schema.field_names[0]
    has_lone_carriage_return = b"\r" in text and text.count(b"\r") != text.count(b"\r\n")
    if first_name.isascii() and not (has_lone_carriage_return or b'"' in text or first_name.encode() in text):
        data = np.frombuffer(text, np.int8)
        first_bytes = np.append(data[0], data[1:][data[:-1] == ord("\n")])
        # A blank row starts with whitespace, a separator or a byte order mark, whose bytes are negative.
        if first_bytes.min() > ord(" ") and not (first_bytes == ord(schema.separator)).any():
            return len(first_bytes)
    return len(read_delimited_text(text, schema)[0])


def _read_csv(text: bytes, schema: FileSchema) -> tuple[pa.Table, dict[int, pa.csv.InvalidRow]]:
    """Read standard CSV as string columns, and drop blank rows and the repeated headers of concatenated files.

    A row with the wrong field count becomes a row of nulls, so that later rows keep their numbers. Such rows are also
    returned, by their index in the table.
    """
    skipped_rows: dict[int, pa.csv.InvalidRow] = {}

    def skip_row(row: pa.csv.InvalidRow) -> str:
        skipped_rows[row.number - 1] = row
        return "skip"

    names = [str(index) for index in range(len(schema.field_names))]
    quote_char = '"' if b'"' in text else False  # The parser is faster without quoting.
    rows = pa.csv.read_csv(
        pa.BufferReader(text),
        pa.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
        pa.csv.ParseOptions(
            delimiter=schema.separator, quote_char=quote_char, newlines_in_values=True, invalid_row_handler=skip_row
        ),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    blank_indices = _find_equal_rows(rows, [""] * len(names))
    header_indices = _find_equal_rows(rows, schema.field_names)
    if not (skipped_rows or len(blank_indices) or len(header_indices)):
        return rows, {}
    # For each row of `text`: its index in `rows`, or -1 if it was skipped.
    parsed_indices = np.full(rows.num_rows + len(skipped_rows), -1)
    parsed_indices[np.delete(np.arange(len(parsed_indices)), list(skipped_rows))] = np.arange(rows.num_rows)
    is_dropped = np.isin(parsed_indices, [*blank_indices, *header_indices])
    is_dropped[[index for index, row in skipped_rows.items() if not row.text.strip(f" \t{schema.separator}")]] = True
    input_indices = np.flatnonzero(~is_dropped)
    parsed_indices = parsed_indices[input_indices]
    rows = rows.take(pa.array(parsed_indices, mask=parsed_indices < 0))
    return rows, {int(index): skipped_rows[input_indices[index]] for index in np.flatnonzero(parsed_indices < 0)}


def _replace_invalid_utf8(text: bytes) -> tuple[bytes, bool]:
    """Replace each invalid byte sequence with U+FFFD. Returns the text, and whether it had one."""
    buffers = [None, pa.py_buffer(np.array([0, len(text)], np.int64)), pa.py_buffer(text)]
    try:
        pa.Array.from_buffers(pa.large_string(), 1, buffers).validate(full=True)
    except pa.ArrowInvalid:
        return text.decode(errors="replace").encode(), True
    return text, False


def _find_equal_rows(rows: pa.Table, values: list[str]) -> np.ndarray:
    """Return the indices of the rows whose trimmed fields equal `values`."""
    indices = None
    for column, value in zip(rows.columns, values, strict=True):
        fields = make_contiguous(column if indices is None else column.take(indices))
        fields = pc.ascii_trim_whitespace(fields) if may_contain_whitespace(fields) else fields
        matches = pc.indices_nonzero(pc.equal(fields, value)).to_numpy()
        indices = matches if indices is None else indices[matches]
        if not len(indices):
            break
    return np.asarray(indices, np.int64)
