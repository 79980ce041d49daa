"""Static analysis of a spec's Spark SQL expressions: the columns that they read, and disallowed constructs.

Importing SQLGlot takes over 0.1 s, so this module is imported only for a source that is not a column name.
"""

from collections.abc import Collection, Iterator

from sqlglot import exp

from schemas.sql_parser import get_function_name, parse_expression

ColumnPath = tuple[str, ...]  # The lower-cased parts of a dotted name. The last may be `*`.

_AGGREGATES = """
    any any_value approx_count_distinct approx_percentile approx_top_k approx_top_k_accumulate approx_top_k_combine
    array_agg avg bit_and bit_or bit_xor bitmap_and_agg bitmap_construct_agg bitmap_or_agg bool_and bool_or
    collect_list collect_set collect_union corr count count_if count_min_sketch covar_pop covar_samp every first
    first_value grouping grouping_id histogram_numeric hll_sketch_agg hll_union_agg kll_merge_agg_bigint
    kll_merge_agg_double kll_merge_agg_float kll_sketch_agg_bigint kll_sketch_agg_double kll_sketch_agg_float kurtosis
    last last_value listagg max max_by mean measure median min min_by mode percentile percentile_approx
    percentile_cont percentile_disc regr_avgx regr_avgy regr_count regr_intercept regr_r2 regr_slope regr_sxx regr_sxy
    regr_syy skewness some std stddev stddev_pop stddev_samp string_agg sum theta_intersection_agg theta_sketch_agg
    theta_union_agg try_avg try_sum tuple_intersection_agg_double tuple_intersection_agg_integer
    tuple_sketch_agg_double tuple_sketch_agg_integer tuple_union_agg_double tuple_union_agg_integer var_pop var_samp
    variance
"""
_WINDOW_FUNCTIONS = "counter_diff cume_dist dense_rank lag lead nth_value ntile percent_rank rank row_number"
_GENERATORS = "explode explode_outer inline inline_outer posexplode posexplode_outer stack window session_window"
_NONDETERMINISTIC = """
    rand randn random randstr uniform uuid shuffle monotonically_increasing_id spark_partition_id version
    input_file_name input_file_block_start input_file_block_length
    current_catalog current_database current_path current_schema current_user session_user user
"""
_CURRENT_TIME_FUNCTIONS = "curdate current_date current_time current_timestamp localtime localtimestamp now"
_RELATIVE_DATES = {"now", "today", "tomorrow", "yesterday"}

_WINDOW_REASON = "a window function could read future rows. Use `feedback`."
_CURRENT_TIME_REASON = "the current time differs between builds. Use the impression's time."
_REASON_BY_FUNCTION = {
    name: reason
    for names, reason in {
        _WINDOW_FUNCTIONS: _WINDOW_REASON,
        _AGGREGATES: "an aggregate function could read future rows. Use `feedback`, or an array function on a list.",
        _GENERATORS: "a generator changes the number of rows. Use the table's `explode`.",
        _NONDETERMINISTIC: "a non-deterministic function differs between builds. Use a column, or a hash of one.",
        _CURRENT_TIME_FUNCTIONS: _CURRENT_TIME_REASON,
        "java_method reflect try_reflect": "a call to a Java method cannot be checked. Use Spark's built-in functions.",
        "identifier": "a computed name cannot be checked. Use a literal column name.",
    }.items()
    for name in names.split()
}
# Spark calls these without parentheses, unless a column has that name.
_NILADIC_FUNCTIONS = {"user", "session_user", "localtime"} | {
    name for name in _REASON_BY_FUNCTION if name.startswith("current_")
}


def check_expression(expression: str, columns: Collection[str]) -> None:
    """Raise ValueError unless `expression` is a deterministic function of one row with these `columns`."""
    tree = parse_expression(expression)
    unknown_names = {path[0] for path in find_column_paths(tree)} - {name.lower() for name in columns}
    reasons = [*map(_get_rejection_reason, tree.walk()), *map(_get_unknown_name_reason, sorted(unknown_names))]
    if reason := next(filter(None, reasons), None):
        raise ValueError(f"{reason} The expression: {expression}")


def _get_unknown_name_reason(name: str) -> str | None:
    """Reject an undeclared name that Spark would resolve anyway. Spark itself reports any other undeclared name."""
    if name == "*":
        return "`*` includes the label. List the columns explicitly."
    if name.startswith("_"):
        return f"'{name}' is not a declared column."
    return _REASON_BY_FUNCTION[name] if name in _NILADIC_FUNCTIONS else None


def _get_rejection_reason(node: exp.Expr) -> str | None:
    name = get_function_name(node)
    if isinstance(node, exp.Window):
        return _WINDOW_REASON
    if isinstance(node, exp.Query | exp.Table):
        return "a subquery reads other rows. Join its table in `impressions.join`."
    if isinstance(node, exp.Parameter | exp.Placeholder):
        return "a variable cannot be checked. Use a literal value."
    if name == "unix_timestamp" and not node.expressions:
        return _CURRENT_TIME_REASON
    if isinstance(node, exp.Cast) and node.to.is_type(*exp.DataType.TEMPORAL_TYPES):
        return _CURRENT_TIME_REASON if _is_relative_date(node.this) else None
    if name in ("date", "timestamp", "to_date", "to_timestamp") and any(map(_is_relative_date, node.expressions)):
        return _CURRENT_TIME_REASON
    return _REASON_BY_FUNCTION.get(name)


def _is_relative_date(node: exp.Expr) -> bool:
    return node.is_string and node.name.strip().lower() in _RELATIVE_DATES


def find_column_paths(node: exp.Expr) -> Iterator[ColumnPath]:
    """Yield the column references in the subtree `node`, excluding lambda parameters."""
    for reference in node.find_all(exp.Column, exp.Star):
        if not isinstance(reference, exp.Column):
            if not isinstance(reference.parent, exp.Column):
                yield ("*",)
        elif not _is_lambda_parameter(reference) and not _is_datetime_unit(reference):
            path = tuple(identifier.name.lower() for identifier in reference.parts)
            subscript = reference.parent
            if isinstance(subscript, exp.Bracket) and subscript.this is reference:
                path += tuple(key.name.lower() for key in subscript.expressions if key.is_string)
            yield path


def _is_lambda_parameter(column: exp.Column) -> bool:
    scope = column.find_ancestor(exp.Lambda)
    while scope:
        if column.parts[0].name.lower() in (parameter.name.lower() for parameter in scope.expressions):
            return True
        scope = scope.find_ancestor(exp.Lambda)
    return False


def _is_datetime_unit(column: exp.Column) -> bool:
    """Whether `column` is the unit keyword in a call such as `timestampdiff(HOUR, a, b)`."""
    call = column.parent
    names = ("timestampadd", "timestampdiff", "timediff", "dateadd", "date_add", "datediff", "date_diff")
    return bool(call and get_function_name(call) in names and len(call.expressions) == 3 and column.index == 0)


def find_column_names(expression: str) -> set[str]:
    """Return the lower-cased names that `expression` may read, including `_file`, and `*` for all columns.

    Both parts of `a.b` are included, since `a` may be a table's alias or a struct column. Raises ValueError on a
    syntax error.
    """
    return {name for path in find_column_paths(parse_expression(expression)) for name in path[:2]}
