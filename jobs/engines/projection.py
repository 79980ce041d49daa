"""Adds the values of users' expressions to a relation.

Both engines evaluate an expression on the allowlist with Arrow kernels. Any other is evaluated by Spark SQL, which
converts the rows to its own format and back.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.columns import ArrowColumn
from jobs.engines.job import Job, ShuffleBlock
from jobs.engines.relation import Consumer, Relation, create_stage_name
from jobs.engines.selection import require_spark
from schemas.errors import UserError
lazy from jobs.engines.spark.analysis import infer_spark_type
lazy from jobs.engines.spark.job import SparkJob
lazy from jobs.expressions.checks import add_checks
lazy from jobs.expressions.evaluator import UnsupportedExpressionError, evaluate_on_columns, find_columns, infer_type

type ScopeFunction = Callable[[pa.Table], pa.Table]
"""Maps rows to the columns that an expression can name."""


class InvalidExpressionError(UserError):
    def __init__(self, spec_key: str, text: str, reason: str) -> None:
        super().__init__(f"{spec_key}: '{text}' is neither a column nor a row-level expression. {reason}")
        self.reason = reason


@dataclass(frozen=True)
class PlannedExpression:
    value: str
    """SQL for the value."""
    failure: str | None
    """SQL that describes a row's overflow or failed conversion, or is null. None if the expression cannot fail."""
    data_type: pa.DataType
    column_names: tuple[str, ...] = ()
    """The columns of the scope that `evaluate_planned` reads. Empty if the expression needs Spark."""
    spark_reason: str | None = None
    """Names the function or syntax that only Spark can evaluate. None if the expression is on the allowlist."""

    @property
    def needs_spark(self) -> bool:
        return self.spark_reason is not None


def plan_expression(scope: pa.Schema, text: str, spec_key: str, keep_type: bool = False) -> PlannedExpression:
    """Check the expression `text` against the columns of `scope`. With `keep_type`, its integers are not widened.

    Raises:
        UserError: If it is invalid, or needs Spark while the embedded engine is selected. The message names `spec_key`.
    """

    def make_plan(infer: Callable[[pa.Schema, str], pa.DataType]) -> PlannedExpression:
        try:
            infer(scope, text)
        except UserError as error:
            raise InvalidExpressionError(spec_key, text, str(error)) from None
        value, failure = add_checks(scope, text, keep_type, infer)
        if failure:
            infer(scope, failure)
        return PlannedExpression(value, failure, infer(scope, value))

    try:
        planned = make_plan(infer_type)
        return replace(planned, column_names=find_columns(scope, text))
    except UnsupportedExpressionError as error:
        spark_reason = str(error)
    require_spark(spec_key, spark_reason)
    return replace(make_plan(infer_spark_type), spark_reason=spark_reason)


def evaluate_planned(
    planned: PlannedExpression, scope: pa.Table | Mapping[str, ArrowColumn], row_count: int
) -> tuple[pa.Array, pa.Array | None]:
    """Return the values of an expression that does not need Spark and, if it can fail, each row's failure or null.

    `scope` has `planned.column_names`, each with `row_count` rows. The value of a row that fails is null.
    """
    columns = {name: scope[name] for name in planned.column_names}
    if not planned.failure:
        return evaluate_on_columns((planned.value,), columns, row_count)[0], None
    values, failures = evaluate_on_columns((planned.value, planned.failure), columns, row_count)
    if failures.null_count < row_count:
        values = pc.if_else(failures.is_null(), values, pa.nulls(row_count, values.type))
    return values, failures


def add_expressions(
    rows: Relation, expressions: Mapping[tuple[str, str], PlannedExpression], get_scope: ScopeFunction | None = None
) -> Relation:
    """Append each expression's value and, if it can fail, its failure. The value of a row that fails is null.

    Args:
        expressions: By the names of their two columns, which `rows` must not have.
        get_scope: By default, the expressions can name all columns of `rows`.
    """
    get_scope = get_scope or (lambda table: table)
    if on_arrow := {names: planned for names, planned in expressions.items() if not planned.needs_spark}:
        rows = rows.map(partial(_evaluate_on_arrow, on_arrow, get_scope))
    if on_spark := {names: planned for names, planned in expressions.items() if planned.needs_spark}:
        rows = _evaluate_on_spark(on_spark, get_scope, rows)
    return rows


def _evaluate_on_arrow(
    expressions: Mapping[tuple[str, str], PlannedExpression], get_scope: ScopeFunction, rows: pa.Table
) -> pa.Table:
    scope = get_scope(rows)
    for (value_name, failure_name), planned in expressions.items():
        values, failures = evaluate_planned(planned, scope, rows.num_rows)
        if failures is not None:
            rows = rows.append_column(failure_name, failures)
        rows = rows.append_column(value_name, values)
    return rows


def _evaluate_on_spark(
    expressions: Mapping[tuple[str, str], PlannedExpression], get_scope: ScopeFunction, rows: Relation
) -> Relation:
    schema, sql_texts = rows.schema, []
    for (value_name, failure_name), planned in expressions.items():
        if planned.failure:
            schema = schema.append(pa.field(failure_name, pa.string()))
        schema = schema.append(pa.field(value_name, planned.data_type))
        sql_texts.append((planned.value, planned.failure))

    def attach_scope(table: pa.Table) -> pa.Table:
        scope = get_scope(table)
        return pa.table([*table.columns, *scope.columns], names=[*table.column_names, *scope.column_names])

    inputs, passed_count = rows.map(attach_scope), len(rows.schema)

    def run(job: Job, consume: Consumer) -> list[Any]:
        assert isinstance(job, SparkJob)
        stage = create_stage_name()

        def send_tables(tables: Iterator[pa.Table]) -> Iterator[ShuffleBlock]:
            return (ShuffleBlock(stage, 0, "rows", table) for table in tables)

        inputs.run(job, send_tables)
        return job.run_sql_stage(stage, inputs.schema, passed_count, sql_texts, schema, consume)

    return Relation(schema, rows.row_count, run, needs_spark=True)
