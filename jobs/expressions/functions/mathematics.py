"""Rounding, logarithms and other functions of real numbers."""

import math
from collections.abc import Callable
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.expressions.coercion import BIGINT, BOOLEAN, DOUBLE, INT, INTEGER_TYPES, cast_node, to_double, to_number
from jobs.expressions.nodes import Node, apply_kernel, apply_numpy, get_constant, require
from jobs.kernels.casts import keep_where, rescale_decimals
from jobs.kernels.scalars import make_scalar
from jobs.kernels.string_parsers import DECIMAL_CONTEXT
lazy from jobs.kernels import logarithms


def _compute_log(values: np.ndarray) -> np.ndarray:
    """Defers the import of the kernel until an expression needs it."""
    return logarithms.compute_log(values)


def _bind_logarithm(function: Callable[[np.ndarray], np.ndarray], asymptote: float, value: Node) -> Node:
    def restrict_domain(values: pa.Array) -> pa.Array:
        is_outside = pc.less_equal(values, make_scalar(asymptote, DOUBLE))
        return keep_where(pc.invert(is_outside), values) if is_outside.true_count else values

    return apply_numpy(function, DOUBLE, apply_kernel(restrict_domain, DOUBLE, to_double(value)))


def _bind_log(first: Node, second: Node | None = None) -> Node:
    logarithm = _bind_logarithm(_compute_log, 0.0, first)
    return apply_numpy(np.divide, DOUBLE, _bind_log(second), logarithm) if second else logarithm


def _bind_power(base: Node, exponent: Node) -> Node:
    def compute_power(bases: pa.Array, exponents: pa.Array) -> pa.Array:
        # C gives 1 for these, and Java gives NaN.
        is_undefined = pc.and_(pc.equal(pc.abs(bases), 1.0), pc.invert(pc.is_finite(exponents)))
        return pc.if_else(is_undefined, math.nan, pc.power(bases, exponents))

    return apply_kernel(compute_power, DOUBLE, to_double(base), to_double(exponent))


def _bind_real_function(kernel: Callable[..., pa.Array], value: Node) -> Node:
    return apply_kernel(kernel, DOUBLE, to_double(value))


def _bind_integer_rounding(kernel: Callable[..., pa.Array], value: Node) -> Node:
    if value.type in INTEGER_TYPES:
        return cast_node(value, BIGINT)
    if not pa.types.is_decimal(value.type):
        return cast_node(_bind_real_function(kernel, value), BIGINT)
    precision, scale = value.type.precision, value.type.scale
    result_type = pa.decimal128(precision - scale + bool(scale), 0)
    wide_type = pa.decimal256(precision + 1, scale)
    return apply_kernel(
        lambda values: rescale_decimals(kernel(values.cast(wide_type)), result_type), result_type, value
    )


def _bind_round(value: Node, scale: Node | None = None) -> Node:
    value, digit_count = to_number(value), get_constant(scale, INT, "scale") if scale else 0
    require(0 <= digit_count <= 15, "the scale must be between 0 and 15")
    if value.type in INTEGER_TYPES:
        return apply_kernel(lambda values: values, value.type, value)
    if pa.types.is_decimal(value.type):
        new_scale = min(value.type.scale, digit_count)
        precision = min(value.type.precision - value.type.scale + 1 + new_scale, 38)
        return cast_node(value, pa.decimal128(precision, new_scale))
    return apply_numpy(partial(_round_half_up, digit_count), value.type, to_double(value))


def _round_half_up(digit_count: int, values: np.ndarray) -> np.ndarray:
    """Round the shortest decimal text of each value, as Spark does. That matters only near a tie."""
    scaled = np.abs(values) * 10.0**digit_count
    results = np.copysign(np.floor(scaled + 0.5), values) / 10.0**digit_count
    is_inexact = np.isfinite(values) & ~(np.abs(scaled % 1 - 0.5) > scaled * 1e-15)
    distinct, indices = np.unique(values[is_inexact], return_inverse=True)
    unit = Decimal(1).scaleb(-digit_count)
    rounded = [float(DECIMAL_CONTEXT.quantize(Decimal(repr(value)), unit)) for value in distinct.tolist()]
    results[is_inexact] = np.array(rounded)[indices]
    return results + 0.0  # A decimal has no negative zero.


def _bind_sign(value: Node) -> Node:
    return apply_numpy(lambda values: np.where(values == 0, values, np.sign(values)), DOUBLE, to_double(value))


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "floor": partial(_bind_integer_rounding, pc.floor),
    "ceil": partial(_bind_integer_rounding, pc.ceil),
    "ceiling": partial(_bind_integer_rounding, pc.ceil),
    "round": _bind_round,
    "sign": _bind_sign,
    "isnan": lambda value: apply_kernel(lambda values: pc.is_nan(values).fill_null(False), BOOLEAN, to_double(value)),
    "sqrt": partial(_bind_real_function, pc.sqrt),
    "exp": partial(_bind_real_function, pc.exp),
    "pow": _bind_power,
    "power": _bind_power,
    "ln": partial(_bind_logarithm, _compute_log, 0.0),
    "log": _bind_log,
    "log2": partial(_bind_logarithm, lambda values: _compute_log(values) / math.log(2), 0.0),
    "log10": partial(_bind_logarithm, lambda values: logarithms.compute_log10(values), 0.0),
    "log1p": partial(_bind_logarithm, np.log1p, -1.0),
}
