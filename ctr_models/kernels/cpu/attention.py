"""Fused multi-head self-attention on a CPU, with one batch row in each SIMD lane.

A row's matrices are so small that batched operators are limited by moving projections and scores through memory.
This kernel keeps them in cache, and recomputes them in the backward pass. A row is stored as [channels, F], which
makes each head contiguous.
"""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from ctr_models.common.threads import parallel_for_rows
from ctr_models.kernels.cpu.simd import (
    LANES,
    copy_rows,
    exp,
    jit_compile,
    multiply_stacks,
    pack_lanes,
    transpose_stack,
    unpack_lanes,
)

# Indices of a head's projections. The residual projection is optional.
_QUERY, _KEY, _VALUE, _RESIDUAL = range(4)
# Softmax needs no max subtraction while all scores are within this bound.
_MAX_UNSHIFTED_SCORE = float32(30)


def compute_cpu_attention(fields: Tensor, weight: Tensor) -> Tensor:
    """Compute `layers.self_attention.compute_attention` in fp32.

    The result is a transposed view, which the next call reads without a copy. Raises ValueError if the last
    dimensions of `fields` and `weight` differ.
    """
    if fields.shape[2] != weight.shape[3]:
        raise ValueError(f"The attention weight expects fields of size {weight.shape[3]}, not {fields.shape[2]}.")
    return _Attention.apply(fields.float().mT.contiguous(), weight.float().contiguous()).flatten(1, 2).mT


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        output = rows.new_empty(len(rows), weight.shape[0], weight.shape[2], rows.shape[2])
        parallel_for_rows(_forward, [rows, output], [weight])
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        grad_rows = torch.empty_like(rows)
        thread_gradients = parallel_for_rows(_backward, [rows, grad_outputs[0].contiguous(), grad_rows], [weight])
        return grad_rows, torch.from_numpy(sum(thread_gradients)).view_as(weight)


@jit_compile
def _forward(rows: np.ndarray, output: np.ndarray, weight: np.ndarray) -> None:
    has_residual = weight.shape[1] > _RESIDUAL
    inputs, projected, exp_scores, values, sums, heads = _allocate_stacks(weight, rows.shape[2])
    for start in range(0, len(rows), LANES):
        pack_lanes(rows[start : start + LANES], inputs)
        for head in range(len(weight)):
            _sum_weighted_values(weight[head], inputs, projected, values, exp_scores, sums)
            if has_residual:
                copy_rows(projected[_RESIDUAL], heads[head])
            _normalize_sums(_flatten_lanes(sums), _flatten_lanes(heads[head]), accumulate=has_residual)
        unpack_lanes(heads, output[start : start + LANES])


@jit_compile
def _backward(rows: np.ndarray, grad_output: np.ndarray, grad_rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Fill `grad_rows`, and return the gradient of `weight`."""
    head_count, projection_count, head_size, channel_count = weight.shape
    inputs, projected, exp_scores, values, sums, _ = _allocate_stacks(weight, rows.shape[2])
    grad_inputs, grad_projected, grad_scores, _, grad_sums, grad_heads = _allocate_stacks(weight, rows.shape[2])
    grad_weight = np.zeros((head_count, projection_count * head_size, channel_count, LANES), float32)
    for start in range(0, len(rows), LANES):
        pack_lanes(rows[start : start + LANES], inputs)
        pack_lanes(grad_output[start : start + LANES], grad_heads)
        for head in range(head_count):
            _sum_weighted_values(weight[head], inputs, projected, values, exp_scores, sums)
            _normalize_sums_backward(_flatten_lanes(sums), _flatten_lanes(grad_heads[head]), _flatten_lanes(grad_sums))
            multiply_stacks(grad_sums[:head_size], transpose_stack(exp_scores), grad_projected[_VALUE])
            multiply_stacks(transpose_stack(values), grad_sums, grad_scores)
            for i in range(exp_scores.size):
                grad_scores.flat[i] *= exp_scores.flat[i]
            multiply_stacks(projected[_KEY], grad_scores, grad_projected[_QUERY])
            multiply_stacks(projected[_QUERY], transpose_stack(grad_scores), grad_projected[_KEY])
            if projection_count > _RESIDUAL:
                copy_rows(grad_heads[head], grad_projected[_RESIDUAL])
            grad_stack = grad_projected.reshape(-1, *inputs.shape[1:])
            multiply_stacks(weight[head].reshape(-1, channel_count).T, grad_stack, grad_inputs, accumulate=head > 0)
            multiply_stacks(grad_stack, transpose_stack(inputs), grad_weight[head], accumulate=True)
        unpack_lanes(grad_inputs, grad_rows[start : start + LANES])
    return grad_weight.sum(3)


@jit_compile
def _allocate_stacks(weight: np.ndarray, field_count: int) -> tuple[np.ndarray, ...]:
    """Return a thread's buffers for (inputs, projected, exp_scores, values, sums, heads), or for their gradients."""
    head_count, projection_count, head_size, channel_count = weight.shape
    return (
        np.empty((channel_count, field_count, LANES), float32),
        np.empty((projection_count, head_size, field_count, LANES), float32),
        np.empty((field_count, field_count, LANES), float32),
        np.ones((head_size + 1, field_count, LANES), float32),
        np.empty((head_size + 1, field_count, LANES), float32),
        np.empty((head_count, head_size, field_count, LANES), float32),
    )


@jit_compile
def _flatten_lanes(stack: np.ndarray) -> np.ndarray:
    """View [height, F, LANES] as [height, F * LANES]."""
    return stack.reshape(len(stack), -1)


@jit_compile
def _sum_weighted_values(
    head_weight: np.ndarray,
    inputs: np.ndarray,
    projected: np.ndarray,
    values: np.ndarray,
    exp_scores: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Project `inputs` for one head, and fill `sums` with its unnormalized output.

    The last row of `values` is ones, so the last row of `sums` is the softmax denominator.
    """
    multiply_stacks(head_weight.reshape(-1, len(inputs)), inputs, projected.reshape(-1, *inputs.shape[1:]))
    copy_rows(projected[_VALUE], values)
    multiply_stacks(transpose_stack(projected[_KEY]), projected[_QUERY], exp_scores)
    _exponentiate_scores(_flatten_lanes(exp_scores))
    multiply_stacks(values, exp_scores, sums)


@jit_compile
def _exponentiate_scores(scores: np.ndarray) -> None:
    """Replace `scores` [keys, queries] with the numerators of each query's softmax."""
    needs_shift = False
    for i in range(scores.size):
        needs_shift |= abs(scores.flat[i]) > _MAX_UNSHIFTED_SCORE
    if needs_shift:
        maxima = scores[0].copy()
        for key in range(len(scores)):
            for query in range(len(maxima)):
                maxima[query] = max(maxima[query], scores[key, query])
        for key in range(len(scores)):
            for query in range(len(maxima)):
                scores[key, query] = max(scores[key, query] - maxima[query], -_MAX_UNSHIFTED_SCORE)
    for i in range(scores.size):
        scores.flat[i] = exp(scores.flat[i])


@jit_compile
def _normalize_sums(sums: np.ndarray, output: np.ndarray, accumulate: bool) -> None:
    """Write sums[:-1] / sums[-1] to `output`, or add it with `accumulate`."""
    for row in range(len(output)):
        for i in range(output.shape[1]):
            output[row, i] = sums[row, i] / sums[len(output), i] + (output[row, i] if accumulate else float32(0))


@jit_compile
def _normalize_sums_backward(sums: np.ndarray, grad_output: np.ndarray, grad_sums: np.ndarray) -> None:
    denominator, grad_denominator = sums[-1], grad_sums[-1]
    grad_denominator[:] = 0
    for row in range(len(grad_output)):
        for i in range(len(denominator)):
            grad_sums[row, i] = grad_output[row, i] / denominator[i]
        for i in range(len(denominator)):
            grad_denominator[i] -= grad_sums[row, i] * (sums[row, i] / denominator[i])
