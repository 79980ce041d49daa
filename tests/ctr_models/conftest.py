import pytest

from ctr_models.kernels import dispatch


@pytest.fixture
def without_cpu_kernels(monkeypatch):
    """Disable the custom CPU kernels, so that layers use the PyTorch operators that run on a GPU."""
    monkeypatch.setattr(dispatch, "CPU_KERNELS_ENABLED", False)


@pytest.fixture(params=["cpu_kernels", "torch_operators"])
def each_kernel_backend(request):
    """Run a test with and without the custom CPU kernels."""
    if request.param == "torch_operators":
        request.getfixturevalue("without_cpu_kernels")
