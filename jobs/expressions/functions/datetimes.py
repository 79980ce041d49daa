"""Functions of dates and timestamps, in UTC."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.expressions.coercion import (
    BIGINT,
    DATE,
    INT,
    INTEGER_TYPES,
    STRING,
    cast_node,
    to_datetime,
    to_int,
    to_number,
)
from jobs.expressions.datetime_patterns import DATE_FIELDS, TIME_FIELDS, create_formatter, create_parser
from jobs.expressions.nodes import Node, apply_kernel, apply_numpy, get_constant, make_literal, require
from jobs.kernels.casts import MICROSECONDS_PER_SECOND, keep_where
from jobs.kernels.scalars import make_scalar
from jobs.kernels.strings import map_distinct
from jobs.kernels.types import TIMESTAMP, TIMESTAMP_NTZ

_DEFAULT_PATTERN = "yyyy-MM-dd HH:mm:ss"


def _bind_date_field(function: Callable[[np.ndarray], np.ndarray], value: Node) -> Node:
    return apply_numpy(lambda days: function(days.astype(np.int64)), INT, to_datetime(value, DATE))


def _bind_time_field(letter: str, value: Node) -> Node:
    return apply_numpy(TIME_FIELDS[letter], INT, to_datetime(value, TIMESTAMP))


def add_days(sign: int, date: Node, day_count: Node) -> Node:
    require(day_count.type != BIGINT)
    return apply_numpy(lambda days, counts: days + sign * counts, DATE, to_datetime(date, DATE), to_int(day_count))


def add_interval(sign: int, timestamp: Node, interval: Node) -> Node:
    def add(timestamps: pa.Array, intervals: pa.Array) -> pa.Array:
        return (pc.add if sign > 0 else pc.subtract)(timestamps.view(BIGINT), intervals.storage).view(timestamps.type)

    require(timestamp.type in (TIMESTAMP, TIMESTAMP_NTZ))
    return apply_kernel(add, timestamp.type, timestamp, interval)


def _bind_from_epoch(microseconds_per_unit: int, value: Node) -> Node:
    """Spark raises an error on overflow. The result is null instead, and the failure check reports it."""

    def convert(counts: pa.Array) -> pa.Array:
        with suppress(pa.ArrowInvalid):
            return pc.multiply_checked(counts, make_scalar(microseconds_per_unit, BIGINT)).view(TIMESTAMP)
        limit = (2**63 - 1) // microseconds_per_unit
        counts = keep_where(pc.and_(pc.greater_equal(counts, -limit), pc.less_equal(counts, limit)), counts)
        return pc.multiply(counts, microseconds_per_unit).view(TIMESTAMP)

    require(value.type in INTEGER_TYPES)
    return apply_kernel(convert, TIMESTAMP, cast_node(value, BIGINT))


def _bind_timestamp_seconds(value: Node) -> Node:
    if value.type in INTEGER_TYPES:
        return _bind_from_epoch(MICROSECONDS_PER_SECOND, value)
    require(not pa.types.is_decimal(value.type) or value.type.scale <= 6)
    return cast_node(to_number(value), TIMESTAMP)


def _bind_to_epoch(microseconds_per_unit: int, value: Node) -> Node:
    require(value.type == TIMESTAMP)
    return apply_numpy(lambda microseconds: microseconds // microseconds_per_unit, BIGINT, value)


def _bind_unix_date(value: Node) -> Node:
    require(value.type == DATE)
    return apply_kernel(lambda dates: dates.view(INT), INT, value)


def _bind_parse(target: pa.DataType, value: Node, pattern: Node | None = None) -> Node:
    if not pattern:
        return to_datetime(value, target)
    require(value.type == STRING)
    parse = create_parser(get_constant(pattern, STRING, "pattern"))
    return cast_node(apply_kernel(partial(map_distinct, parse), TIMESTAMP, value), target)


def _bind_unix_timestamp(value: Node, pattern: Node | None = None) -> Node:
    timestamp = _bind_parse(
        TIMESTAMP, value, pattern or (make_literal(_DEFAULT_PATTERN) if value.type == STRING else None)
    )
    # Unlike `unix_seconds`, this rounds toward zero.
    return apply_kernel(lambda values: pc.divide(values.view(BIGINT), MICROSECONDS_PER_SECOND), BIGINT, timestamp)


def _bind_date_format(value: Node, pattern: Node) -> Node:
    return apply_kernel(
        create_formatter(get_constant(pattern, STRING, "pattern")), STRING, to_datetime(value, TIMESTAMP)
    )


def _bind_from_unixtime(seconds: Node, pattern: Node | None = None) -> Node:
    require(seconds.type != STRING)
    pattern = pattern or make_literal(_DEFAULT_PATTERN)
    seconds = cast_node(to_number(seconds), BIGINT)
    return _bind_date_format(apply_numpy(lambda values: values * MICROSECONDS_PER_SECOND, TIMESTAMP, seconds), pattern)


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "timestamp_seconds": _bind_timestamp_seconds,
    "timestamp_millis": partial(_bind_from_epoch, 1000),
    "timestamp_micros": partial(_bind_from_epoch, 1),
    "unix_seconds": partial(_bind_to_epoch, MICROSECONDS_PER_SECOND),
    "unix_millis": partial(_bind_to_epoch, 1000),
    "unix_micros": partial(_bind_to_epoch, 1),
    "unix_date": _bind_unix_date,
    "unix_timestamp": _bind_unix_timestamp,
    "from_unixtime": _bind_from_unixtime,
    "to_date": partial(_bind_parse, DATE),
    "to_timestamp": partial(_bind_parse, TIMESTAMP),
    "try_to_timestamp": partial(_bind_parse, TIMESTAMP),
    "date_format": _bind_date_format,
    "year": partial(_bind_date_field, DATE_FIELDS["y"]),
    "quarter": partial(_bind_date_field, lambda days: (DATE_FIELDS["M"](days) + 2) // 3),
    "month": partial(_bind_date_field, DATE_FIELDS["M"]),
    "day": partial(_bind_date_field, DATE_FIELDS["d"]),
    "dayofmonth": partial(_bind_date_field, DATE_FIELDS["d"]),
    "dayofyear": partial(_bind_date_field, DATE_FIELDS["D"]),
    "dayofweek": partial(_bind_date_field, lambda days: (days + 4) % 7 + 1),
    "weekday": partial(_bind_date_field, lambda days: (days + 3) % 7),
    "hour": partial(_bind_time_field, "H"),
    "minute": partial(_bind_time_field, "m"),
    "second": partial(_bind_time_field, "s"),
    "datediff": lambda end, start: apply_numpy(np.subtract, INT, to_datetime(end, DATE), to_datetime(start, DATE)),
    "date_add": partial(add_days, 1),
    "date_sub": partial(add_days, -1),
}
