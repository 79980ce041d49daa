"""Comparisons, boolean operators and conditionals."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jobs.expressions.coercion import (
    BOOLEAN,
    DOUBLE,
    INTEGER_TYPES,
    INTERVAL,
    STRING,
    VOID,
    cast_node,
    is_atomic,
    to_boolean,
    unify_types,
)
from jobs.expressions.nodes import Batch, Node, apply_kernel, make_literal, require
from jobs.kernels.scalars import fill_nulls, make_scalar

# A branch that fewer than this fraction of the rows take is evaluated only on those rows.
_SPARSE_BRANCH_FRACTION = 1 / 16


def compare_values(function_name: str, left: Any, right: Any) -> pa.Array:
    """Call an Arrow comparison with Spark's ordering, in which NaN equals itself and exceeds every other number."""
    results = pc.call_function(function_name, [left, right])
    if not pa.types.is_floating(left.type):
        return results
    nan_flags = [pc.is_nan(left), pc.is_nan(right)]
    has_nan = pc.or_(*nan_flags)
    return pc.if_else(has_nan, pc.call_function(function_name, nan_flags), results) if has_nan.true_count else results


def _coerce_operands(left: Node, right: Node, is_equality: bool) -> list[Node]:
    types = {left.type, right.type}
    require(all(map(is_atomic, types)))
    if types == {VOID}:
        target = BOOLEAN
    elif STRING in types and len(types - {VOID}) == 2:
        (target,) = types - {STRING}
        target = DOUBLE if pa.types.is_decimal(target) else target
    elif is_equality and BOOLEAN in types and types.intersection(INTEGER_TYPES):
        (target,) = types - {BOOLEAN}
    else:
        return unify_types([left, right])
    return [cast_node(left, target), cast_node(right, target)]


def _bind_comparison(function_name: str, left: Node, right: Node) -> Node:
    operands = _coerce_operands(left, right, is_equality=function_name in ("equal", "not_equal"))
    return apply_kernel(partial(compare_values, function_name), BOOLEAN, *operands, accepts_scalars=True)


def _bind_null_safe_equal(left: Node, right: Node) -> Node:
    def compare(left: Any, right: Any) -> pa.Array:
        return pc.coalesce(compare_values("equal", left, right), pc.and_(pc.is_null(left), pc.is_null(right)))

    return apply_kernel(compare, BOOLEAN, *_coerce_operands(left, right, is_equality=True), accepts_scalars=True)


def _bind_connective(is_and: bool, left: Node, right: Node) -> Node:
    left, right = to_boolean(left), to_boolean(right)

    def compute(batch: Batch) -> pa.Array:
        values = batch.evaluate(left)
        if (values.false_count if is_and else values.true_count) == len(values):
            return values
        if (values.true_count if is_and else values.false_count) == len(values):
            return batch.evaluate(right)
        return (pc.and_kleene if is_and else pc.or_kleene)(values, batch.evaluate(right))

    return Node(BOOLEAN, compute)


def _bind_between(value: Node, low: Node, high: Node) -> Node:
    is_above_low = _bind_comparison("greater_equal", value, low)
    return _bind_connective(True, is_above_low, _bind_comparison("less_equal", value, high))


def _bind_in(value: Node, *candidates: Node) -> Node:
    value, *members = unify_types([value, *candidates])
    require(members and is_atomic(value.type) and value.type != VOID)
    is_floating = pa.types.is_floating(value.type)
    # Spark looks a longer list up in a hash set, which has other rules for -0.0.
    require(not is_floating or len(members) <= 10, "a list of floating-point numbers can have at most 10")
    if is_floating or any(member.constant is None for member in members):
        matches = [_bind_comparison("equal", value, member) for member in members]
        return apply_kernel(lambda *arrays: reduce(pc.or_kleene, arrays), BOOLEAN, *matches)
    value_set = pa.concat_arrays([pa.repeat(member.constant, 1) for member in members])

    def find_members(values: pa.Array) -> pa.Array:
        is_member = pc.is_in(values, value_set, skip_nulls=True)
        return pc.if_else(is_member if value_set.null_count else values.is_valid(), is_member, None)

    return apply_kernel(find_members, BOOLEAN, value)


def _select_branch(condition: Node, if_true: Node, if_false: Node) -> Node:
    def evaluate_branch(batch: Batch, branch: Node, is_taken: pa.Array) -> pa.Array:
        if branch.compute is None or is_taken.true_count >= _SPARSE_BRANCH_FRACTION * batch.row_count:
            return batch.evaluate(branch)
        values = batch.select_rows(pc.indices_nonzero(is_taken), {}).evaluate(branch)
        positions = pc.subtract(pc.cumulative_sum(is_taken.cast(pa.int64())), 1)
        return values.take(pc.if_else(is_taken, positions, None))

    def compute(batch: Batch) -> pa.Array:
        is_true = batch.evaluate(condition)
        if is_true.true_count in (0, batch.row_count) or if_true.type == VOID:
            return batch.evaluate(if_true if is_true.true_count else if_false)
        is_true = fill_nulls(is_true, False)
        true_values = evaluate_branch(batch, if_true, is_true)
        return pc.if_else(is_true, true_values, evaluate_branch(batch, if_false, pc.invert(is_true)))

    return Node(if_true.type, compute)


def _bind_case(*arguments: Node) -> Node:
    """`arguments` has a condition and a value for each branch, and then the default."""
    conditions = arguments[:-1:2]
    require(all(condition.type == BOOLEAN for condition in conditions))
    *values, result = unify_types([*arguments[1::2], arguments[-1]])
    for condition, value in reversed(list(zip(conditions, values, strict=True))):
        result = _select_branch(condition, value, result)
    return result


def _bind_null_test(is_null: bool, value: Node) -> Node:
    def test_values(values: pa.Array) -> pa.Array:
        if values.null_count:
            return values.is_null() if is_null else values.is_valid()
        return pa.repeat(make_scalar(not is_null, BOOLEAN), len(values))

    require(value.type != INTERVAL)
    return apply_kernel(test_values, BOOLEAN, value)


def _bind_coalesce(*arguments: Node) -> Node:
    *values, result = unify_types(arguments)
    for value in reversed(values):
        result = _select_branch(_bind_null_test(False, value), value, result)
    return result


def _bind_extremum(function_name: str, first: Node, second: Node, *others: Node) -> Node:
    def select(best: pa.Array, candidate: pa.Array) -> pa.Array:
        is_better = compare_values(function_name, candidate, best)
        if is_better.null_count:
            is_better = pc.coalesce(is_better, best.is_null())
        return pc.if_else(is_better, candidate, best)

    arguments = unify_types([first, second, *others], promotes_strings=False)
    require(is_atomic(arguments[0].type) and arguments[0].type != VOID)
    return apply_kernel(lambda *arrays: reduce(select, arrays), arguments[0].type, *arguments)


FUNCTIONS: dict[str, Callable[..., Node]] = {
    "=": partial(_bind_comparison, "equal"),
    "!=": partial(_bind_comparison, "not_equal"),
    "<": partial(_bind_comparison, "less"),
    "<=": partial(_bind_comparison, "less_equal"),
    ">": partial(_bind_comparison, "greater"),
    ">=": partial(_bind_comparison, "greater_equal"),
    "<=>": _bind_null_safe_equal,
    "between": _bind_between,
    "in": _bind_in,
    "and": partial(_bind_connective, True),
    "or": partial(_bind_connective, False),
    "not": lambda value: apply_kernel(pc.invert, BOOLEAN, to_boolean(value)),
    "isnull": partial(_bind_null_test, True),
    "isnotnull": partial(_bind_null_test, False),
    "case": _bind_case,
    "if": lambda condition, if_true, if_false: _bind_case(condition, if_true, if_false),
    "coalesce": _bind_coalesce,
    "nvl": lambda value, default: _bind_coalesce(value, default),
    "ifnull": lambda value, default: _bind_coalesce(value, default),
    "nvl2": lambda value, if_valid, if_null: _bind_case(_bind_null_test(False, value), if_valid, if_null),
    "nullif": lambda value, other: _bind_case(_bind_comparison("equal", value, other), make_literal(None), value),
    "least": partial(_bind_extremum, "less"),
    "greatest": partial(_bind_extremum, "greater"),
}
