"""Relations over tasks and over Parquet files."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from ctr_models.common import files
from jobs.engines.job import Job
from jobs.engines.relation import CHUNK_ROWS, Consumer, Relation, choose_partition_count, concatenate_small_tables
from jobs.engines.selection import open_job


class ParquetInput(NamedTuple):
    location: str
    row_count: int
    constants: Mapping[str, object] = {}
    """The values of columns that are not stored in the file."""


def run_tasks[Task, Result](function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """Return `function(task)` for each task, computed in parallel."""
    if not tasks:
        return []
    with open_job() as job:
        results = dict(job.run_stage("tasks", len(tasks), lambda index, _: [(index, function(tasks[index]))]))
    return [results[index] for index in range(len(tasks))]


def scan_tasks[Task](
    schema: pa.Schema, row_count: int, read: Callable[[Task], Iterable[pa.Table]], tasks: Sequence[Task]
) -> Relation:
    """Return the rows that `read` yields for each of `tasks`. `row_count` is an estimate."""

    def run(job: Job, consume: Consumer) -> list[Any]:
        if not tasks:
            return []
        return job.run_stage("scan", len(tasks), lambda index, _: consume(concatenate_small_tables(read(tasks[index]))))

    return Relation(schema, row_count, run)


def scan_table(table: pa.Table) -> Relation:
    """Return a relation over a small `table`."""
    return scan_tasks(table.schema, len(table), lambda rows: [rows], [table])


def scan_parquet(schema: pa.Schema, inputs: Sequence[ParquetInput]) -> Relation:
    """Read the columns of `schema` from exactly these files. A column that a file lacks is null."""
    row_count = sum(file.row_count for file in inputs)

    def read_files(task: list[ParquetInput]) -> Iterator[pa.Table]:
        return chain.from_iterable(map(partial(_read_file, schema), task))

    def run(job: Job, consume: Consumer) -> list[Any]:
        task_count, preceding_rows = choose_partition_count(row_count, job.parallelism), 0
        tasks: dict[int, list[ParquetInput]] = {}
        for file in inputs:
            midpoint = preceding_rows + file.row_count // 2
            tasks.setdefault(midpoint * task_count // (row_count + 1), []).append(file)
            preceding_rows += file.row_count
        return scan_tasks(schema, row_count, read_files, list(tasks.values())).run(job, consume)

    return Relation(schema, row_count, run)


def materialize_rows(rows: Relation, directory: str) -> Relation:
    """Write `rows` to Parquet files in `directory`, which the caller removes, and return a relation over those."""
    return scan_parquet(rows.schema, write_rows(rows, directory))


def write_rows(rows: Relation, directory: str) -> list[ParquetInput]:
    """Write `rows` to new Parquet files in `directory`."""

    def write_tables(tables: Iterator[pa.Table]) -> Iterator[ParquetInput]:
        for table in filter(len, tables):
            location = f"{directory}/{uuid.uuid4().hex}.parquet"
            files.write_parquet(location, table, use_dictionary=False, write_statistics=False)
            yield ParquetInput(location, len(table))

    return rows.execute(write_tables)


def _read_file(schema: pa.Schema, file: ParquetInput) -> Iterator[pa.Table]:
    with files.open_parquet(file.location) as parquet:
        # Arrow reads a dot in a name as a path, so a file may return more columns than were requested.
        stored_names = set(parquet.schema_arrow.names) - file.constants.keys()
        names = [name for name in schema.names if name in stored_names]
        for batch in parquet.iter_batches(CHUNK_ROWS, columns=names, use_threads=False):
            columns = [
                batch[field.name]
                if field.name in stored_names
                else pa.repeat(pa.scalar(file.constants.get(field.name), field.type), len(batch))
                for field in schema
            ]
            yield pa.table(columns, schema=schema)
