"""Promotion of integer arithmetic to 64 bits, where that affects only results that would overflow."""

from collections.abc import Iterator

import pyarrow as pa
from sqlglot import exp

from jobs.expressions.conditions import (
    ARITHMETIC,
    COMPARISONS,
    INTEGER_BITS,
    MATH_FUNCTIONS,
    TRY_FUNCTION_BY_OPERATOR,
)
from jobs.expressions.scope import ExpressionScope, get_operands
from schemas.sql_parser import get_function_name, get_span

# The value of these does not depend on the width of an integer operand.
_WIDTH_INDEPENDENT_NODES = ARITHMETIC | COMPARISONS | exp.Paren | exp.Connector | exp.Not | exp.Case | exp.If
_WIDTH_INDEPENDENT_FUNCTIONS = {
    *MATH_FUNCTIONS, "coalesce", "nvl", "if", "least", "greatest", "bigint", "double", "string",
    "timestamp_millis", "timestamp_micros",
}  # fmt: skip


def widen_integers(scope: ExpressionScope) -> str:
    """Return the text of `scope` with the left operand of each narrow +, - and * wrapped in `bigint(...)`."""

    def find_spans(node: exp.Expr) -> Iterator[tuple[int, int]]:
        name = get_function_name(node)
        is_cast = isinstance(node, exp.Cast) and node.to.is_type("bigint", "double", "text")
        if not (is_cast or isinstance(node, _WIDTH_INDEPENDENT_NODES) or name in _WIDTH_INDEPENDENT_FUNCTIONS):
            return
        if not node.find(*TRY_FUNCTION_BY_OPERATOR):
            return
        data_type = None if isinstance(node, exp.If) else scope.get_type(node)
        # A decimal's scale depends on its operands' widths, and date arithmetic rejects a 64-bit offset.
        if data_type is not None and (pa.types.is_decimal(data_type) or pa.types.is_date(data_type)):
            return
        operands = get_operands(node)
        if name in ("round", "bround", "ceil", "ceiling", "floor"):
            operands = operands[:1]  # The scale must be an int.
        is_narrow = INTEGER_BITS.get(data_type, 64) < 64
        if is_narrow and type(node) in TRY_FUNCTION_BY_OPERATOR and (span := get_span(node.this)):
            yield span
        for operand in operands:
            yield from find_spans(operand)

    insertions = [pair for start, end in find_spans(scope.tree) for pair in ((start, "bigint("), (end, ")"))]
    text = scope.text
    for offset, inserted in sorted(insertions, reverse=True):
        text = text[:offset] + inserted + text[offset:]
    return text
