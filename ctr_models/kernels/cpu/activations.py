"""Inference of an MLP's hidden layers on a CPU, which skips the ReLU units that are zero in every row of a batch."""

from functools import reduce

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from ctr_models.common.threads import parallel_for_rows
from ctr_models.kernels.cpu.simd import jit_compile


def compute_active_units(hidden: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nonzero columns of ReLU(`hidden` + `bias`) as [B, active units], and their column indices.

    The first result is a view of `hidden` [B, units], which is overwritten.
    """
    is_active = reduce(np.logical_or, parallel_for_rows(_add_bias_and_rectify, [hidden], [bias]))
    # Only the active columns beyond `active_count` move, into the inactive ones before it.
    active_count = int(is_active.sum())
    targets = torch.from_numpy(np.flatnonzero(~is_active[:active_count]))
    sources = torch.from_numpy(np.flatnonzero(is_active[active_count:]) + active_count)
    if len(targets):
        parallel_for_rows(_move_columns, [hidden], [sources, targets])
    return hidden[:, :active_count], torch.arange(active_count).index_copy_(0, targets, sources)


@jit_compile
def _add_bias_and_rectify(hidden: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Update `hidden` in place, and return whether each column has a nonzero value. NaN is preserved."""
    column_sums = np.zeros(len(bias), float32)
    for row in range(len(hidden)):
        values = hidden[row]
        for column in range(len(bias)):
            value = values[column] + bias[column]
            value = float32(0) if value < 0 else value
            values[column] = value
            column_sums[column] += value
    return column_sums != 0


@jit_compile
def _move_columns(hidden: np.ndarray, sources: np.ndarray, targets: np.ndarray) -> None:
    for row in range(len(hidden)):
        for index in range(len(sources)):
            hidden[row, np.uint64(targets[index])] = hidden[row, np.uint64(sources[index])]
