"""SIMD primitives for small fp32 matrices, shared by the CPU kernels.

A stack is an array [height, width, LANES] that holds one matrix in each SIMD lane. Every lane is then used however
narrow the matrices are, and a transpose is a view. Functions write their result into their last array argument.

Numba's cache does not track calls across files: after editing this module, delete the *.nbi files in `__pycache__`.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32

from ctr_models.common.jit import compile_kernel

jit_compile = compile_kernel(error_model="numpy", fastmath={"contract", "reassoc", "nsz", "arcp"})

LANES = 16 if binding.get_host_cpu_features().get("avx512f") else 8
# The tile of a matrix product whose accumulators and operands fit into AVX2's 16 registers.
TILE_ROWS, TILE_COLUMNS = 3, 4
VECTOR_TYPE = ir.VectorType(ir.FloatType(), LANES)

# An array argument of an intrinsic: its Numba type, and the LLVM struct with its data pointer and shape.
_Operand = tuple[Any, Any]


def _unpack_arrays(context: Any, builder: ir.IRBuilder, types: Any, values: list[ir.Value]) -> list[_Operand]:
    return [
        (array_type, context.make_array(array_type)(context, builder, value))
        for array_type, value in zip(types, values, strict=False)
    ]


def _emit_pointer(context: Any, builder: ir.IRBuilder, operand: _Operand, row: ir.Value, column: ir.Value) -> ir.Value:
    """Emit a pointer to [row, column]: to a vector in a stack, or to a scalar in a matrix."""
    pointer = cgutils.get_item_pointer(context, builder, *operand, [row, column, row.type(0)][: operand[0].ndim])
    return builder.bitcast(pointer, VECTOR_TYPE.as_pointer()) if operand[0].ndim == 3 else pointer


def emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value, vector_type: ir.VectorType) -> ir.Value:
    int32 = ir.IntType(32)
    vector = builder.insert_element(vector_type(None), scalar, int32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(int32, vector_type.count)(None))


def _emit_tile_product(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
    tile_height, tile_width = (literal.literal_value for literal in signature.args[:2])
    _, _, *arrays, top, left, accumulate = arguments
    a, b, product = _unpack_arrays(context, builder, signature.args[2:], arrays)
    index_type, emit_pointer = top.type, partial(_emit_pointer, context, builder)
    height, depth = cgutils.unpack_tuple(builder, a[1].shape)[:2]

    def emit_clamped_range(start: ir.Value, count: int, end: ir.Value) -> list[ir.Value]:
        indices = [builder.add(start, index_type(offset)) for offset in range(count)]
        last = builder.sub(end, index_type(1))
        return [builder.select(builder.icmp_signed("<", index, last), index, last) for index in indices]

    def emit_load(operand: _Operand, row: ir.Value, column: ir.Value) -> ir.Value:
        value = builder.load(emit_pointer(operand, row, column), align=4)
        return value if operand[0].ndim == 3 else emit_broadcast(builder, value, VECTOR_TYPE)

    rows = emit_clamped_range(top, tile_height, height)
    columns = emit_clamped_range(left, tile_width, builder.extract_value(b[1].shape, 1))
    # The shorter side is the inner loop, so that its operands stay in registers.
    if tile_height < tile_width:
        coordinates = [(row, column) for column in columns for row in rows]
    else:
        coordinates = [(row, column) for row in rows for column in columns]
    cells = [(row, column, cgutils.alloca_once_value(builder, VECTOR_TYPE(None))) for row, column in coordinates]
    with builder.if_then(accumulate):
        for row, column, accumulator in cells:
            builder.store(emit_load(product, row, column), accumulator)
    with cgutils.for_range(builder, depth) as loop:
        for row, column, accumulator in cells:
            term = builder.fmul(emit_load(a, row, loop.index), emit_load(b, loop.index, column))
            builder.store(builder.fadd(builder.load(accumulator), term), accumulator)
    for row, column, accumulator in cells:
        builder.store(builder.load(accumulator), emit_pointer(product, row, column), align=4)


@intrinsic(prefer_literal=True)
def _multiply_tile(
    typing_context: Any, height: Any, width: Any, a: Any, b: Any, product: Any, top: Any, left: Any, accumulate: Any
) -> Any:
    """Compute the `height` x `width` tile of a @ b at (top, left). Indices beyond the matrix are clamped."""
    return numba.void(height, width, a, b, product, numba.int64, numba.int64, numba.boolean), _emit_tile_product


@jit_compile
def multiply_stacks(a: np.ndarray, b: np.ndarray, product: np.ndarray, accumulate: bool = False) -> None:
    """Write a @ b to `product` in each lane, or add it with `accumulate`. A 2-D `a` is shared by all lanes."""
    for left in range(0, b.shape[1], TILE_COLUMNS):
        for top in range(0, len(a), TILE_ROWS):
            _multiply_tile(TILE_ROWS, TILE_COLUMNS, a, b, product, top, left, accumulate)  # type: ignore[call-arg]


@jit_compile
def multiply_narrow_stacks(a: np.ndarray, b: np.ndarray, product: np.ndarray, accumulate: bool = False) -> None:
    """Like `multiply_stacks` with a transposed tile, which is faster for a product with few columns."""
    for left in range(0, b.shape[1], TILE_ROWS):
        for top in range(0, len(a), TILE_COLUMNS):
            _multiply_tile(TILE_COLUMNS, TILE_ROWS, a, b, product, top, left, accumulate)  # type: ignore[call-arg]


def _emit_row_sum(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
    *arrays, start, end, offset = arguments
    stack, indices, weights, output = (
        array.data for _, array in _unpack_arrays(context, builder, signature.args, arrays)
    )
    row_type = ir.VectorType(ir.FloatType(), TILE_COLUMNS * LANES)
    total = cgutils.alloca_once_value(builder, row_type(None))
    with cgutils.for_range(builder, end, start=start) as loop:
        index, weight = (builder.load(builder.gep(array, [loop.index])) for array in (indices, weights))
        row = builder.load(builder.gep(builder.bitcast(stack, row_type.as_pointer()), [index]), align=4)
        term = builder.fmul(row, emit_broadcast(builder, weight, row_type))
        builder.store(builder.fadd(builder.load(total), term), total)
    builder.store(builder.load(total), builder.bitcast(builder.gep(output, [offset]), row_type.as_pointer()), align=4)


@intrinsic
def sum_rows(
    typing_context: Any, stack: Any, indices: Any, weights: Any, output: Any, start: Any, end: Any, offset: Any
) -> Any:
    """Write weights[start:end] @ stack[indices[start:end]] to output.flat[offset:].

    `stack` must have TILE_COLUMNS columns, and all arrays must be contiguous.
    """
    return numba.void(stack, indices, weights, output, *[numba.int64] * 3), _emit_row_sum


@jit_compile
def transpose_stack(stack: np.ndarray) -> np.ndarray:
    return stack.transpose(1, 0, 2)


@jit_compile
def pack_lanes(matrices: np.ndarray, stack: np.ndarray) -> None:
    """Copy up to LANES `matrices` into the lanes of `stack`, and zero the remaining lanes."""
    source, target = matrices.reshape(len(matrices), -1), stack.reshape(-1, LANES)
    for i in range(len(target)):
        for lane in range(LANES):
            target[i, lane] = source[lane, i] if lane < len(source) else 0


@jit_compile
def unpack_lanes(stack: np.ndarray, matrices: np.ndarray) -> None:
    """Copy the first lanes of `stack` into `matrices`."""
    source, target = stack.reshape(-1, LANES), matrices.reshape(len(matrices), -1)
    for lane in range(len(target)):
        for i in range(len(source)):
            target[lane, i] = source[i, lane]


@jit_compile
def copy_rows(source: np.ndarray, target: np.ndarray) -> None:
    """Copy `source` into the first rows of `target`, faster than Numba's slice assignment."""
    for i in range(source.size):
        target.flat[i] = source.flat[i]


@jit_compile
def exp(x: float32) -> float32:
    """Return exp(x) = 2^n exp(r) for |x| < 80. Unlike the C library's exp, it lets LLVM vectorize the calling loop."""
    n = np.floor(x * float32(1 / np.log(2)) + float32(0.5))
    r = x - n * float32(np.log(2))
    series = float32(1 / 24) + r * (float32(1 / 120) + r * float32(1 / 720))
    series = float32(1) + r * (float32(1) + r * (float32(1 / 2) + r * (float32(1 / 6) + r * series)))
    return series * np.int32((np.int32(n) + 127) << 23).view(float32)


@jit_compile
def sigmoid(x: float32) -> float32:
    limit = float32(40)
    return float32(1) / (float32(1) + exp(limit if x < -limit else -limit if x > limit else -x))


@jit_compile
def tanh(x: float32) -> float32:
    return float32(2) * sigmoid(float32(2) * x) - float32(1)
