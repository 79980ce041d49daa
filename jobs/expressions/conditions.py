"""The SQL conditions under which one operator, cast or function call fails."""

from collections.abc import Mapping

import pyarrow as pa
from sqlglot import exp

from jobs.expressions.scope import ExpressionScope, get_operands
from jobs.kernels.types import TIMESTAMP, format_type, is_numeric
from schemas.sql_parser import get_function_name

OVERFLOW, CONVERSION = "overflows", "cannot convert its input"
COMPARISONS = exp.EQ | exp.NEQ | exp.GT | exp.GTE | exp.LT | exp.LTE | exp.Between
ARITHMETIC = exp.Add | exp.Sub | exp.Mul | exp.Div | exp.IntDiv | exp.Mod | exp.Neg
TRY_FUNCTION_BY_OPERATOR: dict[type, str] = {exp.Add: "try_add", exp.Sub: "try_subtract", exp.Mul: "try_multiply"}
INTEGER_BITS: dict[pa.DataType, int] = {pa.int8(): 8, pa.int16(): 16, pa.int32(): 32, pa.int64(): 64}
_CAST_FUNCTIONS = set("tinyint smallint int bigint float double decimal boolean date timestamp".split())  # noqa: SIM905
# These cast a string argument to a number. Some return null outside their domain, which is not a failure.
MATH_FUNCTIONS = """
    abs acos asin atan atan2 bround cbrt ceil ceiling cos degrees exp expm1 floor hypot ln log log10 log1p log2 mod
    negative pmod pow power radians rint round sign signum sin sqrt tan tanh timestamp_seconds width_bucket
""".split()  # noqa: SIM905
# These return null only for an argument that is null or cannot be converted.
_DATETIME_FUNCTIONS = """
    add_months date_add date_diff date_format date_sub dateadd datediff day dayname dayofmonth dayofweek dayofyear
    from_unixtime from_utc_timestamp hour last_day make_date make_timestamp minute month monthname months_between
    quarter second to_date to_timestamp to_timestamp_ltz to_timestamp_ntz to_unix_timestamp to_utc_timestamp
    unix_timestamp weekday weekofyear year
""".split()  # noqa: SIM905
# A timestamp is a 64-bit count of microseconds.
_MAX_EPOCH_BY_FUNCTION = {"timestamp_seconds": 9.2e12, "timestamp_millis": 9.2e15}


def get_value_operands(node: exp.Expr) -> list[exp.Expr]:
    """Return the operands of `node`, except the unit keyword of a call such as `datediff(HOUR, a, b)`."""
    operands = get_operands(node)
    has_unit = len(operands) == 3 and get_function_name(node) in ("date_add", "dateadd", "date_diff", "datediff")
    return operands[has_unit:]


def find_conditions(scope: ExpressionScope, node: exp.Expr) -> Mapping[str, str]:
    """Map OVERFLOW or CONVERSION to the SQL condition under which `node` itself, not an operand, fails that way."""
    name, operands, result = get_function_name(node), get_value_operands(node), scope.get_sql(node)
    if type(node) is exp.Cast or name in _CAST_FUNCTIONS:
        return _find_cast_conditions(scope.get_sql(operands[0]), scope.get_type(operands[0]), scope.get_type(node))
    if isinstance(node, COMPARISONS) or name in _DATETIME_FUNCTIONS:
        types = [scope.get_type(operand) for operand in operands]
        if not name and len({data_type == pa.string() for data_type in types}) < 2:
            return {}
        if name not in ("make_date", "make_timestamp") and pa.string() not in types:
            return {}
        not_missing = [
            _make_not_missing_condition(scope.get_sql(operand), scope.get_type(operand)) for operand in operands
        ]
        return {CONVERSION: " AND ".join([f"{result} IS NULL", *not_missing])}
    if name in _MAX_EPOCH_BY_FUNCTION and is_numeric(scope.get_type(operands[0])):
        return {OVERFLOW: f"abs(double({scope.get_sql(operands[0])})) > {_MAX_EPOCH_BY_FUNCTION[name]}"}
    if not isinstance(node, ARITHMETIC) and name not in MATH_FUNCTIONS:
        return {}
    strings = [scope.get_sql(operand) for operand in operands if scope.get_type(operand) == pa.string()]
    if strings and is_numeric(scope.get_type(node)):
        unparsed = (_find_cast_conditions(string, pa.string(), pa.float64())[CONVERSION] for string in strings)
        return {CONVERSION: " OR ".join(unparsed)}
    overflow = _find_overflow_condition(scope, node)
    return {OVERFLOW: overflow} if overflow else {}


def _find_overflow_condition(scope: ExpressionScope, node: exp.Expr) -> str | None:
    name, operands, result = get_function_name(node), get_operands(node), scope.get_sql(node)
    arguments, data_type = [scope.get_sql(operand) for operand in operands], scope.get_type(node)
    try_function = TRY_FUNCTION_BY_OPERATOR.get(type(node))
    if try_function and pa.types.is_decimal(data_type):
        return " AND ".join([f"{result} IS NULL", *(f"{argument} IS NOT NULL" for argument in arguments)])
    if data_type not in INTEGER_BITS or node.is_number:
        return None
    if try_function:
        is_safe = _get_max_bits(scope, node) <= INTEGER_BITS[data_type]
        return None if is_safe else f"{result} IS NOT NULL AND {try_function}({', '.join(arguments)}) IS NULL"
    # Negation overflows only for a type's minimum value.
    is_negation = isinstance(node, exp.Neg | exp.IntDiv) or name in ("abs", "negative")
    if is_negation and scope.get_type(operands[0]) in INTEGER_BITS:
        return " AND ".join(f"{value} < 0" for value in [result, *arguments])
    return None


def _get_max_bits(scope: ExpressionScope, node: exp.Expr) -> int:
    """Return an upper bound on the bit width of an integer node's exact value, to omit checks that cannot fail."""
    node = node.unnest()
    if node.is_int:
        return abs(node.to_py()).bit_length() + 1
    if type(node) in TRY_FUNCTION_BY_OPERATOR:
        left, right = (_get_max_bits(scope, operand) for operand in get_operands(node))
        return left + right if isinstance(node, exp.Mul) else max(left, right) + 1
    if get_function_name(node) == "bigint" and scope.get_type(node.expressions[0]) in INTEGER_BITS:
        return _get_max_bits(scope, node.expressions[0])
    return INTEGER_BITS.get(scope.get_type(node), 64)


def _make_not_missing_condition(value: str, data_type: pa.DataType) -> str:
    """Return SQL that tests for a non-missing `value`. A blank string is missing, as in a raw file."""
    return f"trim({value}) <> ''" if data_type == pa.string() else f"{value} IS NOT NULL"


def _find_cast_conditions(value: str, source: pa.DataType, target: pa.DataType) -> Mapping[str, str]:
    if source == target or target in (pa.string(), pa.binary()):
        return {}
    if pa.types.is_list(source) and pa.types.is_list(target):
        conditions = _find_cast_conditions("_element", source.value_type, target.value_type)
        return {
            failure_kind: f"exists({value}, _element -> {condition})" for failure_kind, condition in conditions.items()
        }
    if pa.types.is_map(source) and pa.types.is_map(target):
        value_types = pa.list_(source.item_type), pa.list_(target.item_type)
        return _find_cast_conditions(f"map_values({value})", *value_types)
    if pa.types.is_struct(source) and pa.types.is_struct(target):
        conditions_by_kind: dict[str, list[str]] = {}
        for field, target_field in zip(source, target, strict=True):
            member = f"{value}.`{field.name.replace('`', '``')}`"
            for failure_kind, condition in _find_cast_conditions(member, field.type, target_field.type).items():
                conditions_by_kind.setdefault(failure_kind, []).append(condition)
        return {failure_kind: " OR ".join(conditions) for failure_kind, conditions in conditions_by_kind.items()}
    if target in INTEGER_BITS and (is_numeric(source) or source == TIMESTAMP):
        is_widening = INTEGER_BITS.get(source, 128) < INTEGER_BITS[target]
        condition = f"{value} IS NOT NULL AND try_cast({value} AS {format_type(target)}) IS NULL"
        return {} if is_widening else {OVERFLOW: condition}
    if is_numeric(source) and target in (pa.float64(), pa.float32(), pa.bool_()):
        return {}
    # The cast comes first, because it is computed anyway and almost always decides the condition.
    is_null = f"CAST({value} AS {format_type(target)}) IS NULL"
    return {CONVERSION: f"{is_null} AND {_make_not_missing_condition(value, source)}"}
