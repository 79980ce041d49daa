"""A lazy plan that produces Arrow tables. Building one reads nothing, and each execution computes it again."""

import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ctr_models.common.hashing import hash_splitmix64
from jobs.engines.embedded import EmbeddedJob
from jobs.engines.job import Blocks, Job, ShuffleBlock, load_blocks, scatter_rows
from jobs.engines.selection import open_job
from jobs.kernels.keys import encode_keys

# A task holds its partition in memory. Skewed keys can exceed this target.
MAX_PARTITION_ROWS = 400_000
_MIN_PARTITION_ROWS = 10_000
# Smaller tables are concatenated up to this size, to amortize the cost of each call and block.
CHUNK_ROWS = 200_000

type Consumer = Callable[[Iterator[pa.Table]], Iterable[object]]
"""Receives the tables of one task, and yields blocks and results as a task function does."""


@dataclass(frozen=True)
class Relation:
    """Consecutive functions run in one task, so rows stay in Arrow format from the scan to the consumer.

    The functions are sent to the tasks, so they must not refer to a relation or a job. They are also called on an empty
    table, to infer the schema.
    """

    schema: pa.Schema
    row_count: int
    """An estimate, usually an upper bound. It determines the number of partitions."""
    run: Callable[[Job, Consumer], list[Any]]
    """Computes the rows in a job, passes each task's tables to the consumer, and returns the task results."""
    needs_spark: bool = False

    def map(self, function: Callable[[pa.Table], pa.Table]) -> Relation:
        """Apply `function` to chunks of the rows. It may drop rows."""

        def run(job: Job, consume: Consumer) -> list[Any]:
            return self.run(job, lambda tables: consume(map(function, tables)))

        return replace(self, schema=function(self.schema.empty_table()).schema, run=run)

    def select(self, names: Iterable[str]) -> Relation:
        selected_names = list(names)
        return self.map(lambda rows: rows.select(selected_names))

    def filter(self, condition: Callable[[pa.Table], Any]) -> Relation:
        """Keep the rows for which `condition` returns true, in an Arrow or NumPy array."""
        return self.map(lambda rows: rows.filter(condition(rows)))

    def union(self, other: Relation) -> Relation:
        """Append the rows of `other`, which has the same columns in any order."""
        schema = self.schema
        aligned = other.map(lambda rows: rows.select(schema.names).cast(schema))

        def run(job: Job, consume: Consumer) -> list[Any]:
            return self.run(job, consume) + aligned.run(job, consume)

        return Relation(schema, self.row_count + other.row_count, run, self.needs_spark or other.needs_spark)

    def map_groups(self, key: Sequence[str], function: Callable[[pa.Table], pa.Table]) -> Relation:
        """Shuffle by the `key` columns, and apply `function` to each partition. It has all rows of each of its keys."""

        def run(job: Job, consume: Consumer) -> list[Any]:
            stage, partition_count = create_stage_name(), choose_partition_count(self.row_count, job.parallelism)

            def run_task(_: int, blocks: Blocks) -> Iterable[object]:
                return consume(map(function, load_blocks(blocks).values()))

            self.shuffle(job, stage, partition_count, "rows", lambda rows: encode_keys(rows.select(key).columns))
            return job.run_stage(stage, partition_count, run_task)

        return replace(self, schema=function(self.schema.empty_table()).schema, run=run)

    def shuffle(
        self, job: Job, stage: str, partition_count: int, topic: str, get_codes: Callable[[pa.Table], np.ndarray]
    ) -> None:
        """Send the rows to `stage`, so that those with equal integer codes reach the same partition."""

        def scatter_tables(tables: Iterator[pa.Table]) -> Iterator[ShuffleBlock]:
            for rows in tables:
                partition_ids = hash_splitmix64(get_codes(rows)) % np.uint64(partition_count)
                yield from scatter_rows(stage, partition_ids.astype(np.uint16), topic, rows)

        self.run(job, scatter_tables)

    def execute(self, consume: Consumer) -> list[Any]:
        """Run the plan in a job of its own, and return what `consume` yields in each task."""
        with open_job(self.needs_spark) as job:
            return self.run(job, consume)

    def collect(self) -> pa.Table:
        """Return all rows, which must fit in the driver's memory."""
        return pa.concat_tables([self.schema.empty_table(), *self.execute(lambda tables: filter(len, tables))])

    def collect_on_driver(self) -> pa.Table:
        """Return the rows of a tiny relation, without a Spark job unless one of its expressions needs Spark."""
        with open_job(needs_spark=True) if self.needs_spark else EmbeddedJob() as job:
            return pa.concat_tables([self.schema.empty_table(), *self.run(job, list)])


def create_stage_name() -> str:
    return uuid.uuid4().hex


def choose_partition_count(row_count: int, parallelism: int) -> int:
    """Return a multiple of `parallelism`, or fewer if the partitions would be too small to justify a task."""
    tasks_per_slot = math.ceil(row_count / (MAX_PARTITION_ROWS * parallelism))
    return max(1, min(tasks_per_slot * parallelism, math.ceil(row_count / _MIN_PARTITION_ROWS)))


def concatenate_small_tables(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Concatenate consecutive `tables` until they have `CHUNK_ROWS` rows."""
    buffered: list[pa.Table] = []
    for table in tables:
        buffered.append(table)
        if sum(map(len, buffered)) >= CHUNK_ROWS:
            chunk, buffered = pa.concat_tables(buffered).combine_chunks(), []
            yield chunk
    if buffered:
        yield pa.concat_tables(buffered).combine_chunks()
