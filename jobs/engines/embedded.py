"""The embedded engine: tasks run on threads, since Arrow and NumPy release the GIL, and blocks spill to disk."""

import shutil
import tempfile
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from ctr_models.common.resources import get_core_count, get_total_memory
from jobs.engines.job import Blocks, Job, ShuffleBlock, TaskFunction, read_spilled_table, serialize_table

# A task of `MAX_PARTITION_ROWS` rows needs about half of this. The rest is its share of the blocks and broadcasts.
_MEMORY_PER_THREAD = 1536 << 20
_BUFFERED_BYTES_PER_THREAD = 256 << 20
_BROADCAST_BYTES_PER_THREAD = 128 << 20

_active_jobs: set[EmbeddedJob] = set()


class _StoredBlock(NamedTuple):
    stage: str
    partition: int
    topic: Hashable
    load: Callable[[], pa.Table]


def get_thread_count() -> int:
    """Return one thread for each core, or as many as fit in memory."""
    return max(1, min(get_core_count(), get_total_memory() // _MEMORY_PER_THREAD))


@cache
def _get_task_slots(thread_count: int) -> threading.Semaphore:
    """Jobs that run at the same time share these, and thus the cores and the memory."""
    return threading.Semaphore(thread_count)


def cancel_embedded_jobs() -> None:
    """Make the jobs of all threads raise CancelledError, after Ctrl-C has interrupted the main thread."""
    for job in list(_active_jobs):
        job.is_cancelled = True


class EmbeddedJob(Job):
    """Keeps blocks in memory up to a limit, and writes the others under the system's temporary directory."""

    def __init__(self) -> None:
        super().__init__()
        self.parallelism = get_thread_count()
        self.max_broadcast_bytes = self.parallelism * _BROADCAST_BYTES_PER_THREAD
        self.is_cancelled = False
        self._blocks: dict[tuple[str, int], Blocks] = defaultdict(lambda: defaultdict(list))
        # A block is usually a slice of a larger table, so its memory counts until its whole stage has run.
        self._buffered_bytes: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._spill_directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="clickmill-")))
        _active_jobs.add(self)
        self.callback(_active_jobs.remove, self)

    def run_stage(self, stage: str, partition_count: int, function: TaskFunction) -> list[Any]:
        executor = ThreadPoolExecutor(self.parallelism)
        try:
            futures = [executor.submit(self._run_task, stage, index, function) for index in range(partition_count)]
            finished, _ = wait(futures, return_when=FIRST_EXCEPTION)
            for future in filter(finished.__contains__, futures):
                future.result()
        except KeyboardInterrupt:
            self.is_cancelled = True
            raise
        finally:
            executor.shutdown(cancel_futures=True)
            del self._buffered_bytes[stage]
            shutil.rmtree(self._spill_directory / stage, ignore_errors=True)

        # Outputs are taken in the order of the partitions, so that a repeated job has the same result.
        results = []
        for future in futures:
            for output in future.result():
                if isinstance(output, _StoredBlock):
                    self._blocks[output.stage, output.partition][output.topic].append(output.load)
                else:
                    results.append(output)
        return results

    def broadcast[Value](self, value: Value) -> Callable[[], Value]:
        return lambda: value

    def _run_task(self, stage: str, partition: int, function: TaskFunction) -> list[object]:
        outputs: list[object] = []
        spill_files: dict[str, tuple[str, pa.OSFile]] = {}

        def spill_block(block: ShuffleBlock) -> Callable[[], pa.Table]:
            if block.stage not in spill_files:
                path = self._spill_directory / block.stage / uuid.uuid4().hex
                path.parent.mkdir(exist_ok=True)
                spill_files[block.stage] = str(path), open_files.enter_context(pa.OSFile(str(path), "wb"))
            file_path, file = spill_files[block.stage]
            offset = file.tell()
            return partial(read_spilled_table, file_path, offset, file.write(serialize_table(block.table)))

        with _get_task_slots(self.parallelism), ExitStack() as open_files:
            self._check_cancellation()
            for output in function(partition, self._blocks.pop((stage, partition), {})):
                self._check_cancellation()
                if isinstance(output, ShuffleBlock):
                    load = self.broadcast(output.table) if self._reserve_memory(output) else spill_block(output)
                    output = _StoredBlock(output.stage, output.partition, output.topic, load)
                outputs.append(output)
        return outputs

    def _reserve_memory(self, block: ShuffleBlock) -> bool:
        """Count `block` towards the limit, and return whether it fits."""
        byte_count = block.table.nbytes
        with self._lock:
            fits = self._buffered_bytes.total() + byte_count <= self.parallelism * _BUFFERED_BYTES_PER_THREAD
            if fits:
                self._buffered_bytes[block.stage] += byte_count
        return fits

    def _check_cancellation(self) -> None:
        if self.is_cancelled:
            raise CancelledError
