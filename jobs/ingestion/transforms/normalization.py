"""Normalization of scanned rows to a table's stored columns: `derive`, required columns and times."""

from collections.abc import Collection
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from jobs.engines.joins import left_join
from jobs.engines.projection import InvalidExpressionError, add_expressions, plan_expression
from jobs.engines.relation import Relation
from jobs.ingestion.records import MIN_TIME, NO_TIME, UNREADABLE, TableSnapshot
from jobs.ingestion.table_plans import TablePlan
from jobs.ingestion.transforms.columns import compute_days, concatenate_strings, get_column, reject_rows, set_column
from jobs.ingestion.transforms.snapshots import read_ingested_table
from jobs.kernels.casts import cast_values
from jobs.kernels.types import TIMESTAMP, TIMESTAMP_NTZ, format_type
from schemas.errors import UserError
from schemas.reserved_names import DERIVE_FAILURE_COLUMN

# Reserved names, for the results of the expression that is being evaluated.
_VALUE_COLUMN, _FAILURE_COLUMN = "_at_key1", "_at_key2"


def normalize_rows(rows: Relation, table_plan: TablePlan) -> Relation:
    """Add the row number and the derived columns to scanned `rows`, and reject the incomplete rows."""
    if name := table_plan.table.row_number:
        rows = rows.map(lambda table: set_column(table, name, pc.add(table["_row"], 1)))
    return derive_columns(rows, table_plan).map(partial(reject_incomplete_rows, table_plan))


def derive_columns(rows: Relation, table_plan: TablePlan) -> Relation:
    """Add the columns of `tables.NAME.derive`, and reject the rows on which an expression fails.

    Raises:
        UserError: If an expression is invalid, or a time column is not a timestamp.
    """
    table = table_plan.table
    for name, expression in table.derive.items():
        spec_key = f"tables.{table_plan.name}.derive.{name}"
        try:
            # The stored digests depend on the column's type.
            planned = plan_expression(rows.schema, expression, spec_key, keep_type=True)
        except InvalidExpressionError as error:
            raise UserError(f"{spec_key}: {error.reason}") from None
        rows = add_expressions(rows, {(_VALUE_COLUMN, _FAILURE_COLUMN): planned})
        rows = rows.map(partial(_store_derived_column, name, spec_key))
    if DERIVE_FAILURE_COLUMN in rows.schema.names:
        rows = rows.map(partial(_reject_failed_rows, table_plan))
    for name in dict.fromkeys(filter(None, [table_plan.time_column, table.valid_from])):
        data_type = get_column(rows.schema.empty_table(), name).type
        if name in table.derive and data_type in (pa.date32(), TIMESTAMP_NTZ, pa.string()):
            rows = rows.map(partial(_cast_derived_time, table_plan, name))
        elif data_type != TIMESTAMP:
            raise UserError(
                f"tables.{table_plan.name}: '{name}' is the time column, but its type is {format_type(data_type)}. "
                "Declare it as a timestamp, or derive one, as with timestamp_seconds(...)."
            )
    return rows


def _store_derived_column(name: str, spec_key: str, rows: pa.Table) -> pa.Table:
    """Rename the value to `name`, and describe a row's first overflow or failed cast in `DERIVE_FAILURE_COLUMN`."""
    rows = set_column(rows.drop_columns(_VALUE_COLUMN), name, rows[_VALUE_COLUMN])
    if _FAILURE_COLUMN not in rows.column_names:
        return rows
    failures = concatenate_strings(f"{spec_key}: ", rows[_FAILURE_COLUMN])
    if DERIVE_FAILURE_COLUMN in rows.column_names:
        failures = pc.coalesce(rows[DERIVE_FAILURE_COLUMN], failures)
    return set_column(rows.drop_columns(_FAILURE_COLUMN), DERIVE_FAILURE_COLUMN, failures)


def _reject_failed_rows(table_plan: TablePlan, rows: pa.Table) -> pa.Table:
    has_failed = rows[DERIVE_FAILURE_COLUMN].is_valid()
    rows = reject_rows(rows, table_plan, has_failed, UNREADABLE, lambda rejected: rejected[DERIVE_FAILURE_COLUMN])
    return rows.drop_columns(DERIVE_FAILURE_COLUMN)


def _cast_derived_time(table_plan: TablePlan, name: str, rows: pa.Table) -> pa.Table:
    def describe_values(rejected_rows: pa.Table) -> pa.Array:
        texts = cast_values(get_column(rejected_rows, name), pa.string())
        return concatenate_strings(f"'{name}' is derived as '", texts, "', which is not a time")

    values = get_column(rows, name)
    times = cast_values(values, TIMESTAMP)
    is_invalid = pc.and_(values.is_valid(), times.is_null())
    return set_column(reject_rows(rows, table_plan, is_invalid, UNREADABLE, describe_values), name, times)


def reject_incomplete_rows(table_plan: TablePlan, rows: pa.Table) -> pa.Table:
    """Reject the rows that have a null in a required column."""
    for name in table_plan.required_columns:
        if (values := get_column(rows, name)).null_count:
            rows = reject_rows(rows, table_plan, values.is_null(), UNREADABLE, f"'{name}' is empty")
    return rows


def assign_times(
    rows: Relation, table_plan: TablePlan, time_table: TableSnapshot | None, time_days: Collection[int] | None = None
) -> Relation:
    """Add `_at`, `_time` and `_day` if the table is dated. `_time` equals `_at` until page times are aligned.

    A table with a time join is joined with the `time_days` of `time_table`, by default with all days. Its unmatched
    rows are rejected as `NO_TIME`.
    """
    if not table_plan.is_dated:
        return rows
    if (time_join := table_plan.time_join) and time_table:
        time_key = time_join.table_plan.table.key
        time_rows = read_ingested_table(time_table, time_days, [*time_key, "_at"])
        detail = f"table '{time_join.table_plan.name}' has no row with its {', '.join(time_join.join_columns)}"
        rows = left_join(rows, time_rows, time_join.join_columns, time_key, ["_at"])
        rows = rows.map(lambda table: reject_rows(table, table_plan, table["_at"].is_null(), NO_TIME, detail))
    else:
        rows = rows.map(partial(_add_own_times, table_plan))
    return rows.map(lambda table: set_page_times(table, table["_at"], table_plan))


def _add_own_times(table_plan: TablePlan, rows: pa.Table) -> pa.Table:
    if table_plan.is_row_ordered:
        return set_column(rows, "_at", rows["_row"])
    times = get_column(rows, table_plan.time_column or table_plan.table.valid_from or "")
    return set_column(rows, "_at", times.cast(pa.int64()).fill_null(MIN_TIME))


def set_page_times(rows: pa.Table, times: pa.ChunkedArray, table_plan: TablePlan) -> pa.Table:
    """Set `_time` to `times`, and `_day` to their days."""
    return set_column(set_column(rows, "_time", times), "_day", compute_days(times, table_plan))
