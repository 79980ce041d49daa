import subprocess
import sys
from functools import partial

import pytest
import torch

from ctr_models.layers import self_attention
from tests.ctr_models.kernels.attention_reference import compute_reference_attention, make_operands
from tests.ctr_models.random_inputs import assert_values_and_gradients_close

# (field count, weight shape)
SHAPES = [(1, (1, 3, 1, 1)), (28, (8, 3, 2, 16)), (53, (2, 4, 10, 20)), (33, (3, 4, 17, 5)), (128, (2, 4, 32, 64))]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("row_count", [0, 1, 1500])
@pytest.mark.parametrize(("field_count", "weight_shape"), SHAPES)
def test_bf16_error_is_comparable_to_pytorch(row_count, field_count, weight_shape):
    from ctr_models.kernels.cuda.attention import compute_triton_attention

    def compute_output_and_gradients(attention, dtype):
        operands = make_operands(row_count, field_count, weight_shape)
        leaves = [operand.to("cuda", dtype).requires_grad_() for operand in operands]
        with torch.autocast("cuda", torch.bfloat16):  # Autocast does not affect fp64.
            output = attention(*leaves).double()
        grad_output = torch.randn(output.shape, generator=torch.manual_seed(1)).cuda()
        return output, *torch.autograd.grad((output * grad_output).sum(), leaves)

    fp64_results = compute_output_and_gradients(compute_reference_attention, torch.float64)
    pytorch_results = compute_output_and_gradients(compute_reference_attention, torch.float32)
    kernel = partial(compute_triton_attention, dtype=torch.bfloat16)
    kernel_results = compute_output_and_gradients(kernel, torch.float32)
    for expected, baseline, actual in zip(fp64_results, pytorch_results, kernel_results, strict=True):
        assert (actual - expected).norm() <= max(2 * (baseline - expected).norm(), 0.01 * expected.norm())


def check_interpreted_kernel():
    # The layer first imports the kernel's module while `torch.compile` is tracing.
    self_attention.should_use_triton_attention = lambda *_: True
    torch.set_autocast_dtype("cuda", torch.float32)
    layer = self_attention.SelfAttention(20, 2, 10, residual=True, scaled=False)
    compiled_layer = torch.compile(layer, backend="aot_eager", dynamic=True, fullgraph=True)
    for row_count in (5, 7):
        fields = make_operands(row_count, 9, layer.weight.shape)[0]
        reference = partial(compute_reference_attention, weight=layer.weight)
        assert_values_and_gradients_close(compiled_layer, reference, fields)

    kernel_module = sys.modules["ctr_models.kernels.cuda.attention"]
    kernel_module._PROGRAM_COUNT = 6  # Makes each program process several rows.
    kernel = partial(kernel_module.compute_triton_attention, dtype=torch.float32)
    for field_count, weight_shape in SHAPES:
        operands = make_operands(5, field_count, weight_shape, std=0.3)
        assert_values_and_gradients_close(kernel, compute_reference_attention, *operands)


def test_interpreted_kernel_matches_reference(monkeypatch, pytestconfig):
    # Triton reads the variable only on import, so the check needs a new process.
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    script = f"import runpy; runpy.run_path({__file__!r})['check_interpreted_kernel']()"
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)
