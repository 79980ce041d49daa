"""The assignment of rows to the steps of an epoch, computed from only the label counts and for any world size.

Row groups are shuffled and partitioned into *cohorts*, whose members are read concurrently. A cohort's blocks of
BLOCK_ROWS rows are interleaved and divided into *shuffle buffers*, and a buffer's rows are randomly assigned to its
steps. Every batch thus mixes many days and users, while only the current and the next buffer are in memory.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from ctr_models.common.columns import to_int64
from ctr_models.data.row_filter import RowFilter, open_parquet_stream
from schemas.errors import UserError
from schemas.manifest import LABEL_COLUMN, Manifest

BLOCK_ROWS = 8_192
_BUFFER_ROWS = 262_144
_BUFFER_SLACK = 0.5  # A cohort gets an additional buffer only for an excess above this fraction of a buffer.
_ROW_GROUPS_PER_COHORT = 8
_UNMIXED_BUFFER_STEPS = 16


class RowGroupCounts(BaseModel):
    """The label counts of the selected rows of one Parquet row group. Its fields are stored in prepared.json."""

    path: str
    index: int  # The row group's index in the file.
    clicks: list[int]  # The number of positives in each block.
    others: list[int]  # The number of negatives in each block.


class RowGroupIndex(BaseModel):
    """The row groups in which the filter `selection` selects any rows. Its fields are stored in prepared.json."""

    selection: RowFilter
    groups: list[RowGroupCounts]

    @classmethod
    def build(cls, manifest: Manifest, row_filter: RowFilter) -> Self:
        """Scan the labels. Raise UserError if a file is missing, or its row count differs from the manifest's."""
        groups, columns = [], row_filter.get_required_columns(manifest)
        for file in row_filter.get_files(manifest):
            with open_parquet_stream(file.path) as parquet:
                if parquet.metadata.num_rows != file.rows:
                    raise make_changed_file_error(file.path, parquet.metadata.num_rows, file.rows)
                for index in range(parquet.num_row_groups):
                    group = RowGroupCounts(path=file.path, index=index, clicks=[], others=[])
                    for block in map(pa.table, parquet.iter_batches(BLOCK_ROWS, [index], columns)):
                        labels = to_int64(block[LABEL_COLUMN])[row_filter.compute_mask(manifest, block)]
                        group.clicks.append(int(labels.sum()))
                        group.others.append(len(labels) - group.clicks[-1])
                    groups.append(group)
        return cls(selection=row_filter, groups=[group for group in groups if any(group.clicks) or any(group.others)])

    @property
    def click_count(self) -> int:
        return sum(sum(group.clicks) for group in self.groups)

    @property
    def row_count(self) -> int:
        return self.click_count + sum(sum(group.others) for group in self.groups)

    def get_sampled_row_count(self, negative_rate: float) -> float:
        """Return the expected number of rows after the negatives are sampled at `negative_rate`."""
        return self.click_count + (self.row_count - self.click_count) * negative_rate


def make_changed_file_error(path: str, actual_count: int, expected_count: int) -> UserError:
    return UserError(
        f"{path} returned {actual_count:,} rows where {expected_count:,} were expected, so it has changed since the "
        "table was written. Delete that feature table and run `clickmill features` again."
    )


class PlannedBlock(NamedTuple):
    """A block of a row group, with its label counts after downsampling."""

    group_index: int  # Into `RowGroupIndex.groups`.
    block_index: int  # Within the row group.
    positive_count: int
    negative_count: int

    @property
    def row_count(self) -> int:
        return self.positive_count + self.negative_count


@dataclass(frozen=True)
class ShuffleBuffer:
    """Blocks whose rows are shuffled together into `step_count` steps."""

    blocks: list[PlannedBlock]
    # The cohort's row groups as consecutive subintervals of [0, 1], by group index. Rank r of n reads the interval
    # [r / n, (r + 1) / n], so that work is balanced and only a row group that crosses a boundary is decoded twice.
    group_spans: dict[int, tuple[float, float]]
    row_count: int
    step_count: int

    def get_global_batch_size(self, step: int) -> int:
        """Return the row count of the buffer's `step`, summed over all workers."""
        return self.row_count // self.step_count + (step < self.row_count % self.step_count)

    def get_worker_slice(self, block: PlannedBlock, rank: int, world_size: int) -> slice:
        """Return the slice of the block's shuffled rows that belongs to `rank`."""
        low, high = self.group_spans[block.group_index]
        start, end = (np.clip((edge / world_size - low) / (high - low), 0, 1) for edge in (rank, rank + 1))
        return slice(round(start * block.row_count), round(end * block.row_count))


class EpochPlan:
    """The shuffle buffers of one epoch.

    Args:
        row_group_index: The rows to read.
        batch_size: The maximum global batch size.
        seed: Determines the sampled rows and their order.
        positive_rate: The fraction of positives to sample.
        negative_rate: The fraction of negatives to sample.
        mix_row_groups: False for evaluation, which needs no thorough shuffle and so uses small buffers.
    """

    def __init__(
        self,
        row_group_index: RowGroupIndex,
        batch_size: int,
        seed: tuple[int, ...],
        positive_rate: float = 1,
        negative_rate: float = 1,
        mix_row_groups: bool = True,
    ) -> None:
        self.row_group_index, self.seed = row_group_index, seed
        rng = np.random.default_rng(seed)
        groups = _downsample_blocks(row_group_index, positive_rate, negative_rate, rng)
        self.row_count = sum(block.row_count for blocks in groups for block in blocks)
        buffer_rows = max(_BUFFER_ROWS, 8 * batch_size) if mix_row_groups else _UNMIXED_BUFFER_STEPS * batch_size
        groups_per_cohort = _ROW_GROUPS_PER_COHORT if mix_row_groups else 1
        cohort_count = max(1, min(len(groups) // groups_per_cohort, math.ceil(self.row_count / buffer_rows)))
        self.buffers = [
            buffer
            for cohort in np.array_split(rng.permutation(len(groups)), cohort_count)
            for buffer in _plan_buffers([groups[index] for index in cohort], buffer_rows, batch_size)
        ]
        self.step_count = sum(buffer.step_count for buffer in self.buffers)


def _downsample_blocks(
    row_group_index: RowGroupIndex, positive_rate: float, negative_rate: float, rng: np.random.Generator
) -> list[list[PlannedBlock]]:
    """Return the non-empty blocks of each row group. Stochastic rounding of the counts keeps the rates unbiased."""
    groups = []
    for group_index, group in enumerate(row_group_index.groups):
        expected_counts = np.array([group.clicks, group.others]).T * (positive_rate, negative_rate)
        is_rounded_up = rng.random(expected_counts.shape) < expected_counts % 1
        block_counts = enumerate((expected_counts.astype(np.int64) + is_rounded_up).tolist())
        groups.append([PlannedBlock(group_index, index, *counts) for index, counts in block_counts if any(counts)])
    return [blocks for blocks in groups if blocks]


def _plan_buffers(cohort: list[list[PlannedBlock]], buffer_rows: int, batch_size: int) -> Iterator[ShuffleBuffer]:
    """Interleave the blocks of the row groups in `cohort`, and divide them into buffers of about `buffer_rows`."""
    if not cohort:
        return
    offsets = np.cumsum([0, *(sum(block.row_count for block in blocks) for blocks in cohort)])
    edges = offsets / offsets[-1]
    group_spans = {blocks[0].group_index: (edges[index], edges[index + 1]) for index, blocks in enumerate(cohort)}
    # Ordering by relative position makes all row groups advance at the same rate.
    interleaved = sorted(
        ((index + 0.5) / len(blocks), block) for blocks in cohort for index, block in enumerate(blocks)
    )
    # The slack keeps a cohort of many downsampled row groups in one buffer. Otherwise all would stay open between two.
    buffer_count = max(1, math.ceil(offsets[-1] / buffer_rows - _BUFFER_SLACK))
    for indices in np.array_split(np.arange(len(interleaved)), min(len(interleaved), buffer_count)):
        blocks = [interleaved[index][1] for index in indices]
        row_count = sum(block.row_count for block in blocks)
        yield ShuffleBuffer(blocks, group_spans, row_count, math.ceil(row_count / batch_size))
