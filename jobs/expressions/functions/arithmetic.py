"""Arithmetic operators. An integer wraps on overflow, a decimal becomes null, and a division by zero is null."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.expressions.coercion import (
    BIGINT,
    DATE,
    DOUBLE,
    INTEGER_TYPES,
    INTERVAL,
    VOID,
    cast_node,
    get_decimal_type,
    to_double,
    to_number,
    unify_types,
)
from jobs.expressions.functions.datetimes import add_days, add_interval
from jobs.expressions.nodes import Batch, Node, apply_kernel, apply_numpy, require
from jobs.kernels.casts import keep_where, rescale_decimals


def _coerce_operands(left: Node, right: Node) -> list[Node]:
    """Cast both operands to one integer or floating-point type, or each to its own decimal type."""
    if (left.type == VOID) != (right.type == VOID):
        known_type = to_number(right if left.type == VOID else left).type
        left, right = (cast_node(node, known_type) if node.type == VOID else node for node in (left, right))
    operands = [to_number(left), to_number(right)]
    types = [operand.type for operand in operands]
    if any(map(pa.types.is_floating, types)) or not any(map(pa.types.is_decimal, types)):
        return unify_types(operands)
    return [_to_decimal(operand) for operand in operands]


def _to_decimal(node: Node) -> Node:
    """An integer literal gets the smallest precision that holds it."""
    if node.is_literal and node.type in INTEGER_TYPES[1:] and node.constant is not None:
        return cast_node(node, pa.decimal128(len(str(abs(node.constant.as_py()))), 0))
    return cast_node(node, get_decimal_type(node.type))


def _get_decimal_result_type(function_name: str, left: pa.DataType, right: pa.DataType) -> pa.DataType:
    if function_name == "multiply":
        precision, scale = left.precision + right.precision + 1, left.scale + right.scale
    elif function_name == "divide":
        scale = max(6, left.scale + right.precision + 1)
        precision = left.precision - left.scale + right.scale + scale
    else:
        scale = max(left.scale, right.scale)
        precision = max(left.precision - left.scale, right.precision - right.scale) + scale + 1
    if precision > 38:
        precision, scale = 38, max(38 - (precision - scale), min(scale, 6))
    return pa.decimal128(precision, scale)


def _bind_decimal_operator(function_name: str, left: Node, right: Node) -> Node:
    result_type = _get_decimal_result_type(function_name, left.type, right.type)
    # Arrow truncates a quotient, so it needs one more digit than the result for rounding.
    quotient_scale = left.type.scale + right.type.precision - right.type.scale + 1
    extra_digits = max(0, result_type.scale + 1 - quotient_scale) if function_name == "divide" else 0

    def compute(left: pa.Array, right: pa.Array) -> pa.Array:
        left = left.cast(pa.decimal256(left.type.precision + extra_digits, left.type.scale + extra_digits))
        right = right.cast(pa.decimal256(right.type.precision, right.type.scale))
        return rescale_decimals(pc.call_function(function_name, [left, right]), result_type)

    digit_count = left.type.precision + extra_digits + right.type.precision + 1
    if function_name in ("add", "subtract"):
        digit_count = max(left.type.precision, right.type.precision) + abs(left.type.scale - right.type.scale) + 1
    require(digit_count <= 72, "the exact result must have at most 72 digits")
    return apply_kernel(compute, result_type, left, right)


def _bind_operator(function_name: str, left: Node, right: Node) -> Node:
    if function_name != "multiply":
        if function_name == "add" and (left.type == INTERVAL or right.type == DATE):
            left, right = right, left
        sign = 1 if function_name == "add" else -1
        if right.type == INTERVAL:
            return add_interval(sign, left, right)
        if left.type == DATE:
            require(right.type != VOID)
            return add_days(sign, left, right)
    left, right = _coerce_operands(left, right)
    if pa.types.is_decimal(left.type):
        return _bind_decimal_operator(function_name, left, right)
    return apply_kernel(getattr(pc, function_name), left.type, left, right, accepts_scalars=True)


def _bind_try_operator(function_name: str, left: Node, right: Node) -> Node:
    require(all(node.type in (*INTEGER_TYPES, pa.float32(), DOUBLE, VOID) for node in (left, right)))
    wrapped = _bind_operator(function_name, left, right)
    if pa.types.is_floating(wrapped.type):
        return wrapped

    def discard_overflow(results: pa.Array, approximations: pa.Array) -> pa.Array:
        errors = pc.abs(pc.subtract(results.cast(DOUBLE, safe=False), approximations))
        return keep_where(pc.less(errors, 2.0 ** (results.type.bit_width - 1)), results)

    approximate = _bind_operator(function_name, to_double(left), to_double(right))
    checked = apply_kernel(discard_overflow, wrapped.type, wrapped, approximate)
    if checked.constant is not None:
        return checked
    operands = _coerce_operands(left, right)

    def compute(batch: Batch) -> pa.Array:
        values = [batch.evaluate(operand) if operand.constant is None else operand.constant for operand in operands]
        try:
            return pc.call_function(f"{function_name}_checked", values)
        except pa.ArrowInvalid:  # Some row overflows.
            return batch.evaluate(checked)

    return Node(wrapped.type, compute)


def _discard_zeros(node: Node) -> Node:
    zero = pa.scalar(0, node.type)
    return apply_kernel(lambda values: keep_where(pc.not_equal(values, zero), values), node.type, node)


def _bind_divide(left: Node, right: Node) -> Node:
    operands = _coerce_operands(to_number(left), right)
    if pa.types.is_decimal(operands[0].type):
        return _bind_decimal_operator("divide", operands[0], _discard_zeros(operands[1]))
    return apply_kernel(pc.divide, DOUBLE, to_double(left), _discard_zeros(to_double(right)), accepts_scalars=True)


def _bind_integer_divide(left: Node, right: Node) -> Node:
    require(left.type in INTEGER_TYPES and right.type in INTEGER_TYPES)
    left, right = cast_node(left, BIGINT), _discard_zeros(cast_node(right, BIGINT))
    return apply_numpy(
        lambda dividend, divisor: (dividend - np.fmod(dividend, divisor)) // divisor, BIGINT, left, right
    )


def _bind_remainder(function: Callable[..., np.ndarray], left: Node, right: Node) -> Node:
    left, right = _coerce_operands(left, right)
    require(not pa.types.is_decimal(left.type))
    return apply_numpy(function, left.type, left, _discard_zeros(right))


def _compute_positive_remainder(dividends: np.ndarray, divisors: np.ndarray) -> np.ndarray:
    remainders = np.fmod(dividends, divisors)
    if remainders.itemsize < 4:  # Java adds narrower integers as ints.
        remainders = remainders.astype(np.int32)
    return np.where(remainders < 0, np.fmod(remainders + divisors, divisors), remainders)


def _bind_sign_operator(kernel: Callable[..., pa.Array], value: Node) -> Node:
    value = to_number(value)
    return apply_kernel(kernel, value.type, value)


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "+": partial(_bind_operator, "add"),
    "-": partial(_bind_operator, "subtract"),
    "*": partial(_bind_operator, "multiply"),
    "/": _bind_divide,
    "div": _bind_integer_divide,
    "%": partial(_bind_remainder, np.fmod),
    "mod": partial(_bind_remainder, np.fmod),
    "pmod": partial(_bind_remainder, _compute_positive_remainder),
    "negative": partial(_bind_sign_operator, pc.negate),
    "abs": partial(_bind_sign_operator, pc.abs),
    "try_add": partial(_bind_try_operator, "add"),
    "try_subtract": partial(_bind_try_operator, "subtract"),
    "try_multiply": partial(_bind_try_operator, "multiply"),
    "try_divide": _bind_divide,
}
