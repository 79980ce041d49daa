"""Fused pooling and summation over fields on a CPU. FDNN's pooled embeddings are too wide to stay in cache."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from ctr_models.common.threads import parallel_for
from ctr_models.data.batch import JaggedTensor
from ctr_models.encoding.jagged import JaggedArrays
from ctr_models.kernels.cpu.simd import jit_compile


def sum_fields(vectors: Tensor, bags: JaggedTensor, field_count: int, signed_width: int) -> Tensor:
    """Compute `Embedded.field_sums` from the batch's distinct embedding rows. [distinct rows, D] -> [B, D].

    `bags` holds `field_count` bags for each batch row. Columns from `signed_width` on are summed by absolute value.
    """
    return _FieldSums.apply(vectors, bags, field_count, signed_width)


class _FieldSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor, bags: JaggedTensor, field_count: int, signed_width: int) -> Tensor:
        bag_arrays = bags.offsets.numpy(), bags.indices.numpy(), bags.weights.numpy()
        ctx.operands = vectors.detach().contiguous().numpy(), bag_arrays, field_count, signed_width
        sums = vectors.new_zeros((len(bags.offsets) - 1) // field_count, vectors.shape[1])
        arguments: list[Any] = [*ctx.operands, sums.numpy()]
        parallel_for(len(sums), partial(_forward, *arguments))
        return sums

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None, None, None]:
        vectors, _, field_count, _ = ctx.operands
        grad_vectors = torch.zeros(vectors.shape)
        arguments: list[Any] = [*ctx.operands, grad_outputs[0].contiguous().numpy(), grad_vectors.numpy()]
        parallel_for(field_count, partial(_backward, *arguments))
        return grad_vectors, None, None, None


@jit_compile
def _forward(
    vectors: np.ndarray, bags: JaggedArrays, field_count: int, signed_width: int, sums: np.ndarray, start: int, end: int
) -> None:
    """Fill the rows [start, end) of `sums`."""
    pooled = np.empty(sums.shape[1], float32)
    unsigned_columns = pooled[signed_width:]
    for row in range(start, end):
        signed_sums, absolute_sums = sums[row, :signed_width], sums[row, signed_width:]
        for bag in range(row * field_count, (row + 1) * field_count):
            _pool_bag(vectors, bags, bag, 0, pooled)
            for i in range(signed_width):
                signed_sums[i] += pooled[i]
            for i in range(len(unsigned_columns)):
                absolute_sums[i] += abs(unsigned_columns[i])


@jit_compile
def _backward(
    vectors: np.ndarray,
    bags: JaggedArrays,
    field_count: int,
    signed_width: int,
    grad_sums: np.ndarray,
    grad_vectors: np.ndarray,
    start: int,
    end: int,
) -> None:
    """Accumulate `grad_vectors` for the fields [start, end). Fields share no embedding row, so threads do not race."""
    offsets, indices, weights = bags
    grad_pooled = np.empty(grad_sums.shape[1], float32)
    grad_unsigned = grad_pooled[signed_width:]
    for row in range(len(grad_sums)):
        grad_pooled[:] = grad_sums[row]
        grad_absolute_sums = grad_sums[row, signed_width:]
        for field in range(start, end):
            bag = row * field_count + field
            # Recompute the pooled values, for their signs.
            _pool_bag(vectors, bags, bag, signed_width, grad_unsigned)
            for i in range(len(grad_unsigned)):
                sign = float32(grad_unsigned[i] > 0) - float32(grad_unsigned[i] < 0)
                grad_unsigned[i] = grad_absolute_sums[i] * sign
            for entry in range(offsets[bag], offsets[bag + 1]):
                weight, grad_vector = weights[entry], grad_vectors[indices[entry]]
                for i in range(len(grad_pooled)):
                    grad_vector[i] += weight * grad_pooled[i]


@jit_compile
def _pool_bag(vectors: np.ndarray, bags: JaggedArrays, bag: int, start_column: int, pooled: np.ndarray) -> None:
    """Write the weighted sum of one bag's vectors, from `start_column` on, to `pooled`."""
    offsets, indices, weights = bags
    pooled[:] = 0
    for entry in range(offsets[bag], offsets[bag + 1]):
        weight, vector = weights[entry], vectors[indices[entry], start_column:]
        for i in range(len(pooled)):
            pooled[i] += weight * vector[i]
