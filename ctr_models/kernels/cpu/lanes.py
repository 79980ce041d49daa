"""A SIMD vector of LANES fp32 values as a Numba type, for loops that LLVM does not vectorize.

Offsets count the elements of a contiguous array, and are not checked.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import models, register_model

from ctr_models.kernels.cpu.simd import VECTOR_TYPE, emit_broadcast

# Untyped, because mypy would otherwise require callers to pass `typing_context`.
intrinsic: Any = numba.extending.intrinsic


class _LanesType(numba.types.Type):
    pass


_LANES_TYPE = _LanesType("Lanes")
register_model(_LanesType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, VECTOR_TYPE))


def _emit_pointer(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
    """Emit a pointer to the vector at the first two arguments, an array and an offset."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), VECTOR_TYPE.as_pointer())


@intrinsic
def broadcast_lanes(typing_context: Any, value: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        return emit_broadcast(builder, arguments[0], VECTOR_TYPE)

    return _LANES_TYPE(numba.float32), emit


@intrinsic
def load_lanes(typing_context: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        return builder.load(_emit_pointer(context, builder, signature, arguments), align=4)

    return _LANES_TYPE(array, numba.int64), emit


@intrinsic
def store_lanes(typing_context: Any, array: Any, offset: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
        builder.store(arguments[2], _emit_pointer(context, builder, signature, arguments), align=4)

    return numba.void(array, numba.int64, _LANES_TYPE), emit


@intrinsic
def multiply_add(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c in each lane."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> ir.Value:
        return builder.fadd(builder.fmul(arguments[0], arguments[1]), arguments[2])

    return _LANES_TYPE(_LANES_TYPE, _LANES_TYPE, _LANES_TYPE), emit
