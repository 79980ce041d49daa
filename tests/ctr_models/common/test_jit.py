import numba
import numpy as np
import pytest

from ctr_models.common.jit import INT64S, compile_kernel


def get_first(integers):
    return integers[0]


def test_kernel_compiles_without_a_cache_directory_and_only_for_its_signature(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(get_first)
    kernel = compile_kernel((INT64S,))(get_first)
    assert kernel(np.array([7])) == 7
    with pytest.raises(TypeError, match="No matching definition"):
        kernel(np.array([7.0]))
