"""Numba kernels that release the GIL, and are cached on disk if a cache directory is writable.

Loading Numba takes half a second, so a module that every command imports must import its kernels lazily.
"""

from collections.abc import Callable
from typing import Any

from numba import njit, types

# A read-only parameter also accepts a writable array.
BYTES, FLAGS, FLOAT64S, INT64S, UINT32S, UINT64S = (
    types.Array(dtype, 1, "C", readonly=True)
    for dtype in (types.uint8, types.boolean, types.float64, types.int64, types.uint32, types.uint64)
)


def compile_kernel(*signatures: tuple[types.Type, ...], **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles a function with Numba's `options`.

    With `signatures`, which are tuples of parameter types, it compiles on import, and an argument of another type
    raises TypeError. Without them, the first call with new argument types compiles, and stalls its caller.
    """

    def compile_function(function: Callable[..., Any]) -> Any:
        try:
            return njit(list(signatures) or None, cache=True, nogil=True, **options)(function)
        except RuntimeError:  # No cache directory is writable, as in a read-only container.
            return njit(list(signatures) or None, nogil=True, **options)(function)

    return compile_function
