"""Writes the output file of `clickmill score` atomically, as Parquet or CSV."""

from collections.abc import Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from pyarrow import fs

from ctr_models.common import files
from schemas.errors import UserError

_FORMULA_PREFIX = r"^[=+\-@\t\r]"
# Numbers and simple identifiers cannot call a spreadsheet function. They stay unchanged, so that keys still join.
_SAFE_TEXT = r"^([+-]?[0-9.]+|[\p{L}\p{Nd}_-]+)$"


def check_output(output_location: str, input_location: str) -> None:
    """Raise UserError if `output_location` is the input file or a directory."""
    filesystem, path = files.resolve_location(output_location)
    if output_location == input_location or filesystem.get_file_info(path).type == fs.FileType.Directory:
        conflict = "the input" if output_location == input_location else "a directory"
        raise UserError(f"--output {output_location} is {conflict}. Use a file such as scores.parquet or scores.csv.")


def write_output(location: str, tables: Iterator[pa.Table]) -> None:
    """Write at least one table: as CSV if `location` ends in `.csv`, and otherwise as Parquet."""
    is_csv = location.lower().endswith(".csv")
    tables = map(_escape_table, tables) if is_csv else tables
    first_table = next(tables)
    writer_class = pyarrow.csv.CSVWriter if is_csv else pq.ParquetWriter
    with files.open_atomic_output(location) as file, writer_class(file, first_table.schema) as writer:
        for table in chain([first_table], tables):
            writer.write_table(table)


def _escape_table(table: pa.Table) -> pa.Table:
    column_names = _escape_formulas(pa.array(table.column_names)).to_pylist()
    return pa.table([_escape_formulas(column) for column in table.columns], column_names)


def _escape_formulas(values: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Prefix an apostrophe to strings that a spreadsheet would evaluate as formulas."""
    if not pa.types.is_string(values.type):
        return values
    has_prefix = pc.match_substring_regex(values, _FORMULA_PREFIX)
    needs_escape = pc.and_not(has_prefix, pc.match_substring_regex(values, _SAFE_TEXT))
    return pc.if_else(needs_escape, pc.binary_join_element_wise("'", values, ""), values)
