"""AFM's attention scores for all pairs of fields on a CPU, with one batch row in each SIMD lane.

The products e_i * e_j are never materialized for the batch. They are computed for one gap j - i at a time, for which
both factors are contiguous, and recomputed in the backward pass. A row is [F, D + 1]; its last column is ones, which
folds the bias into the weight.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor
from torch.nn import functional

from ctr_models.common.threads import parallel_for_rows
from ctr_models.kernels.cpu.simd import LANES, jit_compile, multiply_stacks, pack_lanes, transpose_stack, unpack_lanes


def score_pairs(fields: Tensor, weight: Tensor, bias: Tensor, output_weight: Tensor) -> Tensor:
    """Return output_weight . ReLU(weight (e_i * e_j) + bias) in fp32, ordered by (j - i, i). [B, F, D] -> [B, pairs].

    Raises ValueError if `weight` is not [hidden, D].
    """
    if fields.shape[2] != weight.shape[1]:
        raise ValueError(f"The attention weight expects fields of size {weight.shape[1]}, not {fields.shape[2]}.")
    rows = functional.pad(fields.float(), (0, 1), value=1.0).contiguous()
    return _PairScores.apply(rows, torch.cat([weight, bias[:, None]], 1).float(), output_weight.float())


class _PairScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, output_weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight, output_weight)
        scores = rows.new_empty(len(rows), math.comb(rows.shape[1], 2))
        parallel_for_rows(_forward, [rows, scores], [weight, output_weight])
        return scores

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, weight, output_weight = ctx.saved_tensors
        grad_scores, grad_rows = grad_outputs[0].contiguous(), torch.empty_like(rows)
        thread_gradients = parallel_for_rows(_backward, [rows, grad_scores, grad_rows], [weight, output_weight])
        unscaled_gradient = torch.from_numpy(sum(thread_gradients))
        # An active ReLU unit is linear in `weight`, so the same sum also gives the gradient of `output_weight`.
        return grad_rows, unscaled_gradient * output_weight[:, None], (unscaled_gradient * weight).sum(1)


@jit_compile
def _forward(rows: np.ndarray, scores: np.ndarray, weight: np.ndarray, output_weight: np.ndarray) -> None:
    field_count = rows.shape[1]
    inputs, score_stack, buffers = _allocate_stacks(field_count, weight)
    for start in range(0, len(rows), LANES):
        pack_lanes(rows[start : start + LANES], inputs)
        pair_offset = 0
        for gap in range(1, field_count):
            hidden = _compute_hidden_layer(inputs, gap, weight, buffers)[1]
            for i in range(hidden.size):
                hidden.flat[i] *= float32(hidden.flat[i] > 0)
            multiply_stacks(output_weight.reshape(1, -1), hidden, score_stack[:, pair_offset:])
            pair_offset += field_count - gap
        unpack_lanes(score_stack, scores[start : start + LANES])


@jit_compile
def _backward(
    rows: np.ndarray, grad_scores: np.ndarray, grad_rows: np.ndarray, weight: np.ndarray, output_weight: np.ndarray
) -> np.ndarray:
    """Fill `grad_rows`, and return the gradient of `weight` before its rows are scaled by `output_weight`."""
    field_count = rows.shape[1]
    inputs, grad_stack, buffers = _allocate_stacks(field_count, weight)
    grad_inputs, grad_weight = np.empty_like(inputs), np.zeros((*weight.shape, LANES), float32)
    scaled_weight, ones = weight.T * output_weight, np.ones((len(weight), 1), float32)
    for start in range(0, len(rows), LANES):
        pack_lanes(rows[start : start + LANES], inputs)
        pack_lanes(grad_scores[start : start + LANES], grad_stack)
        grad_inputs[:], pair_offset = 0, 0
        for gap in range(1, field_count):
            products, hidden = _compute_hidden_layer(inputs, gap, weight, buffers)
            grad_hidden = buffers[2, : hidden.size].reshape(hidden.shape)
            multiply_stacks(ones, grad_stack[:, pair_offset : pair_offset + len(products)], grad_hidden)
            for i in range(hidden.size):
                grad_hidden.flat[i] *= float32(hidden.flat[i] > 0)
            multiply_stacks(grad_hidden, products, grad_weight, accumulate=True)
            grad_products = products  # Reuses the buffer.
            multiply_stacks(scaled_weight, grad_hidden, transpose_stack(grad_products))
            _add_products(grad_products, inputs[gap:], grad_inputs)
            _add_products(grad_products, inputs, grad_inputs[gap:])
            pair_offset += len(products)
        unpack_lanes(grad_inputs, grad_rows[start : start + LANES])
    return grad_weight.sum(2)


@jit_compile
def _allocate_stacks(field_count: int, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a thread's stacks for the rows and for their scores, and three flat buffers for one gap's values."""
    return (
        np.empty((field_count, weight.shape[1], LANES), float32),
        np.empty((1, field_count * (field_count - 1) // 2, LANES), float32),
        np.empty((3, max(weight.shape) * field_count * LANES), float32),
    )


@jit_compile
def _compute_hidden_layer(
    inputs: np.ndarray, gap: int, weight: np.ndarray, buffers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For the pairs with j - i = `gap`, return the products [pairs, D + 1] and the pre-activations [hidden, pairs]."""
    left, right = inputs[:-gap], inputs[gap:]
    products = buffers[0, : right.size].reshape(right.shape)
    for i in range(products.size):
        products.flat[i] = left.flat[i] * right.flat[i]
    hidden = buffers[1, : len(weight) * len(right) * LANES].reshape(len(weight), len(right), LANES)
    multiply_stacks(weight, transpose_stack(products), hidden)
    return products, hidden


@jit_compile
def _add_products(left: np.ndarray, right: np.ndarray, target: np.ndarray) -> None:
    for i in range(left.size):
        target.flat[i] += left.flat[i] * right.flat[i]
