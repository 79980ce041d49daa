"""Parallel loops on PyTorch's OpenMP threads, and background prefetching.

Each operator waits for its slowest thread, so CPU-bound work in a separate thread pool would stall all of them.
"""

import ctypes
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import batched
from typing import Any

import pyarrow as pa
import torch

from ctr_models.common.contention import OPENMP, throttle_spinning
from ctr_models.common.resources import get_core_count

# Additional encoder threads would only contend for the GIL.
MAX_ENCODER_THREADS = 4
_IMPORTING_PROCESS_ID = os.getpid()
# It returns the previous count. PyTorch links MKL only on x86.
_set_local_mkl_threads: Callable[[int], int] = getattr(OPENMP, "MKL_Set_Num_Threads_Local", lambda count: 0)


def choose_thread_count(thread_count: int | None, current_count: int, local_world_size: int = 1) -> int:
    """Return `thread_count` or, by default, `current_count` limited to one worker's fraction of the cores."""
    return thread_count or min(current_count, max(1, get_core_count() // local_world_size))


@contextmanager
def limit_threads(thread_count: int | None, local_world_size: int = 1) -> Iterator[None]:
    """Run torch's operators and Arrow's decoding on `thread_count` threads within the block.

    By default, each keeps its thread count, up to one worker's fraction of the cores. Idle threads stop spinning
    while other processes compete for the cores.
    """
    torch_threads, arrow_threads = torch.get_num_threads(), pa.cpu_count()
    torch.set_num_threads(choose_thread_count(thread_count, torch_threads, local_world_size))
    pa.set_cpu_count(choose_thread_count(thread_count, arrow_threads, local_world_size))
    try:
        with throttle_spinning():
            yield
    finally:
        torch.set_num_threads(torch_threads)
        pa.set_cpu_count(arrow_threads)


@contextmanager
def use_calling_thread() -> Iterator[None]:
    """Within the block, run this thread's operators on it alone.

    `torch.set_num_threads` would also affect threads that start meanwhile. These two settings are thread-local.
    """
    openmp_count = torch.get_num_threads()  # A thread's first call would overwrite the following settings.
    OPENMP.omp_set_num_threads(1)
    mkl_count = _set_local_mkl_threads(1)
    try:
        yield
    finally:
        _set_local_mkl_threads(mkl_count)
        OPENMP.omp_set_num_threads(openmp_count)


def is_forked_child() -> bool:
    """Return whether this process was forked after the import. OpenMP would then wait forever for the parent's team."""
    return os.getpid() != _IMPORTING_PROCESS_ID


def parallel_for[Result](count: int, function: Callable[[int, int], Result]) -> list[Result]:
    """Split `range(count)` evenly among the threads, and return each thread's `function(start, end)` in order.

    `function` should release the GIL. An exception in any thread is raised in the caller.
    """
    if torch.get_num_threads() == 1:
        return [function(0, count)]
    futures: dict[int, Future[Result]] = {}

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def run_thread(_: int) -> None:
        index, thread_count = OPENMP.omp_get_thread_num(), OPENMP.omp_get_num_threads()
        future = futures[index] = Future()
        try:
            future.set_result(function(count * index // thread_count, count * (index + 1) // thread_count))
        except BaseException as error:  # ctypes does not propagate a callback's exception.
            future.set_exception(error)

    OPENMP.GOMP_parallel(run_thread, None, torch.get_num_threads(), 0)
    return [futures[index].result() for index in range(max(futures) + 1)]


def parallel_for_rows(
    kernel: Callable[..., Any], row_tensors: list[torch.Tensor], shared_tensors: list[torch.Tensor]
) -> list[Any]:
    """Call `kernel` in each thread with its row slice of `row_tensors`, then all `shared_tensors`, as NumPy views."""
    row_arrays = [tensor.detach().numpy() for tensor in row_tensors]
    shared_arrays = [tensor.detach().numpy() for tensor in shared_tensors]
    return parallel_for(
        len(row_arrays[0]), lambda start, end: kernel(*(array[start:end] for array in row_arrays), *shared_arrays)
    )


def map_between_steps[Result](tasks: Iterator[Callable[[], list[Result]]]) -> Iterator[Result]:
    """Yield the elements of each task's result in order, running a few tasks in parallel when more are needed.

    The tasks never overlap with the consumer, because they would stall its multithreaded operators.
    """
    for task_group in batched(tasks, min(MAX_ENCODER_THREADS, torch.get_num_threads())):
        for results in parallel_for(len(task_group), partial(_run_tasks, task_group)):
            yield from results


def _run_tasks[Result](tasks: tuple[Callable[[], list[Result]], ...], start: int, end: int) -> list[Result]:
    return [result for task in tasks[start:end] for result in task()]


def map_single_threaded[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function` of each item, in order. Each thread takes whole items, and runs their operators alone.

    The threads then synchronize only once, and code between the operators runs in parallel too.
    """
    results: dict[int, Result] = {}
    pending = deque(enumerate(items))

    def process_items(start: int, end: int) -> None:
        with use_calling_thread():
            while True:
                try:
                    index, item = pending.popleft()
                except IndexError:
                    return
                results[index] = function(item)

    parallel_for(len(items), process_items)
    return [results[index] for index in range(len(items))]


def prefetch_next[Item](iterator: Iterator[Item]) -> Iterator[Item]:
    """Yield the items of `iterator`, none of which may be None, while a background thread fetches the next."""
    with ThreadPoolExecutor(1, "read") as pool:
        future = pool.submit(next, iterator, None)
        while (item := future.result()) is not None:
            future = pool.submit(next, iterator, None)
            yield item
