"""Selection between the custom kernels and PyTorch's operators.

Every CPU kernel has an equivalent in plain PyTorch, which GPUs and `torch.compile` use. Set the environment variable
`CLICKMILL_CPU_KERNELS=0` to use it on a CPU too.
"""

import os
from contextlib import AbstractContextManager

import torch
from torch import Tensor

CPU_KERNELS_ENABLED = os.environ.get("CLICKMILL_CPU_KERNELS") != "0"


def should_use_cpu_kernels(tensor: Tensor) -> bool:
    """Return whether a kernel of `kernels.cpu` should process `tensor`. `torch.compile` cannot trace them."""
    return CPU_KERNELS_ENABLED and tensor.is_cpu and not torch.compiler.is_compiling()


def should_use_inference_kernels(tensor: Tensor) -> bool:
    """Like `should_use_cpu_kernels`, for kernels that support only fp32 and have no backward pass."""
    is_fp32 = tensor.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return should_use_cpu_kernels(tensor) and is_fp32 and not torch.is_grad_enabled()


def should_use_triton_attention(fields: Tensor, weight: Tensor) -> bool:
    """Return whether `kernels.cuda.attention` should process these operands.

    Triton needs a C compiler, which only `train.compile` requires. Larger shapes would overflow the registers.
    """
    fits_registers = fields.shape[1] <= 128 and fields.shape[2] <= 64 and weight.shape[2] <= 32
    return fields.is_cuda and torch.compiler.is_compiling() and torch.is_autocast_enabled("cuda") and fits_registers


def disable_cpu_autocast() -> AbstractContextManager[None]:
    """Keep fp32 on a CPU, for layers whose input shape depends on the batch's number of distinct texts or items.

    In bf16, PyTorch caches a kernel for each new shape, which fragments the heap and makes it grow.
    """
    return torch.autocast("cpu", enabled=False)
