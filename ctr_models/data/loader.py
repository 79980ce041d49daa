"""Data loaders, which turn an epoch plan into one batch per step on the training device."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from ctr_models.common.threads import map_between_steps, prefetch_next
from ctr_models.data.batch import Batch, BatchCollator
from ctr_models.data.epoch_plan import EpochPlan
from ctr_models.data.packing import PackedBatch, pack_batches
from ctr_models.data.padding import BatchPadder
from ctr_models.data.reader import EpochReader, WorkerBatches
from ctr_models.data.supervision import SupervisionEncoder

# A chunk of several batches is encoded at once, which amortizes the per-column overhead for small batches.
_CPU_CHUNK_ROWS = 8_192
_CUDA_CHUNK_ROWS = 32_768

# This worker's batch, which may be empty, and the global batch size.
LoaderStep = tuple[Batch | PackedBatch, int]
# Collates one chunk into its steps.
CollateTask = Callable[[], list[tuple[Batch, int]]]


@dataclass(frozen=True)
class DataLoader:
    """The CPU loader. It prefetches the next shuffle buffer in a thread, and collates between steps."""

    reader: EpochReader
    collator: BatchCollator
    supervision: SupervisionEncoder

    def iterate_steps(
        self, plan: EpochPlan, start_step: int = 0, training: bool = False
    ) -> Generator[LoaderStep, None, None]:
        """Yield the steps of `plan` from `start_step`. With `training`, prepare the batches for a backward pass."""
        with closing(self._make_tasks(plan, start_step, _CPU_CHUNK_ROWS, training, transpose=training)) as tasks:
            yield from map_between_steps(tasks)

    def _make_tasks(
        self, plan: EpochPlan, start_step: int, chunk_rows: int, training: bool, transpose: bool
    ) -> Generator[CollateTask, None, None]:
        for source in prefetch_next(self.reader.read_buffers(plan, start_step)):
            steps_per_chunk = max(1, chunk_rows * source.buffer.step_count // max(1, len(source.rows)))
            for first_step in range(source.first_step, source.buffer.step_count, steps_per_chunk):
                yield partial(self._collate_chunk, source, first_step, steps_per_chunk, training, transpose)

    def _collate_chunk(
        self, source: WorkerBatches, first_step: int, step_count: int, training: bool, transpose: bool
    ) -> list[tuple[Batch, int]]:
        offsets = source.step_offsets[first_step : first_step + step_count + 1]
        rows = source.rows.slice(offsets[0], offsets[-1] - offsets[0])
        bounds, arrays = list(pairwise(offsets - offsets[0])), self.supervision.encode_rows(rows, training)
        batches = self.collator.make_batches(rows, bounds, transpose=transpose)
        for index, (start, end) in enumerate(bounds):
            tensors: dict[str, Any] = {name: torch.from_numpy(array[start:end]) for name, array in arrays.items()}
            batches[index] = replace(batches[index], **tensors)
        return [(batch, source.buffer.get_global_batch_size(step)) for step, batch in enumerate(batches, first_step)]


@dataclass(frozen=True)
class CudaDataLoader(DataLoader):
    """Collates batches and copies them to `device` in `thread_count` threads, overlapped with GPU computation."""

    device: torch.device
    padder: BatchPadder | None  # Applied only to training batches.
    thread_count: int

    def iterate_steps(
        self, plan: EpochPlan, start_step: int = 0, training: bool = False
    ) -> Generator[LoaderStep, None, None]:
        # The higher priority also selects a different stream pool from the one used for CUDA graph capture.
        copy_stream = torch.cuda.Stream(self.device, priority=-1)
        compute_stream = torch.cuda.current_stream(self.device)
        load_chunk = partial(self._load_chunk, copy_stream, self.padder if training else None)
        previous_chunk_event = compute_stream.record_event()
        with closing(self._make_tasks(plan, start_step, _CUDA_CHUNK_ROWS, training, transpose=False)) as tasks:
            for steps in _map_with_prefetch(load_chunk, tasks, self.thread_count):
                # A chunk's batches are views of one allocation, so recording the first covers them all.
                steps[0][0].buffer.record_stream(compute_stream)
                yield from steps
                # Queued chunks occupy GPU memory, so the host may run at most two chunks ahead of the GPU.
                previous_chunk_event.synchronize()
                previous_chunk_event = compute_stream.record_event()

    def _load_chunk(
        self, stream: torch.cuda.Stream, padder: BatchPadder | None, task: CollateTask
    ) -> list[tuple[PackedBatch, int]]:
        batches, global_batch_sizes = zip(*task(), strict=True)
        row_counts = [batch.row_count for batch in batches]
        with torch.cuda.stream(stream):
            packed = pack_batches(list(map(padder.pad_batch, batches)) if padder else batches, row_counts, self.device)
        return list(zip(packed, global_batch_sizes, strict=True))


def _map_with_prefetch[Result](
    function: Callable[[CollateTask], Result], tasks: Iterator[CollateTask], thread_count: int
) -> Iterator[Result]:
    """Like `ThreadPoolExecutor.map`, but consume `tasks` only a bounded distance ahead of the results."""
    with ThreadPoolExecutor(thread_count, "encode") as pool:
        pending: deque[Future[Result]] = deque()
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > thread_count + 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
