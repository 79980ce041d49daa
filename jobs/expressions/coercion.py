"""Spark's implicit type coercion with ANSI mode off, and the casts that are on the allowlist."""

import re
from collections.abc import Sequence
from functools import partial, reduce

import pyarrow as pa

from jobs.expressions.nodes import Node, UnsupportedArgumentsError, apply_kernel, require
from jobs.kernels.casts import cast_values, try_cast_values
from jobs.kernels.types import TIMESTAMP, TIMESTAMP_NTZ, is_numeric

VOID, BOOLEAN, STRING, DATE = pa.null(), pa.bool_(), pa.string(), pa.date32()
INT, BIGINT, DOUBLE = pa.int32(), pa.int64(), pa.float64()
# A day-time interval, which can only be added to or subtracted from a timestamp.
INTERVAL = pa.opaque(pa.int64(), "interval day to second", "spark")
INTEGER_TYPES = (pa.int8(), pa.int16(), INT, BIGINT)
DATETIME_TYPES = (DATE, TIMESTAMP_NTZ, TIMESTAMP)
_NUMERIC_PRECEDENCE = (*INTEGER_TYPES, pa.float32(), DOUBLE)
_INTEGER_PRECISIONS = dict(zip(INTEGER_TYPES, (3, 5, 10, 20), strict=True))


def is_atomic(data_type: pa.DataType) -> bool:
    """Whether `data_type` is one of the scalar types that functions on the allowlist accept."""
    return data_type in (VOID, BOOLEAN, STRING, *DATETIME_TYPES, *_NUMERIC_PRECEDENCE) or pa.types.is_decimal(data_type)


def _can_cast(source: pa.DataType, target: pa.DataType) -> bool:
    if source in (target, VOID):
        return True
    if pa.types.is_list(source):
        is_list = pa.types.is_list(target)
        return (is_list or target == STRING) and _can_cast(source.value_type, target.value_type if is_list else STRING)
    if not is_atomic(source) or not is_atomic(target) or target == VOID:
        return False
    if STRING in (source, target) or (source in DATETIME_TYPES) == (target in DATETIME_TYPES):
        return True
    return TIMESTAMP in (source, target) and BOOLEAN not in (source, target)


def cast_node(node: Node, target: pa.DataType) -> Node:
    if node.type == target:
        return node
    if target not in node.casts:
        _check_cast(node, target)
        node.casts[target] = apply_kernel(partial(cast_values, target_type=target), target, node)
    return node.casts[target]


def try_cast_node(node: Node, target: pa.DataType) -> Node:
    require(is_atomic(node.type))
    _check_cast(node, target)
    return apply_kernel(partial(try_cast_values, target_type=target), target, node)


def _check_cast(node: Node, target: pa.DataType) -> None:
    require(_can_cast(node.type, target))
    if node.type == STRING and node.constant is not None and target in DATETIME_TYPES:
        is_special = re.search("epoch|now|today|tomorrow|yesterday", str(node.constant), re.IGNORECASE)
        require(not is_special, "a date must be written in digits")


def to_string(node: Node) -> Node:
    require(is_atomic(node.type))
    return cast_node(node, STRING)


def to_number(node: Node) -> Node:
    """Cast a string or an untyped null to a double, as Spark does where it expects any number."""
    require(is_numeric(node.type) or node.type in (STRING, VOID))
    return node if is_numeric(node.type) else cast_node(node, DOUBLE)


def to_double(node: Node) -> Node:
    return cast_node(to_number(node), DOUBLE)


def to_int(node: Node) -> Node:
    require(node.type in (*INTEGER_TYPES, VOID))
    return cast_node(node, INT)


def to_boolean(node: Node) -> Node:
    require(node.type in (BOOLEAN, VOID))
    return cast_node(node, BOOLEAN)


def to_datetime(node: Node, target: pa.DataType) -> Node:
    require(node.type in (*DATETIME_TYPES, STRING, VOID))
    return cast_node(node, target)


def get_decimal_type(data_type: pa.DataType) -> pa.DataType:
    """Return the decimal type that Spark uses for the integer or decimal `data_type`."""
    return data_type if pa.types.is_decimal(data_type) else pa.decimal128(_INTEGER_PRECISIONS[data_type], 0)


def find_wider_type(left: pa.DataType, right: pa.DataType, promotes_strings: bool = False) -> pa.DataType:
    """Return the type to which Spark casts two values that must have the same type."""
    types = (left, right)
    if left == right or VOID in types:
        return right if left == VOID else left
    if all(map(pa.types.is_list, types)):
        return pa.list_(find_wider_type(left.value_type, right.value_type, promotes_strings))
    require(is_atomic(left) and is_atomic(right))
    for precedence in (_NUMERIC_PRECEDENCE, DATETIME_TYPES):
        if left in precedence and right in precedence:
            return max(types, key=precedence.index)
    if all(map(is_numeric, types)):
        if any(map(pa.types.is_floating, types)):
            return DOUBLE
        decimals = [get_decimal_type(data_type) for data_type in types]
        scale = max(decimal.scale for decimal in decimals)
        precision = max(decimal.precision - decimal.scale for decimal in decimals) + scale
        require(precision <= 38, "the common type must have at most 38 digits")
        return pa.decimal128(precision, scale)
    if promotes_strings and STRING in types and BOOLEAN not in types:
        return STRING
    raise UnsupportedArgumentsError


def unify_types(nodes: Sequence[Node], promotes_strings: bool = True) -> list[Node]:
    """Cast `nodes` to their common type."""
    require(nodes)
    types = sorted((node.type for node in nodes), key=lambda data_type: data_type not in (STRING, pa.list_(STRING)))
    common_type = reduce(partial(find_wider_type, promotes_strings=promotes_strings), types)
    require(common_type != INTERVAL)
    return [cast_node(node, common_type) for node in nodes]
