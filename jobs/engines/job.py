"""The interface of an engine: stages of parallel tasks that exchange Arrow tables.

A task function receives its partition's index and the blocks that earlier stages addressed to that partition. It yields
`ShuffleBlock`s for later stages. Any other object that it yields is a task result, which is returned to the driver.
Functions and results must be picklable with cloudpickle, and functions must be safe to run on several threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa


class ShuffleBlock(NamedTuple):
    """An Arrow table addressed to one partition of a stage. Tables with equal topics must have the same schema."""

    stage: str
    partition: int
    topic: Hashable
    table: pa.Table


class StageAbortedError(Exception):
    """A task raises this to discard its stage's outputs. The job can still run other stages."""


type Blocks = dict[Any, list[Callable[[], pa.Table]]]
"""The input of one task: for each topic, functions that each load one table."""
type TaskFunction = Callable[[int, Blocks], Iterable[object]]


class Job(ExitStack, ABC):
    """A sequence of stages. Use it as a context manager, which removes its blocks and broadcasts on exit."""

    parallelism: int
    """The number of tasks that run at once."""
    max_broadcast_bytes: int

    @abstractmethod
    def run_stage(self, stage: str, partition_count: int, function: TaskFunction) -> list[Any]:
        """Run `function` on each partition, even an empty one, and return the results. It consumes the stage's blocks.

        A UserError or StageAbortedError that a task raises is raised again here.
        """

    @abstractmethod
    def broadcast[Value](self, value: Value) -> Callable[[], Value]:
        """Return a function with which any task can get `value`, which it must not modify."""


def load_blocks(blocks: Blocks) -> dict[Any, pa.Table]:
    """Remove all of `blocks`, and return their tables concatenated by topic."""
    return {topic: pa.concat_tables([load() for load in blocks.pop(topic)]) for topic in list(blocks)}


def scatter_rows(stage: str, partition_ids: np.ndarray, topic: Hashable, table: pa.Table) -> Iterator[ShuffleBlock]:
    """Send row i of `table` to partition `partition_ids[i]`, which is a uint16."""
    row_counts = np.bincount(partition_ids)
    if (partition_ids[1:] < partition_ids[:-1]).any():
        # A single `take` reads each column once, which is more cache-friendly than one for each partition.
        table = table.combine_chunks().take(np.argsort(partition_ids, kind="stable"))
    offsets = np.cumsum(row_counts) - row_counts
    for partition in np.flatnonzero(row_counts).tolist():
        yield ShuffleBlock(stage, partition, topic, table.slice(offsets[partition], row_counts[partition]))


def serialize_table(table: pa.Table) -> pa.Buffer:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()


def deserialize_table(buffer: pa.Buffer | bytes) -> pa.Table:
    return pa.ipc.open_stream(buffer, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def read_spilled_table(path: str, offset: int, size: int) -> pa.Table:
    with pa.OSFile(path) as file:
        file.seek(offset)
        return deserialize_table(file.read_buffer(size))
