"""Detection of a raw file's format, separator and header, and mapping of the declared columns to its fields."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

import pyarrow as pa

from jobs.ingestion.discovery import RawFile, open_raw_parquet, open_raw_stream
from jobs.ingestion.formats.flattening import flatten_table, parse_json_object
from schemas.errors import UserError, format_suggestion
from schemas.tables import TableConfig

HEAD_BYTES = 1 << 20  # Detection reads this much of a text file.
MAX_TITLE_LINES = 50  # The header must be among this many first lines.
_DEFAULT_SEPARATORS = "\t,;|"
# bzip2, Zstandard and gzip. Other archive formats are recognized by a NUL in their first bytes.
_ARCHIVE_MAGIC_NUMBERS = (b"BZh9", b"\x28\xb5\x2f\xfd", b"\x1f\x8b")
_THREAD_COUNT = 8


@dataclass(frozen=True)
class FileSchema:
    file: RawFile
    format: Literal["delimited", "json", "parquet"]
    field_names: list[str]
    """The column names as the file spells them."""
    separator: str = ""
    data_offset: int = 0
    """The offset of the first row, in bytes of the text after transcoding to UTF-8."""
    column_mapping: dict[str, str] = field(default_factory=dict)
    """From each declared column that the file has to its name in `field_names` or in the file's partition values."""


@lru_cache(maxsize=4_096)
def normalize_column_name(name: str) -> str:
    """Fold the letter case, and remove whitespace, `_` and `-`, so that `Ad ID` matches `ad_id`."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def resolve_file_schemas(
    table_name: str, table: TableConfig, raw_files: Sequence[RawFile], optional_columns: Collection[str] = ()
) -> list[FileSchema]:
    """Detect the schema of each of `raw_files`, and map the columns of `table` to its fields.

    Raises:
        UserError: If a file cannot be read, or lacks a declared column that is not in `optional_columns`.
    """

    def resolve_file_schema(file: RawFile) -> FileSchema:
        schema = detect_format(table_name, table, file, optional_columns)
        return replace(schema, column_mapping=_map_columns(table, schema))

    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        schemas = list(executor.map(resolve_file_schema, raw_files))
    # JSON omits null values, and a Delta table's older files lack its newer columns. So these files share a mapping.
    sparse_schemas = [schema for schema in schemas if schema.format == "json" or schema.file.is_delta]
    shared_mapping = {column: name for schema in sparse_schemas for column, name in schema.column_mapping.items()}
    for schema in sparse_schemas:
        schema.column_mapping.update(shared_mapping | schema.column_mapping)
    for schema in schemas:
        for column in table.columns:
            if schema.field_names and column not in schema.column_mapping and column not in optional_columns:
                raise UserError(
                    f"{schema.file.location} has no column '{column}', which tables.{table_name}.columns names. "
                    + format_suggestion(column, [name[:40] for name in schema.field_names[:60]])
                )
    return schemas


def _map_columns(table: TableConfig, schema: FileSchema) -> dict[str, str]:
    """Match each column to a field by its exact name, else by its normalized name, else to a partition value."""
    mapping, undeclared_names = {}, [name for name in schema.field_names if name not in table.columns]
    for column in table.columns:
        normalized_name = normalize_column_name(column)
        matches = [name for name in schema.field_names if name == column]
        matches = matches or [name for name in undeclared_names if normalize_column_name(name) == normalized_name]
        if len(matches) > 1:
            raise UserError(f"{schema.file.location} has {len(matches)} columns named '{column}'. Rename all but one.")
        matches += [name for name in schema.file.partition_values if normalize_column_name(name) == normalized_name]
        if matches:
            mapping[column] = matches[0]
    return mapping


def detect_format(
    table_name: str, table: TableConfig, file: RawFile, optional_columns: Collection[str] = ()
) -> FileSchema:
    """Detect the schema of `file` from its first bytes. `column_mapping` is left empty.

    Raises:
        UserError: If the file cannot be read, or its format is not supported.
    """
    try:
        with open_raw_stream(file, "utf-8") as stream:
            if stream.read(4) == b"PAR1":
                field_names = flatten_table(file, open_raw_parquet(file).schema_arrow.empty_table()).column_names
                return FileSchema(file, "parquet", field_names)
        with open_raw_stream(file, table.encoding) as stream:
            head = stream.read(HEAD_BYTES)
    except (OSError, pa.ArrowException, UnicodeError) as error:
        raise UserError(f"Cannot read {file.location}: {error}. Repair or remove the file.") from None
    if b"\0" in head[:16] or head.startswith(_ARCHIVE_MAGIC_NUMBERS):
        raise UserError(
            f"{file.location} is neither Parquet nor text in {table.encoding}. "
            f"Unpack it or export it as CSV; if it is UTF-16 text, set tables.{table_name}.encoding: utf-16."
        )
    offset = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    lines = head[offset:].splitlines(keepends=True)
    first_line = next((line for line in lines if line.strip()), None)
    if first_line is None:
        return FileSchema(file, "json", [], data_offset=offset)
    if file.name.endswith((".json", ".jsonl", ".ndjson")) or parse_json_object(first_line):
        keys = [key for line in lines for key in parse_json_object(line) or ()]
        if not keys:
            raise UserError(f"{file.location} is not JSON Lines. Write one object on each line.")
        return FileSchema(file, "json", list(dict.fromkeys(keys)), data_offset=offset)
    separators = table.separator or _DEFAULT_SEPARATORS
    candidates = list(_generate_header_candidates(file, lines[:MAX_TITLE_LINES], offset, separators))
    if table.header:
        return _select_header(table, candidates)
    return _detect_headerless_schema(table_name, table, candidates, offset, optional_columns)


def _generate_header_candidates(
    file: RawFile, lines: list[bytes], offset: int, separators: str
) -> Iterator[FileSchema]:
    """Yield a schema for every combination of a line as the header and a separator."""
    for line in lines:
        offset += len(line)
        for separator in separators:
            text = line[: csv.field_size_limit()].decode(errors="replace")
            field_names = next(csv.reader([text], delimiter=separator, skipinitialspace=separator != " "), [])
            yield FileSchema(file, "delimited", [name.strip() for name in field_names] or [""], separator, offset)


def _select_header(table: TableConfig, candidates: list[FileSchema]) -> FileSchema:
    """Select the candidate with the most declared column names.

    Ties go to the most frequent separator and field count, then to the first line whose fields are mostly non-empty.
    """
    declared_names = {normalize_column_name(column) for column in table.columns if column}
    line_counts = Counter(
        (schema.separator, len(schema.field_names)) for schema in candidates if len(schema.field_names) > 1
    )

    def score_candidate(schema: FileSchema) -> tuple[int, int, bool]:
        match_count = len(declared_names & set(map(normalize_column_name, schema.field_names)))
        field_count, non_empty_count = len(schema.field_names), sum(map(bool, schema.field_names))
        return match_count, line_counts[schema.separator, field_count], 2 * non_empty_count > field_count

    return max(candidates, key=score_candidate)


def _detect_headerless_schema(
    table_name: str, table: TableConfig, candidates: list[FileSchema], offset: int, optional_columns: Collection[str]
) -> FileSchema:
    """Find a separator that gives one field for each declared column, with or without `optional_columns`."""
    file, all_columns = candidates[0].file, list(table.columns)
    required_columns = [column for column in all_columns if column not in optional_columns]
    columns_by_count = {len(columns): columns for columns in (required_columns, all_columns)}
    for candidate in candidates:
        if columns := columns_by_count.get(len(candidate.field_names)):
            return FileSchema(file, "delimited", columns, candidate.separator, offset)
    field_count = max(len(candidate.field_names) for candidate in candidates)
    raise UserError(
        f"{file.location} has rows of {field_count} fields, but tables.{table_name}.columns declares "
        f"{len(all_columns)}. List every column in order, or set tables.{table_name}.separator."
    )
