"""A sort-based GROUP BY and SUM in bounded memory. NumPy sorts the rows while they fit, and DuckDB once they spill."""

import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from ctr_models.common.ragged import find_group_starts

ColumnArrays = dict[str, np.ndarray]

MAX_BUFFERED_ROWS = 1_000_000
DUCKDB_MEMORY_LIMIT = "256MB"


def open_temporary_file(owner: object) -> BinaryIO:
    """Open an anonymous file, which even a killed process cannot leave behind. It is closed with `owner`."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


class ExternalAggregator:
    """Sums the columns other than `keys` over rows with equal keys. Each sum keeps its column's dtype.

    Iteration yields batches in key order, with each key once. It can be repeated, also after further `add_batch` calls.
    """

    def __init__(self, *keys: str) -> None:
        self._keys = keys
        self._buffer: list[ColumnArrays] = []
        self._buffered_row_count = 0
        self._spill_file: BinaryIO | None = None  # The input rows, as an Arrow stream.
        self._disk_result: pa.RecordBatchFileReader | None = None
        self._is_aggregated = True

    def add_batch(self, columns: ColumnArrays) -> None:
        if row_count := len(columns[self._keys[0]]):
            self._buffer.append(columns)
            self._buffered_row_count += row_count
            self._is_aggregated = False
        if self._buffered_row_count >= MAX_BUFFERED_ROWS:
            self._spill()

    def __iter__(self) -> Iterator[ColumnArrays]:
        if not self._is_aggregated:
            if self._spill_file:
                self._spill()
                self._disk_result = self._aggregate_on_disk(self._spill_file)
            else:
                self._buffer = [self._sum_sorted(_sort_in_memory(_concatenate(self._buffer), self._keys))]
            self._is_aggregated = True
        if reader := self._disk_result:
            return (_to_numpy(reader.get_batch(index)) for index in range(reader.num_record_batches))
        return iter(self._buffer)

    def _spill(self) -> None:
        for batch in map(pa.record_batch, self._buffer):
            if self._spill_file is None:
                self._spill_file = open_temporary_file(self)
                self._spill_file.write(batch.schema.serialize())
            self._spill_file.write(batch.serialize())
        self._buffer, self._buffered_row_count = [], 0

    def _aggregate_on_disk(self, spill_file: BinaryIO) -> pa.RecordBatchFileReader:
        """Write the result to a second file, so that DuckDB runs once and releases its memory before it is read."""
        spill_file.seek(0)
        rows, result_file = pa.ipc.open_stream(spill_file), open_temporary_file(self)
        with pa.ipc.new_file(result_file, rows.schema) as writer:
            last_group = pa.RecordBatch.from_pylist([], rows.schema)  # It may continue in the next batch.
            for batch in _sort_on_disk(rows, self._keys):
                sums = pa.record_batch(self._sum_sorted(_concatenate([_to_numpy(last_group), _to_numpy(batch)])))
                if len(sums) > 1:
                    writer.write_batch(sums[:-1])
                last_group = sums[-1:]
            writer.write_batch(last_group)
        return pa.ipc.open_file(result_file)

    def _sum_sorted(self, columns: ColumnArrays) -> ColumnArrays:
        starts = find_group_starts(*(columns[key] for key in self._keys))
        if len(starts) == len(columns[self._keys[0]]):
            return columns
        return {
            name: column[starts] if name in self._keys else np.add.reduceat(column, starts, dtype=column.dtype)
            for name, column in columns.items()
        }


def _sort_in_memory(columns: ColumnArrays, keys: Sequence[str]) -> ColumnArrays:
    # Faster than np.lexsort, because the first pass need not be stable.
    order = np.argsort(columns[keys[-1]])
    for key in reversed(keys[:-1]):
        order = order[np.argsort(columns[key][order], kind="stable")]
    return {name: column[order] for name, column in columns.items()}


def _sort_on_disk(rows: pa.RecordBatchReader, keys: Sequence[str]) -> Iterator[pa.RecordBatch]:
    import duckdb  # Machines that only train need not have it.

    # With one thread the order of equal keys is reproducible, and so are floating-point sums.
    with (
        tempfile.TemporaryDirectory() as directory,
        duckdb.connect(config={"memory_limit": DUCKDB_MEMORY_LIMIT, "temp_directory": directory, "threads": 1}) as db,
    ):
        db.execute("SET enable_progress_bar = false")  # It prints to stdout, which is reserved for `--json` output.
        order = ", ".join(f'"{key}"' for key in keys)
        yield from db.from_arrow(rows).order(order).to_arrow_reader(MAX_BUFFERED_ROWS // 4)


def _concatenate(batches: Sequence[ColumnArrays]) -> ColumnArrays:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _to_numpy(batch: pa.RecordBatch) -> ColumnArrays:
    return {name: batch[name].to_numpy() for name in batch.column_names}
