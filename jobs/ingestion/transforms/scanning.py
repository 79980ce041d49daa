"""Scanning raw files into a relation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from jobs.engines.relation import CHUNK_ROWS, Relation
from jobs.engines.scans import run_tasks, scan_tasks
from jobs.engines.selection import get_parallelism
from jobs.ingestion.formats.detection import FileSchema
from jobs.ingestion.formats.parsing import count_rows, get_parsed_schema, parse_split
from jobs.ingestion.formats.readers import COMPRESSION_RATIO, SPLIT_BYTES, InputSplit, plan_splits
from jobs.ingestion.table_plans import TablePlan
from schemas.tables import TableConfig

# Tasks are few enough to write large files, and enough to use every core.
_MIN_TASK_BYTES, _MAX_TASK_BYTES = 8 << 20, 256 << 20
# Each stripe decompresses its entire file, so more stripes would gain little.
_MAX_STRIPE_COUNT = 8
_ESTIMATED_FIELD_BYTES = 4


def scan_raw_files(
    table_plan: TablePlan, file_schemas: Sequence[FileSchema], first_rows: Sequence[int | None] = (), next_row: int = 0
) -> tuple[Relation, list[int]]:
    """Parse the files of `file_schemas` in parallel.

    If the table has row numbers, a file's `_row` starts at its entry in `first_rows`. A file without an entry continues
    after all earlier files, and not before `next_row`.

    Returns:
        The rows, and the first `_row` of each file. The columns are those of `get_parsed_schema`, `_source` (the
        file's index in `file_schemas`) and, if the table has `derive` entries, `_file`.
    """
    table = table_plan.table
    splits_by_file = [plan_splits(file_schema, table) for file_schema in file_schemas]
    all_splits = [split for splits in splits_by_file for split in splits]
    # No row number depends on the row count of the last split.
    row_counts = iter(
        run_tasks(partial(count_rows, table=table), all_splits[:-1] if table_plan.has_row_numbers else [])
    )
    first_rows = first_rows or [None] * len(file_schemas)
    numbered_splits, assigned_first_rows = [], []
    for source_index, (splits, first_row) in enumerate(zip(splits_by_file, first_rows, strict=True)):
        row_number = next_row if first_row is None else first_row
        assigned_first_rows.append(row_number)
        for split in splits:
            numbered_splits.append(replace(split, source_index=source_index, first_row=row_number))
            row_number += next(row_counts, 0)
        next_row = max(next_row, row_number)
    total_bytes = sum(map(_estimate_text_bytes, all_splits))
    bytes_per_core = total_bytes // get_parallelism()
    stripes = [stripe for split in numbered_splits for stripe in _stripe_split(split, table_plan, bytes_per_core)]
    tasks = _group_into_tasks(stripes, min(max(bytes_per_core, _MIN_TASK_BYTES), _MAX_TASK_BYTES))
    schema = get_parsed_schema(table).append(pa.field("_source", pa.int32()))
    schema = schema.append(pa.field("_file", pa.string())) if table.derive else schema
    row_count = total_bytes // (_ESTIMATED_FIELD_BYTES * len(table.columns))
    return scan_tasks(schema, row_count, partial(_scan_splits, table, schema), tasks), assigned_first_rows


def _scan_splits(table: TableConfig, schema: pa.Schema, splits: list[InputSplit]) -> Iterator[pa.Table]:
    for split in splits:
        source_and_file = [pa.scalar(split.source_index, pa.int32()), pa.scalar(split.schema.file.name)]
        constants = source_and_file if table.derive else source_and_file[:1]
        for batch in parse_split(split, table):
            # A remainder of fewer than `CHUNK_ROWS` rows would be copied into the next chunk.
            for start, end in pairwise(np.linspace(0, len(batch), max(1, len(batch) // CHUNK_ROWS) + 1, dtype=int)):
                rows = batch.slice(start, end - start)
                yield pa.table([*rows.columns, *(pa.repeat(value, len(rows)) for value in constants)], schema=schema)


def _estimate_text_bytes(split: InputSplit) -> int:
    is_compressed = split.schema.file.is_gzipped or split.schema.format == "parquet"
    return (split.end - split.start) * (COMPRESSION_RATIO if is_compressed else 1) // split.stripe_count


def _stripe_split(split: InputSplit, table_plan: TablePlan, bytes_per_core: int) -> list[InputSplit]:
    """Divide a text file that is not seekable among several tasks, if one task would leave cores idle."""
    if split.schema.format == "parquet":
        return [split]
    stripe_count = min(max(_estimate_text_bytes(split) // max(bytes_per_core, SPLIT_BYTES), 1), _MAX_STRIPE_COUNT)
    split = replace(split, stripe_count=stripe_count, needs_row_numbers=table_plan.has_row_numbers)
    return [replace(split, stripe_index=index) for index in range(stripe_count)]


def _group_into_tasks(splits: list[InputSplit], task_bytes: int) -> list[list[InputSplit]]:
    """Group adjacent splits into tasks of about `task_bytes` of text."""
    sizes = np.array([_estimate_text_bytes(split) for split in splits], np.int64)
    tasks: dict[int, list[InputSplit]] = {}
    for split, midpoint in zip(splits, np.cumsum(sizes) - sizes // 2, strict=True):
        tasks.setdefault(midpoint // task_bytes, []).append(split)
    return list(tasks.values())
