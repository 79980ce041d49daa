"""Inference of a factorization machine's pairwise term on a CPU, without storing the pooled fields."""

from functools import partial
from typing import Any

import numpy as np
from numpy import float32
from torch import Tensor
from torch.nn import functional

from ctr_models.common.threads import parallel_for
from ctr_models.data.batch import JaggedTensor
from ctr_models.encoding.jagged import JaggedArrays
from ctr_models.kernels.cpu.lanes import broadcast_lanes, load_lanes, multiply_add, store_lanes
from ctr_models.kernels.cpu.simd import LANES, jit_compile


def sum_pairs(vectors: Tensor, bags: JaggedTensor, field_count: int) -> Tensor:
    """Compute `Embedded.pair_sums`, without a gradient, from the distinct embedding rows. [distinct rows, D] -> [B, D].

    `bags` holds `field_count` bags for each batch row.
    """
    # The kernel reads whole SIMD vectors. Beyond a row's end, their lanes go to columns that are discarded.
    flat_vectors = functional.pad(vectors.detach().flatten(), (0, LANES))
    width = vectors.shape[1]
    sums = vectors.new_empty((len(bags.offsets) - 1) // field_count, width + -width % LANES)
    bag_arrays = bags.offsets.numpy(), bags.indices.numpy(), bags.weights.numpy()
    arguments: list[Any] = [flat_vectors.numpy(), width, bag_arrays, field_count, sums.numpy()]
    parallel_for(len(sums), partial(_forward, *arguments))
    return sums[:, :width]


@jit_compile
def _forward(
    flat_vectors: np.ndarray, width: int, bags: JaggedArrays, field_count: int, sums: np.ndarray, start: int, end: int
) -> None:
    """Fill the rows [start, end) of `sums`, by adding each field's product with the sum of the preceding fields."""
    offsets, indices, weights = bags
    for row in range(start, end):
        for column in range(0, width, LANES):
            field_sum = pair_sum = broadcast_lanes(float32(0))
            for bag in range(row * field_count, (row + 1) * field_count):
                pooled = broadcast_lanes(float32(0))
                for entry in range(offsets[np.uint64(bag)], offsets[np.uint64(bag + 1)]):
                    vector = load_lanes(flat_vectors, indices[np.uint64(entry)] * width + column)
                    pooled = multiply_add(vector, broadcast_lanes(weights[np.uint64(entry)]), pooled)
                pair_sum = multiply_add(pooled, field_sum, pair_sum)
                field_sum = multiply_add(pooled, broadcast_lanes(float32(1)), field_sum)
            store_lanes(sums, row * sums.shape[1] + column, pair_sum)
