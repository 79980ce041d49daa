"""Widens an expression's integer arithmetic and generates its failure check."""

from typing import NamedTuple

import pyarrow as pa

from jobs.expressions.failures import find_failure
from jobs.expressions.scope import ExpressionScope, TypeResolver
from jobs.expressions.widening import widen_integers


class CheckedExpression(NamedTuple):
    value: str
    """SQL for the expression's value."""
    failure: str | None
    """SQL that describes a row's first failure, or is null for a valid row. None if the expression cannot fail."""


def add_checks(schema: pa.Schema, expression: str, keep_type: bool, infer_type: TypeResolver) -> CheckedExpression:
    """Add checks to `expression`, which must be valid on `schema`. With `keep_type`, its type cannot change."""
    scope = ExpressionScope(schema, expression, infer_type)
    widened = ExpressionScope(schema, widen_integers(scope), infer_type)
    if widened.text != expression and not (keep_type and widened.get_type(widened.tree) != scope.get_type(scope.tree)):
        scope = widened
    return CheckedExpression(scope.text, find_failure(scope, scope.tree))
