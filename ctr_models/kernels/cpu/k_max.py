"""k-max selection on a CPU. On short sequences, `topk` and `sort` are dominated by their per-sequence overhead."""

import numpy as np
import torch
from torch import Tensor

from ctr_models.common.threads import parallel_for_rows
from ctr_models.kernels.cpu.simd import jit_compile

_BLOCK_SIZE = 64  # The number of sequences that are ranked together, by vector instructions.


def find_k_max_indices(values: Tensor, k: int) -> Tensor:
    """Return the ascending indices of the `k` largest values of the last axis. Ties go to the lower index."""
    float_bits = values.detach().float().contiguous().flatten(0, -2).view(torch.int32)
    indices = torch.empty(len(float_bits), k, dtype=torch.int64)
    parallel_for_rows(_select_by_rank, [float_bits, indices], [])
    return indices.view(*values.shape[:-1], k)


@jit_compile
def _select_by_rank(float_bits: np.ndarray, indices: np.ndarray) -> None:
    """Rank each sequence's values by pairwise comparison, and write the indices of those with a rank below k."""
    length, k = float_bits.shape[1], indices.shape[1]
    keys, ranks = np.zeros((length, _BLOCK_SIZE), np.int32), np.empty((length, _BLOCK_SIZE), np.int32)
    selected = np.empty(length + 1, np.int64)
    for start in range(0, len(float_bits), _BLOCK_SIZE):
        row_count = min(_BLOCK_SIZE, len(float_bits) - start)
        for row in range(row_count):
            for i in range(length):
                # An integer key with the order of the floats, which also orders NaN.
                bits = float_bits[start + row, i]
                keys[i, row] = bits ^ ((bits >> 31) & 0x7FFFFFFF)
        ranks[:] = 0
        for i in range(length):
            keys_i, ranks_i = keys[i], ranks[i]
            for j in range(i):
                keys_j, ranks_j = keys[j], ranks[j]
                for row in range(row_count):
                    is_greater = np.int32(keys_i[row] > keys_j[row])
                    ranks_j[row] += is_greater
                    ranks_i[row] += 1 - is_greater
        for row in range(row_count):
            selected_count = 0
            for i in range(length):
                selected[selected_count] = i
                selected_count += ranks[i, row] < k
            for i in range(k):
                indices[start + row, i] = selected[i]
