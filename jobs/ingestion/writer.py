"""Writing a task's rows to Parquet files by source and day, and rejected rows in separate files."""

import uuid
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common import files
from ctr_models.common.ragged import find_group_starts
from jobs.ingestion.records import (
    MIN_TIME,
    REJECTED_ROWS_DIRECTORY,
    REJECTION_COLUMNS,
    UNREADABLE,
    IngestedFile,
    PartialDaySummary,
    SourceRows,
)
from jobs.kernels.keys import encode_keys

# These follow the stored columns in the writer's input. `_hash` is the hash of an accepted row's content, or of a
# rejected row's time-join key.
BOOKKEEPING_COLUMNS = ["_source", "_row", "_hash", *REJECTION_COLUMNS, "_is_click"]
_MAX_CHUNK_BYTES = 128 << 20
_WRITE_BATCH_ROWS = 16_384  # Encoding is about a tenth faster than with the default of 1,024.


class WriteResult(SourceRows):
    """The rows written for one source, with the counts that `check_rejected_rows` needs. The counts are not stored."""

    end_row: int = 0
    """The maximum `_row` plus 1."""
    unreadable_counts_by_day: dict[int, int] = {}
    click_count: int = 0
    unreadable_click_count: int = 0
    unreadable_label_count: int = 0
    """The number of unreadable rows whose label is null."""

    def merge_result(self, other: WriteResult) -> None:
        self.merge(other)
        self.end_row = max(self.end_row, other.end_row)
        self.unreadable_counts_by_day = Counter(self.unreadable_counts_by_day) + Counter(other.unreadable_counts_by_day)
        self.click_count += other.click_count
        self.unreadable_click_count += other.unreadable_click_count
        self.unreadable_label_count += other.unreadable_label_count


@dataclass(frozen=True)
class PartitionWriter:
    """Writes the tables of one task, which have the columns of `schema` and then `BOOKKEEPING_COLUMNS`.

    It yields pairs of a source's index and a `WriteResult`.
    """

    table_path: str
    version_directory: str
    """The directory of the new files, relative to the table."""
    schema: pa.Schema
    source_names: list[str]
    """Indexed by `_source`."""
    is_partitioned: bool
    unique_key: list[str]

    def __call__(self, tables: Iterator[pa.Table]) -> Iterator[tuple[int, WriteResult]]:
        for chunk in _collect_chunks(tables):
            for source_index, rows in _group_rows(chunk, "_source"):
                yield source_index, self._write_source_rows(rows, self.source_names[source_index])

    def _write_source_rows(self, rows: pa.Table, source_name: str) -> WriteResult:
        result = WriteResult(end_row=pc.max(rows["_row"]).as_py() + 1)
        if rows["_reason"].null_count < len(rows):
            self._count_unreadable_rows(rows, result)
            result.merge(self._write_rejected_rows(rows.filter(rows["_reason"].is_valid()), source_name))
            rows = rows.filter(rows["_reason"].is_null())
        if not len(rows):
            return result
        result.click_count = _count_clicks(rows["_is_click"])
        if self.unique_key:
            result.key_spans.append(_compute_key_range(rows.select(self.unique_key)))
        if "_day" in self.schema.names:
            for day, day_rows in _group_rows(rows.select([*self.schema.names, "_hash"]), "_day"):
                result.days.append(_summarize_day(day_rows, day))
                if self.is_partitioned:
                    result.files.append(self._write_data_file(day_rows, day))
        if not self.is_partitioned:
            result.files.append(self._write_data_file(rows, None))
        return result

    def _count_unreadable_rows(self, rows: pa.Table, result: WriteResult) -> None:
        is_unreadable = pc.equal(rows["_reason"], UNREADABLE).fill_null(False)
        click_flags = rows["_is_click"].filter(is_unreadable)
        result.unreadable_click_count = _count_clicks(click_flags)
        result.unreadable_label_count = click_flags.null_count
        if self.is_partitioned:
            # A row without a readable time is counted on the day of the adjacent rows in its file.
            days = pc.if_else(pc.equal(rows["_at"], MIN_TIME), None, rows["_day"]).combine_chunks()
            days = pc.fill_null_backward(pc.fill_null_forward(days)).filter(is_unreadable).drop_null()
            result.unreadable_counts_by_day = Counter(days.to_pylist())

    def _write_data_file(self, rows: pa.Table, day: int | None) -> IngestedFile:
        prefix = "" if day is None else f"day{day}-"
        path = f"{self.version_directory}/{prefix}{uuid.uuid4().hex}.parquet"
        stored_rows = rows.select(self.schema.names).cast(self.schema)
        string_columns = [field.name for field in self.schema if field.type == pa.string()]
        options = {"use_dictionary": string_columns, "write_batch_size": _WRITE_BATCH_ROWS}
        size = files.write_parquet(f"{self.table_path}/{path}", stored_rows, **options)
        return IngestedFile(path=path, size=size, rows=len(rows), day=day)

    def _write_rejected_rows(self, rows: pa.Table, source_name: str) -> SourceRows:
        path = f"{REJECTED_ROWS_DIRECTORY}/{self.version_directory}/{uuid.uuid4().hex}.parquet"
        column_names = {"_text": "text", "_reason": "reason", "_detail": "detail", "_hash": "key"}
        rows = rows.select(list(column_names)).rename_columns(column_names)
        files.write_parquet(f"{self.table_path}/{path}", rows.add_column(0, "file", pa.repeat(source_name, len(rows))))
        counts = {entry["values"]: entry["counts"] for entry in pc.value_counts(rows["reason"]).to_pylist()}
        examples = {}
        for reason in counts:
            (row,) = rows.slice(pc.index(rows["reason"], reason).as_py(), 1).to_pylist()
            examples[reason] = row["detail"] + (f". The row: {row['text'][:200]!r}" if row["text"] else "")
        return SourceRows(set_aside=counts, set_aside_files=[path], examples=examples)


def _collect_chunks(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Concatenate `tables` into chunks of about `_MAX_CHUNK_BYTES`, which bounds a task's memory."""
    buffered_tables, buffered_bytes = [], 0
    for table in filter(len, tables):
        buffered_tables.append(table)
        buffered_bytes += table.nbytes
        if buffered_bytes >= _MAX_CHUNK_BYTES:
            yield pa.concat_tables(buffered_tables)
            buffered_tables, buffered_bytes = [], 0
    if buffered_tables:
        yield pa.concat_tables(buffered_tables)


def _group_rows(rows: pa.Table, column_name: str) -> Iterator[tuple[int, pa.Table]]:
    """Yield each value of an integer column, in ascending order, with its rows in their input order."""
    groups: dict[int, list[pa.RecordBatch]] = {}
    # Sorting each batch separately avoids concatenating the columns, and has fewer cache misses.
    for batch in filter(len, rows.to_batches()):
        values = batch[column_name].to_numpy()
        if (values[1:] < values[:-1]).any():
            offsets = values.astype(np.int64) - values.min()
            # NumPy uses a radix sort for integers of up to 16 bits.
            order = np.argsort(offsets.astype(np.min_scalar_type(offsets.max())), kind="stable")
            batch, values = pc.take(batch, order, boundscheck=False), values[order]
        for start, end in pairwise([*find_group_starts(values), len(values)]):
            groups.setdefault(int(values[start]), []).append(batch.slice(start, end - start))
    for value in sorted(groups):
        yield value, pa.Table.from_batches(groups.pop(value))


def _count_clicks(click_flags: pa.ChunkedArray) -> int:
    return pc.sum(pc.equal(click_flags, pa.scalar(1, click_flags.type)), min_count=0).as_py()


def _summarize_day(rows: pa.Table, day: int) -> PartialDaySummary:
    times = pc.min_max(rows["_at"]).as_py()
    hash_sum = int(rows["_hash"].to_numpy().view(np.uint64).sum())
    return PartialDaySummary(day=day, rows=len(rows), hash_sum=hash_sum, first=times["min"], last=times["max"])


def _compute_key_range(keys: pa.Table) -> tuple | None:
    """Return the minimum and maximum of the first key column, or None if a key repeats or has a nested type."""
    if any(pa.types.is_nested(column_type) for column_type in keys.schema.types):
        return None
    codes = np.sort(encode_keys(keys.columns, null_safe=any(column.null_count for column in keys.columns)))
    if (codes[1:] == codes[:-1]).any():
        return None
    first_column = keys[0] if pa.types.is_integer(keys[0].type) else keys[0].cast(pa.string())
    return tuple(pc.min_max(first_column).as_py().values())
