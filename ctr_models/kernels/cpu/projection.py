"""An MLP's first layer on a CPU, applied to the batch's distinct embedding rows before they are pooled.

Pooling is linear and ids repeat within a batch, so this gives the same result with fewer multiply-adds. The output is
computed one strip of columns at a time, which keeps the projected rows in cache.
"""

from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor
from torch.nn import functional

from ctr_models.common.threads import parallel_for
from ctr_models.data.batch import EmbeddingLookup
from ctr_models.encoding.jagged import JaggedArrays
from ctr_models.kernels.cpu.gather import gather_rows
from ctr_models.kernels.cpu.simd import (
    LANES,
    TILE_COLUMNS,
    jit_compile,
    multiply_narrow_stacks,
    multiply_stacks,
    sum_rows,
)

_STRIP_WIDTH = TILE_COLUMNS * LANES
_BLOCK_ROWS = 96  # The number of embedding rows in one cache block.
# Measured costs, in multiply-adds of a dense matmul. Each output column costs these for each element of the distinct
# embedding rows, each bag entry, and each weight.
_ELEMENT_COST, _ENTRY_COST, _WEIGHT_COST = 1.4, 3, 48
# The cost for each element of sorting the embedding rows by field. The sort is serial, so it stalls all threads.
_SORT_COST = 55


def is_projection_faster(vectors: Tensor, lookup: EmbeddingLookup, weight: Tensor) -> bool:
    """Estimate whether `project_fields` is faster than pooling and a dense matmul.

    It is not with long texts, small batches, many threads, or bf16.
    """
    thread_count, bags = torch.get_num_threads(), lookup.bags
    padded_width = len(weight) + -len(weight) % (_STRIP_WIDTH * thread_count)
    column_cost = _ELEMENT_COST * vectors.numel() + _ENTRY_COST * len(bags.indices) + _WEIGHT_COST * weight.shape[1]
    kernel_cost = padded_width * column_cost + thread_count * _SORT_COST * vectors.numel()
    dense_cost = len(weight) * (len(bags.offsets) - 1) * vectors.shape[1]
    return kernel_cost < dense_cost and not torch.is_autocast_enabled("cpu")


def project_fields(vectors: Tensor, lookup: EmbeddingLookup, weight: Tensor) -> Tensor:
    """Compute `Embedded.project` from the batch's distinct embedding rows.

    Args:
        vectors: The embedding rows of `lookup`, [distinct rows, D].
        lookup: Must hold exactly F bags for each batch row, so no context entries.
        weight: [outputs, F * D].
    """
    padding = -len(weight) % _STRIP_WIDTH
    padded_weight = functional.pad(weight, (0, 0, 0, padding)) if padding else weight
    weight_strips = padded_weight.unflatten(1, (-1, vectors.shape[1])).unflatten(0, (-1, _STRIP_WIDTH))
    output = _Projection.apply(vectors, weight_strips, lookup)
    return output[:, : len(weight)] if padding else output


class _Projection(torch.autograd.Function):
    """`weight` is [strips, strip width, F, D]. Threads divide the strips."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, weight: Tensor, lookup: EmbeddingLookup) -> Tensor:
        field_count = weight.shape[2]
        offsets, indices, bag_weights = _to_arrays(lookup.bags.offsets, lookup.bags.indices, lookup.bags.weights)
        # Sort the embedding rows by field, so that each field's rows are multiplied as one matrix.
        order, inverse_order, field_offsets = _sort_by_field(offsets, indices, field_count, len(vectors))
        vectors = gather_rows(vectors, torch.from_numpy(order))
        ctx.operands = lookup.transposed_bags, order, inverse_order, field_offsets
        ctx.save_for_backward(vectors, weight)

        output = vectors.new_empty((len(offsets) - 1) // field_count, len(weight) * _STRIP_WIDTH)
        arrays = _to_arrays(vectors, weight.permute(0, 2, 3, 1).unflatten(3, (-1, LANES)), output)
        row_bags = offsets[::field_count].copy(), inverse_order.take(indices), bag_weights
        parallel_for(len(weight), partial(_forward, row_bags, field_offsets, *arrays))
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor, None]:
        vectors, weight = ctx.saved_tensors
        transposed, order, inverse_order, field_offsets = ctx.operands
        strip_count, _, field_count, embedding_dim = weight.shape
        offsets, bag_indices, bag_weights = _to_arrays(transposed.offsets, transposed.indices, transposed.weights)
        occurrences = np.stack([offsets[order], offsets[order + 1]]), bag_indices // field_count, bag_weights
        weight_stacks = functional.pad(weight.transpose(1, 2), (0, -embedding_dim % LANES)).unflatten(3, (-1, LANES))
        grad_weight = weight.new_zeros(strip_count, field_count, embedding_dim, TILE_COLUMNS, LANES)
        arrays = _to_arrays(vectors, weight_stacks, grad_outputs[0].unflatten(1, (-1, _STRIP_WIDTH)), grad_weight)
        thread_gradients = parallel_for(strip_count, partial(_backward, occurrences, field_offsets, *arrays))

        grad_sorted = reduce(Tensor.add_, (torch.from_numpy(array) for array in thread_gradients if len(array)))
        grad_vectors = grad_sorted.flatten(1).index_select(0, torch.from_numpy(inverse_order))[:, :embedding_dim]
        return grad_vectors, grad_weight.flatten(3).permute(0, 3, 1, 2), None


def _to_arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


@jit_compile
def _forward(
    row_bags: JaggedArrays,
    field_offsets: np.ndarray,
    vectors: np.ndarray,
    weight: np.ndarray,
    output: np.ndarray,
    start: int,
    end: int,
) -> None:
    """Fill the strips [start, end) of `output`.

    `row_bags` has one bag for each batch row, with the entries of all its fields. `field_offsets` delimits each
    field's `vectors`, and `weight[strip, field]` is [D, TILE_COLUMNS, LANES].
    """
    offsets, indices, bag_weights = row_bags
    projected = _allocate_strip(len(vectors))
    for strip in range(start, end):
        for field in range(weight.shape[1]):
            for block_start in range(field_offsets[field], field_offsets[field + 1], _BLOCK_ROWS):
                block_end = min(block_start + _BLOCK_ROWS, field_offsets[field + 1])
                multiply_stacks(vectors[block_start:block_end], weight[strip, field], projected[block_start:block_end])
        for row in range(len(output)):
            output_offset = row * output.shape[1] + strip * _STRIP_WIDTH
            sum_rows(projected, indices, bag_weights, output, offsets[row], offsets[row + 1], output_offset)  # type: ignore[call-arg]


@jit_compile
def _backward(
    occurrences: JaggedArrays,
    field_offsets: np.ndarray,
    vectors: np.ndarray,
    weight: np.ndarray,
    grad_output: np.ndarray,
    grad_weight: np.ndarray,
    start: int,
    end: int,
) -> np.ndarray:
    """Fill the strips [start, end) of `grad_weight`, and return their contribution to the gradient of `vectors`.

    `occurrences` lists the batch rows that use each embedding row, delimited by bounds [2, distinct rows].
    `weight[strip, field]` is [strip width, ceil(D / LANES), LANES].
    """
    bounds, batch_rows, bag_weights = occurrences
    grad_projected, grad_strip = _allocate_strip(_BLOCK_ROWS), _allocate_strip(len(grad_output))
    flat_grad_strip = grad_strip.reshape(len(grad_strip), -1)
    grad_vectors = np.zeros((len(vectors) if start < end else 0, weight.shape[3], LANES), float32)
    for strip in range(start, end):
        for row in range(len(flat_grad_strip)):
            for i in range(flat_grad_strip.shape[1]):
                flat_grad_strip[row, i] = grad_output[row, strip, i]
        for field in range(weight.shape[1]):
            for block_start in range(field_offsets[field], field_offsets[field + 1], _BLOCK_ROWS):
                block_end = min(block_start + _BLOCK_ROWS, field_offsets[field + 1])
                for i in range(block_end - block_start):
                    low, high = bounds[0, block_start + i], bounds[1, block_start + i]
                    sum_rows(grad_strip, batch_rows, bag_weights, grad_projected, low, high, i * _STRIP_WIDTH)  # type: ignore[call-arg]
                grad_block = grad_projected[: block_end - block_start]
                multiply_stacks(
                    vectors[block_start:block_end].T, grad_block, grad_weight[strip, field], accumulate=True
                )
                flat_grad_block = grad_block.reshape(len(grad_block), -1)
                multiply_narrow_stacks(
                    flat_grad_block, weight[strip, field], grad_vectors[block_start:block_end], accumulate=True
                )
    return grad_vectors


@jit_compile
def _sort_by_field(
    offsets: np.ndarray, indices: np.ndarray, field_count: int, row_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Counting-sort the distinct embedding rows by field. Return the order, its inverse, and the fields' offsets.

    Fields share no embedding row.
    """
    field_indices, field_offsets = np.empty(row_count, np.uint16), np.zeros(field_count + 1, np.int64)
    for first_bag in range(0, len(offsets) - 1, field_count):
        for field in range(field_count):
            bag = np.uint64(first_bag + field)
            for entry in range(offsets[bag], offsets[bag + np.uint64(1)]):
                field_indices[np.uint32(indices[np.uint64(entry)])] = field
    for row_field in field_indices:
        field_offsets[row_field + 1] += 1
    field_offsets = np.cumsum(field_offsets)
    order, inverse_order, positions = np.empty(row_count, np.int64), np.empty(row_count, np.int32), field_offsets.copy()
    for row, row_field in enumerate(field_indices):
        order[positions[row_field]], inverse_order[row] = row, positions[row_field]
        positions[row_field] += 1
    return order, inverse_order, field_offsets


@jit_compile
def _allocate_strip(row_count: int) -> np.ndarray:
    """Return an uninitialized [row_count, TILE_COLUMNS, LANES] array, aligned to a 64-byte cache line."""
    buffer = np.empty((row_count + 1) * _STRIP_WIDTH, float32)
    start = -np.int64(buffer.ctypes.data) % 64 // 4
    return buffer[start : start + row_count * _STRIP_WIDTH].reshape(row_count, TILE_COLUMNS, LANES)
