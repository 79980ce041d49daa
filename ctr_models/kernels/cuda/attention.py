"""Fused multi-head self-attention in Triton: a program computes one head of one batch row entirely in registers.

General attention kernels are tuned for long sequences and wide heads. A CTR model has tens of fields, and a head size
of about 10.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# The total over all heads. Each program loads its head's weights once, and then strides over the batch rows.
_PROGRAM_COUNT = 1024


@triton.jit
def _make_tile_offsets(  # type: ignore[no-untyped-def]
    height: tl.constexpr, width: tl.constexpr, stride: tl.constexpr, tile_height: tl.constexpr, tile_width: tl.constexpr
):
    """Return a tile's element offsets, and the mask of those inside the `height` x `width` matrix."""
    rows, columns = tl.arange(0, tile_height)[:, None], tl.arange(0, tile_width)[None, :]
    return rows * stride + columns, (rows < height) & (columns < width)


@triton.jit
def _compute_attention_weights(query, key, field_count: tl.constexpr):  # type: ignore[no-untyped-def]
    scores = tl.dot(query, tl.trans(key))
    scores = tl.where(tl.arange(0, key.shape[0])[None, :] < field_count, scores, float("-inf"))
    exp_scores = tl.exp(scores - tl.max(scores, 1)[:, None])
    return exp_scores * (1 / tl.sum(exp_scores, 1))[:, None]


@triton.jit
def _run_attention(  # type: ignore[no-untyped-def]
    fields,
    weight,
    output,
    grad_fields,
    grad_weight,
    row_count,
    is_backward: tl.constexpr,
    field_count: tl.constexpr,
    input_size: tl.constexpr,
    head_count: tl.constexpr,
    projection_count: tl.constexpr,
    head_size: tl.constexpr,
    field_tile: tl.constexpr,
    input_tile: tl.constexpr,
    head_tile: tl.constexpr,
):
    """With `is_backward`, `output` holds the output's gradient.

    The caller must sum `grad_fields` over the heads, and `grad_weight` over the programs.
    """
    program, head = tl.program_id(0), tl.program_id(1)
    dtype: tl.constexpr = output.dtype.element_ty
    field_offsets, field_mask = _make_tile_offsets(field_count, input_size, input_size, field_tile, input_tile)
    output_offsets, output_mask = _make_tile_offsets(
        field_count, head_size, head_count * head_size, field_tile, head_tile
    )
    weight_offsets, weight_mask = _make_tile_offsets(head_size, input_size, input_size, head_tile, input_tile)
    matrix_size: tl.constexpr = head_size * input_size
    weight_offsets += head * projection_count * matrix_size
    w_query = tl.load(weight + weight_offsets, weight_mask, 0.0).to(dtype)
    w_key = tl.load(weight + matrix_size + weight_offsets, weight_mask, 0.0).to(dtype)
    w_value = tl.load(weight + 2 * matrix_size + weight_offsets, weight_mask, 0.0).to(dtype)
    w_residual = tl.load(weight + 3 * matrix_size + weight_offsets, weight_mask & (projection_count == 4), 0.0).to(
        dtype
    )
    grad_w_query = tl.zeros((head_tile, input_tile), tl.float32)
    grad_w_key, grad_w_value, grad_w_residual = grad_w_query, grad_w_query, grad_w_query

    for row_index in range(program, row_count, tl.num_programs(0)):
        row = tl.cast(row_index, tl.int64)
        inputs = tl.load(fields + row * field_count * input_size + field_offsets, field_mask, 0.0).to(dtype)
        query = tl.dot(inputs, tl.trans(w_query)).to(dtype)
        key = tl.dot(inputs, tl.trans(w_key)).to(dtype)
        value = tl.dot(inputs, tl.trans(w_value)).to(dtype)
        attention = _compute_attention_weights(query, key, field_count)
        output_pointers = output + (row * field_count * head_count + head) * head_size + output_offsets
        if is_backward:
            grad_output = tl.load(output_pointers, output_mask, 0.0)
            grad_attention = tl.dot(grad_output, tl.trans(value))
            grad_scores = (attention * (grad_attention - tl.sum(attention * grad_attention, 1)[:, None])).to(dtype)
            grad_query = tl.dot(grad_scores, key).to(dtype)
            grad_key = tl.dot(tl.trans(grad_scores), query).to(dtype)
            grad_value = tl.dot(tl.trans(attention.to(dtype)), grad_output).to(dtype)
            grad_inputs = tl.dot(grad_query, w_query) + tl.dot(grad_key, w_key)
            grad_inputs += tl.dot(grad_value, w_value) + tl.dot(grad_output, w_residual)
            grad_pointers = grad_fields + (row * head_count + head) * field_count * input_size + field_offsets
            tl.store(grad_pointers, grad_inputs, field_mask)
            grad_w_query += tl.dot(tl.trans(grad_query), inputs)
            grad_w_key += tl.dot(tl.trans(grad_key), inputs)
            grad_w_value += tl.dot(tl.trans(grad_value), inputs)
            grad_w_residual += tl.dot(tl.trans(grad_output), inputs)
        else:
            head_output = tl.dot(attention.to(dtype), value) + tl.dot(inputs, tl.trans(w_residual))
            tl.store(output_pointers, head_output, output_mask)

    if is_backward:
        weight_pointers = grad_weight + program * head_count * projection_count * matrix_size + weight_offsets
        tl.store(weight_pointers, grad_w_query, weight_mask)
        tl.store(weight_pointers + matrix_size, grad_w_key, weight_mask)
        tl.store(weight_pointers + 2 * matrix_size, grad_w_value, weight_mask)
        tl.store(weight_pointers + 3 * matrix_size, grad_w_residual, weight_mask & (projection_count == 4))


def _get_tile_size(length: int) -> int:
    return next(tile_size for tile_size in (16, 32, 64, 128) if length <= tile_size)


def _count_programs_per_head(weight: Tensor) -> int:
    return max(1, _PROGRAM_COUNT // len(weight))


def _launch_kernel(
    fields: Tensor, weight: Tensor, output: Tensor, grad_fields: Tensor, grad_weight: Tensor, is_backward: bool
) -> None:
    row_count, field_count, input_size = fields.shape
    head_count, projection_count, head_size, _ = weight.shape
    tensors = fields.contiguous(), weight.contiguous(), output, grad_fields, grad_weight
    sizes = field_count, input_size, head_count, projection_count, head_size
    tiles = _get_tile_size(field_count), _get_tile_size(input_size), _get_tile_size(head_size)
    grid = _count_programs_per_head(weight), head_count
    _run_attention[grid](*tensors, row_count, is_backward, *sizes, *tiles, num_warps=tiles[0] // 16)


def _allocate_output(fields: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return fields.new_empty(*fields.shape[:2], weight.shape[0] * weight.shape[2], dtype=dtype)


@torch.library.custom_op("clickmill::attend", mutates_args=())
def compute_triton_attention(fields: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute `layers.self_attention.compute_attention`, with matmul inputs in `dtype` and accumulation in fp32.

    Raises ValueError if the last dimensions of `fields` and `weight` differ.
    """
    if fields.shape[2] != weight.shape[3]:
        raise ValueError(f"The attention weight expects fields of size {weight.shape[3]}, not {fields.shape[2]}.")
    output = _allocate_output(fields, weight, dtype)
    # The forward pass does not access the two gradient arguments.
    _launch_kernel(fields, weight, output, fields, weight, is_backward=False)
    return output


@torch.library.custom_op("clickmill::attend_backward", mutates_args=())
def _compute_gradients(fields: Tensor, weight: Tensor, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    grad_fields = fields.new_empty(len(fields), len(weight), *fields.shape[1:])
    grad_weight = weight.new_empty(_count_programs_per_head(weight), *weight.shape)
    _launch_kernel(fields, weight, grad_output.contiguous(), grad_fields, grad_weight, is_backward=True)
    return grad_fields.sum(1), grad_weight.sum(0)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


compute_triton_attention.register_fake(_allocate_output)
compute_triton_attention.register_autograd(
    lambda ctx, grad_output: (*_compute_gradients(*ctx.saved_tensors, grad_output), None), setup_context=_save_operands
)
_compute_gradients.register_fake(
    lambda fields, weight, _: (fields.new_empty(fields.shape), weight.new_empty(weight.shape))
)
