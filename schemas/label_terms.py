"""Splits a label expression into terms: the comparisons and boolean values that its logical operators combine.

This is separate from `label_guard` so that SQLGlot is imported only for a label with several inputs.
"""

from collections.abc import Iterator
from typing import NamedTuple

from sqlglot import exp

from schemas.expressions import find_column_paths
from schemas.lineage import ColumnLineage, ColumnRef
from schemas.sql_parser import get_function_name, parse_expression

_CONNECTIVES = exp.Paren | exp.Not | exp.Connector | exp.Case | exp.If | exp.Cast
_CONNECTIVE_FUNCTIONS = {"if", "coalesce", "nvl", "ifnull", "int", "bigint", "double", "boolean"}


class LabelTerm(NamedTuple):
    columns: set[ColumnRef]
    thresholds: set[ColumnRef]
    """The columns that occur in the term only on the right of `>` or `>=`, or in a divisor."""


def find_label_terms(lineage: ColumnLineage, expression: str, derived: ColumnRef | None = None) -> Iterator[LabelTerm]:
    """Yield the terms of `expression`, expanding references to derived columns.

    If `expression` is an entry of `derive`, `derived` is the column that it computes.
    """

    def find_columns(node: exp.Expr) -> set[ColumnRef]:
        return lineage.resolve_paths(find_column_paths(node), derived)

    def find_measured_columns(node: exp.Expr) -> set[ColumnRef]:
        """Return the columns that are not thresholds: the left of a comparison, or a dividend."""
        node = node.unnest()
        if isinstance(node, exp.GT | exp.GTE | exp.Div) and find_columns(node.left):
            return find_measured_columns(node.left)
        if get_function_name(node) == "try_divide" and node.expressions:
            return find_measured_columns(node.expressions[0])
        return find_columns(node)

    def split_terms(node: exp.Expr) -> Iterator[LabelTerm]:
        columns = find_columns(node)
        column = next(iter(columns)) if isinstance(node, exp.Column) and len(columns) == 1 else None
        if isinstance(node, _CONNECTIVES) or get_function_name(node) in _CONNECTIVE_FUNCTIONS:
            for operand in node.iter_expressions():
                yield from split_terms(operand)
        elif column and (definition := lineage.get_expression(column)):
            yield from find_label_terms(lineage, definition, column)
        elif columns:
            yield LabelTerm(columns, columns - find_measured_columns(node))

    return split_terms(parse_expression(expression))
