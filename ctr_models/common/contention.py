"""Stops OpenMP's idle threads from spinning while other processes compete for the cores.

On idle cores, spinning saves waking the threads for each operator. On busy ones, a spinning thread takes the core that
a preempted thread needs. libgomp reads GOMP_SPINCOUNT only once, but it spins just 100 iterations whenever the process
has more OpenMP threads than cores. A second, sleeping team of threads therefore switches spinning off, and its exit
switches it on again.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

# Resolving the symbols through PyTorch's extension module selects the OpenMP library that PyTorch links.
OPENMP = ctypes.CDLL(torch._C.__file__)

_SAMPLE_SECONDS = 0.2
# The fractions of a sample that the monitored thread spends waiting for a core, at which spinning stops and resumes.
_BUSY_WAIT_FRACTION, _IDLE_WAIT_FRACTION = 0.2, 0.05


@contextmanager
def throttle_spinning() -> Iterator[None]:
    """Within the block, disable spinning for as long as the calling thread has to wait for a core."""
    schedstat = Path(f"/proc/self/task/{threading.get_native_id()}/schedstat")
    if torch.get_num_threads() == 1 or not schedstat.exists():
        yield
        return
    is_finished = threading.Event()
    monitor = threading.Thread(target=_monitor_contention, args=(schedstat, is_finished), daemon=True)
    monitor.start()
    try:
        yield
    finally:
        is_finished.set()
        monitor.join()


def _monitor_contention(schedstat: Path, is_finished: threading.Event) -> None:
    def wait_until(condition: Callable[[float], bool]) -> None:
        wait_seconds = _read_wait_seconds(schedstat)
        while not is_finished.wait(_SAMPLE_SECONDS):
            previous, wait_seconds = wait_seconds, _read_wait_seconds(schedstat)
            if condition((wait_seconds - previous) / _SAMPLE_SECONDS):
                return

    def keep_sleeping_team() -> None:
        # The team's threads exist until the thread that started them exits.
        do_nothing = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None)
        OPENMP.GOMP_parallel(do_nothing, None, len(os.sched_getaffinity(0)) + 1, 0)
        wait_until(lambda wait_fraction: wait_fraction < _IDLE_WAIT_FRACTION)

    while True:
        wait_until(lambda wait_fraction: wait_fraction > _BUSY_WAIT_FRACTION)
        if is_finished.is_set():
            return
        team_owner = threading.Thread(target=keep_sleeping_team, daemon=True)
        team_owner.start()
        team_owner.join()


def _read_wait_seconds(schedstat: Path) -> float:
    """Return the total time that the thread has been runnable but not running."""
    return int(schedstat.read_text().split()[1]) / 1e9
