"""glibc allocator tuning. It affects the entire process, so only Clickmill's entry points apply it."""

import ctypes

import numpy as np

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # `mallopt` parameters, from malloc.h.


def reuse_freed_memory() -> None:
    """Keep freed memory on the heap. By default glibc unmaps each large array, and the next one page-faults again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    # NumPy calls madvise(MADV_HUGEPAGE) on a large array. This one is freed untouched, and the heap retains the advice.
    np.empty(1 << 29, np.uint8)
