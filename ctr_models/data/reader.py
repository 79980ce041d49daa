"""Reading of one worker's shard of an epoch plan."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, groupby, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import to_int64
from ctr_models.common.ragged import compute_offsets
from ctr_models.data.epoch_plan import (
    BLOCK_ROWS,
    EpochPlan,
    PlannedBlock,
    RowGroupCounts,
    ShuffleBuffer,
    make_changed_file_error,
)
from ctr_models.data.petastorm_reader import read_petastorm_blocks
from ctr_models.data.row_filter import merge_column_names, open_parquet_stream
from schemas.manifest import LABEL_COLUMN, Manifest

# Yields the named columns of a row group in blocks of BLOCK_ROWS rows.
BlockReader = Callable[[RowGroupCounts, list[str]], Generator[pa.Table, None, None]]


def read_arrow_blocks(group: RowGroupCounts, columns: list[str]) -> Generator[pa.Table, None, None]:
    with open_parquet_stream(group.path) as parquet:
        yield from map(pa.table, parquet.iter_batches(BLOCK_ROWS, [group.index], columns, use_threads=False))


def get_block_reader(name: str) -> BlockReader:
    """Return the reader for a value of `train.reader`."""
    return read_arrow_blocks if name == "arrow" else read_petastorm_blocks


@dataclass(frozen=True)
class WorkerBatches:
    """One worker's rows of a shuffle buffer, sorted by step. Steps are numbered within the buffer."""

    buffer: ShuffleBuffer
    rows: pa.Table
    step_offsets: np.ndarray  # [buffer.step_count + 1], into `rows`
    first_step: int  # Nonzero when an epoch resumes inside this buffer.


class _BlockShard(NamedTuple):
    """The rows of a block that belong to one worker."""

    rows: pa.Table
    row_indices: np.ndarray  # Into `rows`.
    steps: np.ndarray  # The step of each element of `row_indices`.


@dataclass(frozen=True)
class EpochReader:
    """Reads `columns` and the label for the rows that an epoch plan assigns to `rank`."""

    manifest: Manifest
    columns: list[str]
    block_reader: BlockReader = read_arrow_blocks
    rank: int = 0
    world_size: int = 1
    thread_count: int = 1  # Each thread adds the memory of a row group's read buffers, and later of a column's copy.

    def read_buffers(self, plan: EpochPlan, start_step: int = 0) -> Iterator[WorkerBatches]:
        """Yield the buffers that contain the steps from `start_step`. Raise UserError if a file has changed."""
        filter_columns = plan.row_group_index.selection.get_required_columns(self.manifest)
        cursors = _RowGroupCursors(plan, self.block_reader, merge_column_names(self.columns, filter_columns))
        with closing(cursors), ThreadPoolExecutor(self.thread_count, "decode") as pool:
            for buffer in plan.buffers:
                if start_step < buffer.step_count:
                    yield self._assign_rows_to_steps(plan, buffer, cursors, max(start_step, 0), pool)
                start_step -= buffer.step_count

    def _assign_rows_to_steps(
        self,
        plan: EpochPlan,
        buffer: ShuffleBuffer,
        cursors: "_RowGroupCursors",
        first_step: int,
        pool: ThreadPoolExecutor,
    ) -> WorkerBatches:
        """Permute each block's rows, and assign all of the buffer's rows to its steps round-robin."""
        blocks = sorted(buffer.blocks)
        block_offsets = dict(zip(blocks, accumulate((block.row_count for block in blocks), initial=0), strict=False))
        slices = {block: buffer.get_worker_slice(block, self.rank, self.world_size) for block in blocks}
        # A worker without rows still reads one block, to get the schema.
        local_blocks = [block for block in blocks if slices[block].start < slices[block].stop] or blocks[-1:]

        def read_shard(block: PlannedBlock) -> _BlockShard:
            rng = np.random.default_rng([*plan.seed, block.group_index, block.block_index, 1])
            rows = cursors.read_block(block)
            row_indices = self._sample_rows(plan, block, rows, rng)
            permutation = rng.permutation(block.row_count)
            # Shard the permuted indices, not the row indices, so that each worker's batch size is nearly constant.
            is_local = (slices[block].start <= permutation) & (permutation < slices[block].stop)
            row_indices = row_indices[is_local]
            steps = (permutation[is_local] + block_offsets[block]) % buffer.step_count
            if 2 * len(row_indices) < len(rows):  # Release a block that is mostly unused.
                rows, row_indices = rows.take(row_indices), np.arange(len(row_indices))
            return _BlockShard(rows.select(merge_column_names(self.columns, [LABEL_COLUMN])), row_indices, steps)

        # Row groups are read in parallel, and the blocks of each one sequentially.
        groups = [list(group) for _, group in groupby(local_blocks, lambda block: block.group_index)]
        shards = [shard for group in pool.map(lambda group: list(map(read_shard, group)), groups) for shard in group]
        starts = accumulate((len(shard.rows) for shard in shards), initial=0)
        row_indices = np.concatenate([shard.row_indices + start for shard, start in zip(shards, starts, strict=False)])
        steps = np.concatenate([shard.steps for shard in shards]).astype(np.min_scalar_type(buffer.step_count))
        rows = _take_and_release(shards, row_indices[np.argsort(steps, kind="stable")], pool)
        return WorkerBatches(buffer, rows, compute_offsets(np.bincount(steps, minlength=buffer.step_count)), first_step)

    def _sample_rows(
        self, plan: EpochPlan, block: PlannedBlock, rows: pa.Table, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the sorted indices of a random sample of `rows` with the label counts that `block` specifies."""
        is_selected = plan.row_group_index.selection.compute_mask(self.manifest, rows)
        is_positive = to_int64(rows[LABEL_COLUMN]) > 0
        group, samples = plan.row_group_index.groups[block.group_index], []
        for has_label, expected_count, sample_size in (
            (is_positive, group.clicks[block.block_index], block.positive_count),
            (~is_positive, group.others[block.block_index], block.negative_count),
        ):
            indices = np.flatnonzero(is_selected & has_label)
            if len(indices) != expected_count:
                raise make_changed_file_error(group.path, len(indices), expected_count)
            samples.append(indices if sample_size == len(indices) else rng.choice(indices, sample_size, replace=False))
        return np.sort(np.concatenate(samples))


def _take_and_release(shards: list[_BlockShard], row_indices: np.ndarray, pool: ThreadPoolExecutor) -> pa.Table:
    """Gather `row_indices` from the concatenated `shards`, and clear that list.

    Each input column is released as soon as it is copied, so that the buffer is never in memory twice.
    """
    names = shards[0].rows.column_names
    columns = dict(zip(names, pa.concat_tables(shard.rows for shard in shards).columns, strict=True))
    shards.clear()
    gathered_columns = list(pool.map(lambda name: columns.pop(name).take(row_indices), names))
    pa.default_memory_pool().release_unused()
    return pa.table(gathered_columns, names)


class _RowGroupCursors:
    """Forward-only cursors over the open row groups. Each is closed after its last planned block."""

    def __init__(self, plan: EpochPlan, block_reader: BlockReader, columns: list[str]) -> None:
        self._groups, self._block_reader, self._columns = plan.row_group_index.groups, block_reader, columns
        self._last_block_indices = {
            block.group_index: block.block_index for buffer in plan.buffers for block in buffer.blocks
        }
        # By group index: the block iterator, and the index of its next block.
        self._cursors: dict[int, tuple[Generator[pa.Table, None, None], int]] = {}

    def read_block(self, block: PlannedBlock) -> pa.Table:
        group = self._groups[block.group_index]
        cursor = self._cursors.pop(block.group_index, None)
        blocks, next_index = cursor or (self._block_reader(group, self._columns), 0)
        rows = next(islice(blocks, block.block_index - next_index, None), None)
        if rows is None:
            raise make_changed_file_error(group.path, 0, block.row_count)
        if block.block_index == self._last_block_indices[block.group_index]:
            blocks.close()
        else:
            self._cursors[block.group_index] = (blocks, block.block_index + 1)
        return rows

    def close(self) -> None:
        for blocks, _ in self._cursors.values():
            blocks.close()
