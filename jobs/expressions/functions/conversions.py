"""Explicit casts."""

import re
from collections.abc import Callable
from functools import partial

import pyarrow as pa

from jobs.expressions.coercion import BIGINT, INTERVAL, STRING, cast_node, try_cast_node
from jobs.expressions.nodes import Node, apply_kernel, require
from jobs.kernels.strings import map_python
from jobs.kernels.types import ATOMIC_TYPES_BY_NAME

_CAST_FUNCTION_NAMES = "boolean tinyint smallint int bigint float double string date timestamp".split()  # noqa: SIM905
_INTERVAL_TEXT = re.compile(r"([+|-]?)(\d{1,10}):(\d\d?)(?::(\d\d?)(?:\.(\d{1,9}))?)?", re.ASCII)
_INTERVAL_LITERAL = re.compile(r"interval\s+([+|-]?)'(.*)'\s+hour\s+to\s+(minute|second)", re.ASCII | re.IGNORECASE)


def _bind_cast(target: pa.DataType, value: Node) -> Node:
    return cast_node(value, target)


def _bind_try_cast(value: Node, target: Node) -> Node:
    """`target` is a null of the target type, or the name of an interval type."""
    interval_name = None if target.constant is None else target.constant.as_py()
    if not interval_name:
        return try_cast_node(value, target.type)
    require(value.type == STRING)
    parse = partial(_parse_interval, interval_name.split()[-1])
    return apply_kernel(lambda strings: INTERVAL.wrap_array(map_python(parse, strings, BIGINT)), INTERVAL, value)


def _parse_interval(last_unit: str, text: str) -> int | None:
    """Return the microseconds of `hours:minutes` or `hours:minutes:seconds`, whichever ends with `last_unit`."""
    text, sign = re.sub(r"\A[\0- \x7f]+|[\0- \x7f]+\Z", "", text), 1
    if (literal := _INTERVAL_LITERAL.fullmatch(text)) and literal[3].lower() == last_unit:
        text, sign = literal[2], -1 if literal[1] == "-" else 1
    match = _INTERVAL_TEXT.fullmatch(text)
    if not match or bool(match[4]) != (last_unit == "second"):
        return None
    hours, minutes, seconds = (int(field or 0) for field in match.group(2, 3, 4))
    microseconds = (hours * 3600 + minutes * 60 + seconds) * 10**6 + int((match[5] or "")[:6].ljust(6, "0"))
    microseconds *= -sign if match[1] == "-" else sign
    return microseconds if minutes < 60 and seconds < 60 and -(2**63) <= microseconds < 2**63 else None


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "cast": lambda value, target: _bind_cast(target.type, value),
    "try_cast": _bind_try_cast,
    **{name: partial(_bind_cast, ATOMIC_TYPES_BY_NAME[name]) for name in _CAST_FUNCTION_NAMES},
}
