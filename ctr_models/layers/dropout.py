"""Dropout whose CPU mask takes one random 64-bit integer for every four elements, instead of one draw for each."""

import math

import torch
from torch import Tensor, nn

from ctr_models.kernels.dispatch import should_use_cpu_kernels

_LEVEL_COUNT = 1 << 16


class Dropout(nn.Dropout):
    """`nn.Dropout`. With the CPU kernels, `p` is rounded down to a multiple of 1 / 65,536."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and should_use_cpu_kernels(input)):
            return super().forward(input)
        dropped_levels = int(self.p * _LEVEL_COUNT)
        random_bits = torch.empty(math.ceil(input.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
        levels = random_bits.view(torch.int16)[: input.numel()].view(input.shape)
        # Comparing into a float tensor is several times slower than this arithmetic, which gives 0 or 1.
        threshold = dropped_levels - _LEVEL_COUNT // 2
        mask = levels.float().sub_(threshold - 1).clamp_(0, 1).mul_(_LEVEL_COUNT / (_LEVEL_COUNT - dropped_levels))
        return input * mask.to(input.dtype)
