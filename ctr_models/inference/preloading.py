"""Imports the libraries that scoring needs, without their slow optional parts.

The effects last for the entire process, so only the scoring worker's child process calls this.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


def preload_libraries() -> None:
    with _defer_meta_registrations():
        import torch  # noqa: F401

    # On first use, Arrow imports pandas and Numba imports SciPy's BLAS, if they are installed.
    with _hide_modules("pandas", "scipy"):
        import numpy as np
        import pyarrow as pa

        from ctr_models.encoding.id_map import IdMap

        ids = pa.array([0]).to_numpy()
        IdMap(ids, ids).lookup(np.array(ids))


@contextmanager
def _defer_meta_registrations() -> Iterator[None]:
    """Within the block, `import torch` skips its last step, the shape functions that only tracing needs.

    Its other imports are circular, and so cannot be reordered.
    """
    if sys.version_info < (3, 15):
        yield
        return

    def is_deferred(importer: str | None, name: str, members: tuple[str, ...] | None) -> bool:
        return (importer, name, members) == ("torch", "torch", ("_meta_registrations",))

    sys.set_lazy_imports_filter(is_deferred)
    sys.set_lazy_imports("all")
    try:
        yield
    finally:
        sys.set_lazy_imports("normal")
        sys.set_lazy_imports_filter(None)


@contextmanager
def _hide_modules(*names: str) -> Iterator[None]:
    """Within the block, importing any of `names` raises `ImportError`, unless it is already imported."""

    class RejectingFinder:
        def find_spec(self, name: str, *_: object, **__: object) -> None:
            if name in names:
                raise ModuleNotFoundError(f"{name} is hidden while scoring starts.", name=name)

    sys.meta_path.insert(0, finder := RejectingFinder())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
