"""Samples a table: reads the first rows of a few of its files, and casts them to inferred types."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jobs.ingestion.discovery import open_raw_parquet, open_raw_stream
from jobs.ingestion.formats.detection import (
    HEAD_BYTES,
    FileSchema,
    detect_format,
    normalize_column_name,
    resolve_file_schemas,
)
from jobs.ingestion.formats.readers import COMPRESSION_RATIO, SPLIT_BYTES, plan_splits, read_raw_batches
from jobs.spec_inference.column_types import MAX_UNREADABLE_FRACTION, InferredType, infer_column_type
from jobs.spec_inference.grouping import FileGroup
from jobs.spec_inference.naming import make_unique_name, quote_identifier
from schemas.errors import UserError
from schemas.reserved_names import INGESTION_COLUMNS
from schemas.tables import TableConfig

FILE_COLUMN = "_file"
SOURCE_ROW_COLUMN = "_row"  # In an exploded sample: the index of the row that each element came from.
_MAX_FILES = 6
_MAX_ROWS = 120_000
_SAMPLE_BYTES = 8 << 20
# The pattern of a time of day, and the suffix that completes it to h:mm:ss, by its smallest unit.
_TIME_OF_DAY_FORMATS = {"second": (r"\d\d?:\d\d:\d\d(\.\d+)?", ""), "minute": (r"\d\d?:\d\d", ":00")}
_NULLABLE_DTYPES = {pa.int32(): pd.Int64Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}


@dataclass
class TableSample:
    """The sampled rows of one table, with its draft entry in `tables`. Inference updates both in place."""

    name: str
    rows: pd.DataFrame
    """Includes `FILE_COLUMN`."""
    column_types: dict[str, str]
    """The type of each declared or added column of `rows`."""
    config: dict[str, Any]
    """The draft's `tables.NAME` section."""
    estimated_row_count: int
    """Of the entire table."""
    inferred_types: dict[str, InferredType] = field(default_factory=dict)
    exploded_item_column: str | None = None
    """Set if each raw row listed several items, and the sample was exploded to one row per item."""

    @property
    def list_columns(self) -> list[str]:
        return [name for name, column_type in self.column_types.items() if column_type.startswith("array")]

    @property
    def raw_rows(self) -> pd.DataFrame:
        """One row per row of the file, even if the sample is exploded."""
        return self.rows.drop_duplicates(SOURCE_ROW_COLUMN) if self.exploded_item_column else self.rows

    @property
    def has_header(self) -> bool:
        return self.config.get("header", True)

    def get_columns_of_type(self, *types: str) -> list[str]:
        return [name for name, column_type in self.column_types.items() if column_type in types]

    def find_column(self, reference: str) -> str | None:
        """Resolve `column` or `table.column`. Without an exact match, names are compared in normalized form."""
        if reference in self.column_types:
            return reference
        targets = {normalize_column_name(name) for name in (reference, reference.removeprefix(f"{self.name}."))}
        return next((name for name in self.column_types if normalize_column_name(name) in targets), None)

    def is_date_column(self, name: str) -> bool:
        """Whether every timestamp in the column is at midnight."""
        times = self.rows[name].dropna()
        return bool((times == times.dt.floor("D")).all())

    def is_row_counter(self, name: str) -> bool:
        """Whether the column increases by one with nearly every raw row."""
        values = self.raw_rows[name]
        is_long = self.column_types[name] == "long"
        return is_long and len(values) > 100 and (values.diff() == 1).sum() > 0.98 * len(values)

    def is_unique_key(self, key: list[str]) -> bool:
        """Whether the columns identify a row. A few nulls and a few entirely duplicated rows are tolerated."""
        distinct_rows = self.rows.drop_duplicates([name for name in self.column_types if name not in self.list_columns])
        has_few_nulls = self.rows[key].isna().any(axis=1).mean() < 0.005
        has_few_duplicate_rows = len(distinct_rows) > 0.9 * len(self.rows)
        return has_few_nulls and has_few_duplicate_rows and not distinct_rows[key].dropna().duplicated().any()

    def add_column(self, preferred_name: str, column_type: str, values: Any) -> str:
        """Add a column to `rows` and return its unique name. The caller must define it in `config`."""
        name = make_unique_name(preferred_name, [*self.column_types, *self.config["columns"]])
        self.rows[name], self.column_types[name] = values, column_type
        return name

    def derive_column(self, preferred_name: str, column_type: str, expression: str, values: Any) -> str:
        """Add a `derive` entry and return its name. `values` must be the result of `expression` on `rows`."""
        name = self.add_column(preferred_name, column_type, values)
        self.config.setdefault("derive", {})[name] = expression
        return name

    def undeclare_columns(self, *names: str) -> None:
        """Remove columns from `config`, so that future files do not need to have them."""
        for name in names:
            raw_name = self.config.get("explode", {}).pop(name, name)
            if self.has_header:
                self.config["columns"].pop(raw_name, None)
                self.config.get("time_format", {}).pop(raw_name, None)

    def declare_only_columns(self, *names: str) -> None:
        self.undeclare_columns(*(name for name in self.column_types if name not in names))


def sample_table(group: FileGroup, time_format: str | None) -> TableSample:
    """Sample evenly spaced files of `group`. Raises UserError with the reason if they are not a readable table."""
    nonempty_files = [file for file in group.files if file.size]
    file_indices = np.linspace(0, len(nonempty_files) - 1, min(len(nonempty_files), _MAX_FILES)).astype(int)
    group = replace(group, files=[nonempty_files[index] for index in file_indices])
    table = _make_untyped_config(group)
    schemas = resolve_file_schemas(group.name, table, group.files)
    batches = [batch for schema in schemas if (batch := _read_first_batch(schema, table))]
    if not batches:
        raise UserError("it has no rows")
    heads = [rows.slice(0, _MAX_ROWS // len(batches)) for rows, _ in batches]
    raw_columns = {
        name: _concat_arrays([head[name].combine_chunks() for head in heads]) for name in [*table.columns, FILE_COLUMN]
    }

    candidates = {name: infer_column_type(name, raw_columns[name], time_format) for name in table.columns}
    inferred_types = {name: inferred for name, inferred in candidates.items() if inferred}
    reader_options = ({} if table.header else {"header": False}) | _merge_reader_options(inferred_types)
    column_types = {name: inferred.column_type for name, inferred in inferred_types.items()}
    sample = TableSample(
        name=group.name,
        rows=_cast_rows(raw_columns, inferred_types),
        column_types=column_types,
        config={"path": group.path, **reader_options, "columns": dict(column_types)},
        estimated_row_count=sum(row_count for _, row_count in batches) * len(nonempty_files) // len(batches),
        inferred_types=inferred_types,
    )
    _combine_date_and_time_columns(sample)
    return sample


def _make_untyped_config(group: FileGroup) -> TableConfig:
    """Return a config that declares the columns common to all files of `group`, each as a string."""
    placeholder = TableConfig(path=group.path, columns={"": "string"})
    schemas = [schema for file in group.files if (schema := detect_format(group.name, placeholder, file)).field_names]
    if not schemas:
        raise UserError("it has no rows")
    first_file, field_names = schemas[0].file, schemas[0].field_names
    if schemas[0].format == "delimited" and _is_headerless(schemas[0]):
        columns = {f"c{index + 1}": "string" for index in range(len(field_names))}
        return TableConfig(path=group.path, columns=columns, header=False)

    names_by_file = [
        set(map(normalize_column_name, schema.field_names)) for schema in schemas if schema.format != "json"
    ]
    names = [name for name in field_names if all(normalize_column_name(name) in other for other in names_by_file)]
    if 2 * len(names) < len(field_names):
        raise UserError("its files have different columns")
    partition_columns = [
        name for name in first_file.partition_values if first_file.is_delta or f"{name}=" in first_file.name
    ]
    names += [name for name in partition_columns if name not in names]
    name_counts = Counter(filter(None, map(normalize_column_name, names)))
    unambiguous_names = [name for name in names if name_counts[normalize_column_name(name)] == 1]
    columns = {name: "string" for name in unambiguous_names if name.lower() not in INGESTION_COLUMNS}
    if not columns:
        raise UserError("it has no named columns")
    return TableConfig(path=group.path, columns=columns)


def _is_headerless(schema: FileSchema) -> bool:
    """Whether the first line contains numbers, or ids with the same pattern as those of the second line."""
    with open_raw_stream(schema.file, "utf-8") as stream:
        second_line = stream.read(HEAD_BYTES)[schema.data_offset :].decode(errors="replace").partition("\n")[0]
    first_patterns, second_patterns = (
        [re.sub(r"\d+", "0", value.strip()) for value in row]
        for row in (schema.field_names, second_line.split(schema.separator))
    )
    data_field_count = sum(
        bool(re.fullmatch(r"-?0(\.0)?", first)) or ("0" in first and first == second)
        for first, second in zip_longest(first_patterns, second_patterns, fillvalue="")
    )
    return data_field_count > 0.1 * len(schema.field_names)


def _read_first_batch(schema: FileSchema, table: TableConfig) -> tuple[pa.Table, int] | None:
    """Return the well-formed rows of a file's first batch and the file's estimated row count, or None if empty."""
    file = schema.file
    first_split = plan_splits(schema, table, file.size if schema.format == "parquet" else _SAMPLE_BYTES)[0]
    try:
        batch = next(read_raw_batches(first_split, table), None)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise UserError(f"{file.name} cannot be read: {error}") from None
    if not (batch and batch.row_count):
        return None
    columns = {name: batch.get_column(schema, name) for name in table.columns}
    rows = pa.table(columns | {FILE_COLUMN: pa.repeat(file.name, batch.row_count)})
    valid_rows = rows.filter(~np.isin(np.arange(batch.row_count), list(batch.row_errors)))
    if 2 * len(valid_rows) < batch.row_count:
        raise UserError(f"most rows of {file.name} are unreadable: {next(iter(batch.row_errors.values()))}")
    if schema.format == "parquet":
        return valid_rows, open_raw_parquet(file).metadata.num_rows
    bytes_read = SPLIT_BYTES // COMPRESSION_RATIO if file.is_gzipped else first_split.end
    return valid_rows, int(batch.row_count * max(1, file.size / bytes_read))


def _concat_arrays(arrays: list[pa.Array]) -> pa.Array:
    """Concatenate one column's arrays from several files. They are cast to strings if their types differ."""
    arrays = [array.dictionary_decode() if pa.types.is_dictionary(array.type) else array for array in arrays]
    if len({array.type for array in arrays}) > 1:
        arrays = [InferredType("string").cast_values(array).values for array in arrays]
    return pa.concat_arrays(arrays)


def _merge_reader_options(inferred_types: dict[str, InferredType]) -> dict[str, Any]:
    """Return the table's reader options.

    A table has one `decimal` and one `list_separator`. A column that conflicts with an earlier column's value is
    changed to a string in `inferred_types`.
    """
    options: dict[str, Any] = {}
    for name, inferred in inferred_types.items():
        for key, value in inferred.reader_options.items():
            if key == "time_format":
                options.setdefault(key, {})[name] = value
            elif options.setdefault(key, value) != value:
                inferred_types[name] = InferredType("string", inferred.reader_options)
    return options


def _cast_rows(raw_columns: dict[str, pa.Array], inferred_types: dict[str, InferredType]) -> pd.DataFrame:
    """Cast the columns, and drop the few rows that ingestion would reject as unreadable.

    A row of totals, for example, would otherwise make a binary label look like a count.
    """
    results = {name: inferred.cast_values(raw_columns[name]) for name, inferred in inferred_types.items()}
    rows = pa.table({name: result.values for name, result in results.items()} | {FILE_COLUMN: raw_columns[FILE_COLUMN]})
    is_readable = np.ones(len(rows), bool)
    for result in results.values():
        if len(result.unreadable_indices) <= MAX_UNREADABLE_FRACTION * len(rows):
            is_readable[result.unreadable_indices] = False
    return rows.filter(is_readable).to_pandas(types_mapper=_NULLABLE_DTYPES.get)


def _combine_date_and_time_columns(sample: TableSample) -> None:
    """Derive one timestamp from separate date and time-of-day columns, which spreadsheet exports often have."""
    date_columns = [name for name in sample.get_columns_of_type("timestamp") if sample.is_date_column(name)]
    if len(date_columns) != 1:
        return
    (date_column,) = date_columns
    for name in sample.get_columns_of_type("string"):
        strings = sample.rows[name].dropna()
        for unit, (pattern, suffix) in _TIME_OF_DAY_FORMATS.items():
            if len(strings) and strings[:1000].str.fullmatch(pattern).all():
                interval = f"try_cast({quote_identifier(name)} as interval hour to {unit})"
                times = sample.rows[date_column] + pd.to_timedelta(strings + suffix, errors="coerce")
                sample.derive_column("date time", "timestamp", f"{quote_identifier(date_column)} + {interval}", times)
                del sample.column_types[date_column], sample.column_types[name]
                return
