"""Generation of the SQL that describes an expression's first failure on a row, in Spark's order of evaluation."""

from collections.abc import Iterable

from sqlglot import exp

from jobs.expressions.conditions import CONVERSION, find_conditions, get_value_operands
from jobs.expressions.scope import NUMBER_LITERAL, ExpressionScope, get_operands
from schemas.sql_parser import get_function_name

_COALESCE_FUNCTIONS = {"coalesce", "nvl", "ifnull"}
_ARRAY_LAMBDA_FUNCTIONS = {"transform", "filter", "exists", "forall"}
_MAP_LAMBDA_FUNCTIONS = {"transform_keys", "transform_values", "map_filter"}


def _make_coalesce(failures: Iterable[str | None]) -> str | None:
    candidates = list(filter(None, failures))
    return f"coalesce({', '.join(candidates)})" if len(candidates) > 1 else next(iter(candidates), None)


def _make_if(condition: str, if_true: str | None, if_false: str | None = None) -> str | None:
    return f"if({condition}, {if_true or 'NULL'}, {if_false or 'NULL'})" if if_true or if_false else None


def find_failure(scope: ExpressionScope, node: exp.Expr, null_is_handled: str | None = None) -> str | None:
    """Return SQL that describes the first failure in `node`, or None if it cannot fail.

    An operand that Spark short-circuits cannot fail. On rows where the SQL condition `null_is_handled` is true, the
    expression tests for a failed conversion at `node`, so that is not a failure.
    """
    name, operands, sql = get_function_name(node), get_operands(node), scope.get_sql

    def visit_operand(operand: exp.Expr | None, null_is_handled: str | None = None) -> str | None:
        return find_failure(scope, operand, null_is_handled) if operand else None

    if isinstance(node, exp.Paren):
        return visit_operand(node.this, null_is_handled)
    if (isinstance(node, exp.Is) and isinstance(node.expression, exp.Null)) or name in ("isnull", "isnotnull"):
        return visit_operand(operands[0], "true")
    if isinstance(node, exp.And | exp.Or):
        is_decided = f"{sql(node.left)} <=> {isinstance(node, exp.Or)}"
        return _make_coalesce([visit_operand(node.left), _make_if(is_decided, None, visit_operand(node.right))])
    if isinstance(node, exp.Case):
        failure = visit_operand(node.args.get("default"))
        for branch in reversed(node.args["ifs"]):
            condition = f"{sql(node.this)} = {sql(branch.this)}" if node.this else sql(branch.this)
            failure = _make_coalesce(
                [visit_operand(branch.this), _make_if(condition, visit_operand(branch.args["true"]), failure)]
            )
        return _make_coalesce([visit_operand(node.this), failure])
    if name in ("if", "nvl2"):
        condition = sql(operands[0]) + (" IS NOT NULL" if name == "nvl2" else "")
        return _make_coalesce(
            [visit_operand(operands[0]), _make_if(condition, visit_operand(operands[1]), visit_operand(operands[2]))]
        )
    if name in _COALESCE_FUNCTIONS:
        # As in coalesce(to_date(x, 'a'), to_date(x, 'b')). A constant default would hide the failure.
        alternatives = [sql(operand) for operand in operands if operand.find(exp.Column)]
        has_alternative = f"coalesce({', '.join(alternatives)}) IS NOT NULL" if len(alternatives) > 1 else None
        failure = None
        for operand in reversed(operands):
            failure = _make_coalesce(
                [visit_operand(operand, has_alternative), _make_if(f"{sql(operand)} IS NULL", failure)]
            )
        return failure
    if any(isinstance(operand, exp.Lambda) for operand in operands):
        arguments = [operand for operand in operands if not isinstance(operand, exp.Lambda)]
        return _make_coalesce([*map(visit_operand, arguments), _find_lambda_failure(scope, name, operands)])
    if isinstance(node, exp.Interval | exp.Column) or NUMBER_LITERAL.fullmatch(scope.get_text(node)):
        return None
    failures = [*map(visit_operand, operands)]
    for failure_kind, condition in find_conditions(scope, node).items():
        description = _describe_failure(scope, node, failure_kind)
        if failure_kind == CONVERSION and null_is_handled:
            condition = f"({condition}) AND NOT ({null_is_handled})"
        failures.append(_make_if(condition, description))
    return _make_coalesce(failures)


def _find_lambda_failure(scope: ExpressionScope, name: str, operands: list[exp.Expr]) -> str | None:
    index = next(index for index, operand in enumerate(operands) if isinstance(operand, exp.Lambda))
    arguments, function = [scope.get_sql(operand) for operand in operands[:index]], operands[index]
    first, last = arguments[0], arguments[-1]
    parameters = [parameter.sql("spark") for parameter in function.expressions]
    key, value = f"map_keys({first})[0]", f"map_values({first})[0]"
    if name in ("aggregate", "reduce"):
        return _find_aggregate_failure(scope, arguments, operands[index:])
    if name in _ARRAY_LAMBDA_FUNCTIONS:
        parameter_examples, template = [f"{first}[0]", "0"], "transform({})"
    elif name == "zip_with":
        parameter_examples, template = [f"{first}[0]", f"{last}[0]"], "zip_with({})"
    elif name in _MAP_LAMBDA_FUNCTIONS:
        parameter_examples, template = [key, value], "map_values(transform_values({}))"
    elif name == "map_zip_with":
        parameter_examples, template = [key, value, f"map_values({last})[0]"], "map_values(map_zip_with({}))"
    else:  # The comparator of array_sort.
        parameter_examples, template = [f"{first}[0]"] * 2, None
    if not (failure := find_failure(scope.bind_lambda(function, parameter_examples), function.this)):
        return None
    if not template:
        left, right = parameters
        return f"array_min(transform({first}, {left} -> array_min(transform({first}, {right} -> {failure}))))"
    signature = f"({', '.join(parameters)})" if len(parameters) > 1 else parameters[0]
    return f"array_min({template.format(', '.join([*arguments, f'{signature} -> {failure}']))})"


def _find_aggregate_failure(scope: ExpressionScope, arguments: list[str], functions: list[exp.Expr]) -> str | None:
    """Repeat the fold with an accumulator that also carries the first failure."""
    (values, initial), merge = arguments, functions[0]
    accumulator, element = (parameter.sql("spark") for parameter in merge.expressions)
    step_failure = find_failure(scope.bind_lambda(merge, [initial, f"{values}[0]"]), merge.this)
    final_failure = None
    for finish in functions[1:]:
        if failure := find_failure(scope.bind_lambda(finish, [initial]), finish.this):
            final_failure = f"transform(array(_state.value), {finish.expressions[0].sql('spark')} -> {failure})[0]"
    if not step_failure and not final_failure:
        return None
    first_failure = _make_coalesce(["_state.failure", step_failure])
    state = f"named_struct('value', {scope.get_sql(merge.this)}, 'failure', {first_failure})"
    return (
        f"aggregate({values}, named_struct('value', {initial}, 'failure', string(NULL)), "
        f"(_state, {element}) -> transform(array(_state.value), {accumulator} -> {state})[0], "
        f"_state -> {_make_coalesce(['_state.failure', final_failure])})"
    )


def _describe_failure(scope: ExpressionScope, node: exp.Expr, failure_kind: str) -> str:
    """Return SQL for a message with the text of `node`, the kind of failure and the operands' values."""
    text = scope.get_text(node).replace("\\", "\\\\").replace("'", "\\'")
    values = [f"left(string({scope.get_sql(operand)}), 100)" for operand in get_value_operands(node)]
    return f"concat('`{text}` {failure_kind} (', concat_ws(', ', {', '.join(values)}), ')')"
