"""Vectorized sampling of an RBM's binary units. PyTorch's CPU generator is serial, and slower than the RBM's matmul."""

import numpy as np
import torch
from numpy import float32, uint32
from torch import Tensor

from ctr_models.common.threads import parallel_for
from ctr_models.kernels.cpu.simd import jit_compile, sigmoid


def sample_units_by_hash(activation: Tensor) -> Tensor:
    """Return 1 with probability sigmoid(2 * activation), and -1 otherwise. `activation` must be contiguous fp32.

    Each sample is a hash of its index and of a seed from PyTorch's generator, so the thread count does not affect it.
    """
    units, seed = torch.empty_like(activation), int(torch.randint(2**32, ()))
    inputs, outputs = activation.view(-1).numpy(), units.view(-1).numpy()
    parallel_for(len(inputs), lambda start, end: _sample_range(inputs[start:end], outputs[start:end], start, seed))
    return units


@jit_compile
def _sample_range(activation: np.ndarray, units: np.ndarray, offset: int, seed: int) -> None:
    for i in range(len(units)):
        bits = _mix_bits(uint32(_mix_bits(uint32(offset + i)) ^ uint32(seed)))
        uniform = float32(np.int32(bits >> 8)) * float32(2**-24)
        units[i] = float32(1) if uniform < sigmoid(float32(2) * activation[i]) else float32(-1)


@jit_compile
def _mix_bits(bits: uint32) -> uint32:
    """Apply MurmurHash3's 32-bit finalizer."""
    bits = uint32(uint32(bits ^ (bits >> 16)) * uint32(0x85EBCA6B))
    bits = uint32(uint32(bits ^ (bits >> 13)) * uint32(0xC2B2AE35))
    return uint32(bits ^ (bits >> 16))
