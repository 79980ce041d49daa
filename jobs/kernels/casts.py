"""Spark's CAST with ANSI mode off, and its TRY_CAST, in the UTC time zone."""

from collections.abc import Callable
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import make_contiguous, view_numbers, wrap_lists, wrap_numbers
from ctr_models.common.columns import ArrowColumn
from jobs.kernels.lists import unwrap_lists
from jobs.kernels.string_formatters import format_values
from jobs.kernels.string_parsers import DECIMAL_CONTEXT, parse_strings, round_decimal
from jobs.kernels.strings import map_python
from jobs.kernels.types import format_type, is_numeric

MICROSECONDS_PER_SECOND = 10**6
MICROSECONDS_PER_DAY = 86_400 * MICROSECONDS_PER_SECOND


def cast_values(values: pa.Array | pa.ChunkedArray, target_type: pa.DataType) -> pa.Array:
    """Return `CAST(values AS target_type)`. Raises TypeError if Spark has no such cast.

    An invalid string gives null. An integer that is out of range wraps, and a floating-point number saturates.
    """
    return _cast(make_contiguous(values), target_type, is_strict=False)


def try_cast_values(values: pa.Array | pa.ChunkedArray, target_type: pa.DataType) -> pa.Array:
    """Return `TRY_CAST(values AS target_type)`, which is also null on overflow and for '1.5' as an integer."""
    return _cast(make_contiguous(values), target_type, is_strict=True)


def to_numpy(values: pa.Array) -> np.ndarray:
    """Return a view of an integer or floating-point array, with arbitrary values in place of nulls."""
    return view_numbers(values, f"{'f' if pa.types.is_floating(values.type) else 'i'}{values.type.byte_width}")


def map_numpy(function: Callable[[np.ndarray], np.ndarray], values: pa.Array) -> pa.Array:
    """Apply the elementwise `function` to the numbers that store `values`, and keep the nulls."""
    with np.errstate(all="ignore"):
        results = function(to_numpy(values))
    return wrap_numbers(results, nulls_from=values)


def keep_where(condition: ArrowColumn, values: ArrowColumn) -> ArrowColumn:
    """Return `values` where `condition` is true, and null elsewhere."""
    if isinstance(condition, pa.Array) and condition.true_count == len(values):
        return values
    return pc.if_else(condition, values, pa.scalar(None, values.type))


def copy_nulls(source: pa.Array, values: pa.Array) -> pa.Array:
    """Return `values`, with null where `source` is null."""
    return keep_where(source.is_valid(), values) if source.null_count else values


def rescale_decimals(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Round decimal `values` half up to the scale of `target`, with null where they exceed its precision."""
    integer_digits = target.precision - target.scale
    if values.type.scale > target.scale:
        values = values.cast(pa.decimal256(values.type.precision + 1, values.type.scale))
        values = pc.round(values, target.scale, "half_towards_infinity")
    if values.type.precision - values.type.scale > integer_digits:
        limit = pa.scalar(Decimal(10**integer_digits), values.type)
        values = keep_where(pc.less(pc.abs(values), limit), values)
    return values.cast(target, safe=False)


def _cast(values: pa.Array, target: pa.DataType, is_strict: bool) -> pa.Array:
    source = values.type
    if source == target:
        return values
    if source == pa.null():
        return pa.nulls(len(values), target)
    if target == pa.string():
        if is_strict and pa.types.is_decimal(source):
            return map_python("{:f}".format, values, target)
        return format_values(values)
    if pa.types.is_nested(source) and source.id == target.id:
        return _cast_nested(values, target, is_strict)
    if target == pa.binary() and source == pa.string():
        return values.view(target)
    if target == pa.binary() and pa.types.is_integer(source):
        return map_python(lambda value: value.to_bytes(source.byte_width, signed=True), values, target)
    if is_numeric(target) or pa.types.is_temporal(target) or target == pa.bool_():
        if source == pa.string():
            return parse_strings(values, target, is_strict)
        if pa.types.is_temporal(source):
            return _cast_datetimes(values, target, is_strict)
        if source == pa.bool_() and pa.types.is_timestamp(target):
            return values.cast(pa.int64()).view(target)
        if (is_numeric(source) or source == pa.bool_()) and target != pa.date32():
            return _cast_numbers(values.cast(pa.int8()) if source == pa.bool_() else values, target, is_strict)
    raise TypeError(f"Cannot cast {format_type(source)} to {format_type(target)}")


def _cast_nested(values: pa.Array, target: pa.DataType, is_strict: bool) -> pa.Array:
    if pa.types.is_struct(target):
        if len(values.type) != len(target):
            raise TypeError(f"Cannot cast {format_type(values.type)} to {format_type(target)}")
        fields = [_cast(child, field.type, is_strict) for child, field in zip(values.flatten(), target, strict=True)]
        return pa.StructArray.from_arrays(fields, fields=list(target), mask=values.is_null())
    elements, offsets = unwrap_lists(values)
    if pa.types.is_list(target):
        return wrap_lists(_cast(elements, target.value_type, is_strict), offsets, values)
    keys, items = elements.flatten()
    keys, items = _cast(keys, target.key_type, is_strict), _cast(items, target.item_type, is_strict)
    return pa.MapArray.from_arrays(pa.array(offsets, pa.int32()), keys, items, mask=values.is_null())


def _cast_datetimes(values: pa.Array, target: pa.DataType, is_strict: bool) -> pa.Array:
    if values.type == pa.date32():
        if not pa.types.is_timestamp(target):
            return pa.nulls(len(values), target)
        days = values.view(pa.int32()).cast(pa.int64())
        is_in_range = pc.less_equal(pc.abs(days), 2**63 // MICROSECONDS_PER_DAY)
        return pc.multiply(keep_where(is_in_range, days), MICROSECONDS_PER_DAY).view(target)
    if pa.types.is_timestamp(target):
        return values.view(target)
    if target == pa.date32():
        return map_numpy(lambda ticks: (ticks // MICROSECONDS_PER_DAY).astype(np.int32), values).view(target)
    if pa.types.is_integer(target):
        return _cast(map_numpy(lambda ticks: ticks // MICROSECONDS_PER_SECOND, values), target, is_strict=True)
    return _cast(map_numpy(lambda ticks: ticks / MICROSECONDS_PER_SECOND, values), target, is_strict)


def _cast_numbers(values: pa.Array, target: pa.DataType, is_strict: bool) -> pa.Array:
    source = values.type
    if pa.types.is_decimal(target):
        if not pa.types.is_floating(source):
            return rescale_decimals(
                values.cast(pa.decimal128(19, 0)) if pa.types.is_integer(source) else values, target
            )
        return map_python(lambda value: round_decimal(Decimal(str(value)), target), values, target)
    if pa.types.is_decimal(source):
        return _cast_decimals(values, target, is_strict)
    if pa.types.is_timestamp(target):
        return _cast_seconds(values, is_strict).view(target)
    if not pa.types.is_integer(target):
        return values.cast(target, safe=False)
    if pa.types.is_floating(source):
        return _truncate_floats(_cast(values, pa.float64(), is_strict), target, is_strict)
    wrapped = values.cast(target, safe=False)
    return keep_where(pc.equal(wrapped, values), wrapped) if is_strict else wrapped


def _cast_decimals(values: pa.Array, target: pa.DataType, is_strict: bool) -> pa.Array:
    if pa.types.is_floating(target):
        # Arrow's direct cast is not correctly rounded.
        return values.cast(pa.string()).cast(target)
    if target == pa.bool_():
        return pc.not_equal(values, pa.scalar(Decimal(0), values.type))
    if pa.types.is_timestamp(target):

        def to_microseconds(seconds: Decimal) -> int:
            return (int(DECIMAL_CONTEXT.multiply(seconds, MICROSECONDS_PER_SECOND)) + 2**63) % 2**64 - 2**63

        return map_python(to_microseconds, values, target)
    truncated = values.cast(pa.decimal128(38, 0), safe=False)
    wrapped = truncated.cast(target, safe=False)
    return keep_where(pc.equal(wrapped.cast(truncated.type), truncated), wrapped) if is_strict else wrapped


def _cast_seconds(seconds: pa.Array, is_strict: bool) -> pa.Array:
    """Convert `seconds` to microseconds, saturating at the limits of a bigint."""
    approximate = pc.multiply(seconds.cast(pa.float64(), safe=False), float(MICROSECONDS_PER_SECOND))
    if pa.types.is_floating(seconds.type):
        return _truncate_floats(keep_where(pc.is_finite(seconds), approximate), pa.int64(), is_strict)
    exact = pc.multiply(seconds.cast(pa.int64()), MICROSECONDS_PER_SECOND)
    is_in_range = pc.less(pc.abs(approximate), 2.0**63)
    return pc.if_else(is_in_range, exact, pc.if_else(pc.less(seconds, 0), -(2**63), 2**63 - 1))


def _truncate_floats(values: pa.Array, target: pa.DataType, is_strict: bool) -> pa.Array:
    """Convert as Java does: saturate to an int or a long with NaN as 0, and then wrap to a narrower type."""
    limits = np.iinfo(np.int64 if target == pa.int64() else np.int32)

    def saturate(numbers: np.ndarray) -> np.ndarray:
        integers = numbers.astype(limits.dtype)
        integers[numbers >= limits.max], integers[numbers <= limits.min] = limits.max, limits.min
        integers[np.isnan(numbers)] = 0
        return integers

    limit, numbers = 2 ** (target.bit_width - 1), to_numpy(values)
    if np.abs(numbers).max(initial=0) < limit - 1:
        return wrap_numbers(numbers.astype(f"i{target.byte_width}"), nulls_from=values)
    if is_strict:
        truncated = pc.trunc(values)
        is_in_range = pc.and_(pc.greater_equal(truncated, float(-limit)), pc.less_equal(truncated, float(limit - 1)))
        values = keep_where(is_in_range, values)
    return map_numpy(saturate, values).cast(target, safe=False)
