"""The allowlist. Each entry takes the nodes of a call's arguments, checks their types and returns the call's node."""

from collections.abc import Callable

from jobs.expressions.functions import arithmetic, arrays, conversions, datetimes, logic, mathematics, patterns, strings
from jobs.expressions.nodes import Node

FUNCTIONS: dict[str, Callable[..., Node]] = {
    name: bind
    for module in (logic, arithmetic, mathematics, conversions, strings, patterns, arrays, datetimes)
    for name, bind in module.FUNCTIONS.items()
}
