"""A linear layer whose CPU inference uses AVX-512, which PyTorch's default fp32 matmul does not use on AMD CPUs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ctr_models.kernels.dispatch import should_use_inference_kernels

# With only AVX2, oneDNN gives no speedup.
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


class Dense(nn.Linear):
    """`nn.Linear` that calls oneDNN for fp32 inference on a CPU with AVX-512."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_linear(input, self.weight, self.bias)


def apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The functional form of `Dense`."""
    if _HAS_AVX512 and should_use_inference_kernels(input) and input.numel():
        return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return functional.linear(input, weight, bias)
