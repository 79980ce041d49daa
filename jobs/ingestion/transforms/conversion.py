"""Converting rows that were stored under another definition of their table to the current definition."""

from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from jobs.engines.relation import Relation
from jobs.ingestion.casting.values import ARROW_TYPES
from jobs.ingestion.records import REJECTION_COLUMNS, UNREADABLE, IngestionRecord
from jobs.ingestion.table_plans import TablePlan
from jobs.ingestion.transforms.columns import concatenate_strings, get_column, reject_rows, set_column
from jobs.ingestion.transforms.normalization import derive_columns
from jobs.ingestion.transforms.snapshots import get_stored_schema
from jobs.kernels.casts import cast_values, try_cast_values
from jobs.kernels.types import format_type
from schemas.errors import UserError
from schemas.expressions import find_column_names
from schemas.tables import TableConfig

# A stored column can be cast from a type in the first tuple to a type in the second.
_INTEGER_AND_STRING_TYPES = (pa.int32(), pa.int64(), pa.string())
_NUMBER_AND_STRING_TYPES = (*_INTEGER_AND_STRING_TYPES, pa.float64())


class IncompatibleRowsError(UserError):
    """The stored rows cannot be converted. The message names the setting, and the caller adds the remedy."""


def convert_rows(rows: Relation, record: IngestionRecord, table_plan: TablePlan) -> Relation:
    """Convert `rows`, which were stored under `record`, to the columns of `table_plan`. New columns are null.

    `rows` must have `REJECTION_COLUMNS` and `_file`. A row is rejected if a value cannot be cast to its new type.

    Raises:
        IncompatibleRowsError: If a change of the definition cannot be applied without the raw files.
    """
    table = table_plan.table
    stored_types = {field.name: field.type for field in get_stored_schema(record)}
    # Record format 1 has no settings, so only changes of its columns can be detected.
    old_table = record.settings or table
    _check_compatibility(table_plan, old_table, stored_types)
    stored_raw_names = stored_types.keys() - old_table.derive.keys()
    new_names = [name for name in table.column_names if name not in stored_types]
    new_types = {name: _get_declared_type(table, name) or pa.string() for name in new_names}
    rows = rows.map(partial(_add_null_columns, new_types))
    for name in table.input_column_names:
        if name in stored_raw_names and (declared_type := _get_declared_type(table, name)):
            rows = _convert_column(rows, table_plan, name, stored_types[name], declared_type)
        elif name in stored_types and name not in stored_raw_names and name not in table.derive:
            raise IncompatibleRowsError(f"tables.{table_plan.name}.derive.{name} had replaced the raw values")
    expressions = _select_expressions_to_recompute(table_plan, old_table, stored_types)
    return derive_columns(rows, replace(table_plan, table=table.model_copy(update={"derive": expressions})))


def convert_snapshot(rows: Relation, record: IngestionRecord, table_plan: TablePlan) -> Relation:
    """Convert an earlier version of an undated joined table, and drop the rows that the conversion rejects.

    Raises:
        UserError: If the version cannot be converted.
    """
    rows = rows.map(partial(_add_null_columns, dict.fromkeys([*REJECTION_COLUMNS, "_file"], pa.string())))
    try:
        if record.settings and record.settings.key != table_plan.table.key:
            raise IncompatibleRowsError(f"tables.{table_plan.name}.key has changed")
        return convert_rows(rows, record, table_plan).filter(lambda table: table["_reason"].is_null())
    except IncompatibleRowsError as error:
        raise UserError(
            f"Built days are bound to earlier versions of table '{table_plan.name}', which cannot be converted: "
            f"{error}. Restore the setting, or apply the latest version with `clickmill features --rebuild-from`."
        ) from None


def _check_compatibility(table_plan: TablePlan, old_table: TableConfig, stored_types: dict[str, pa.DataType]) -> None:
    table = table_plan.table
    old_formats = {name: old_table.get_time_format(name) for name in stored_types if name in table.columns}
    column_order = [name for name in table.columns if name in old_table.columns]
    old_column_order = [name for name in old_table.columns if name in table.columns]
    is_changed_by_key = {
        "time_zone": table.time_zone != old_table.time_zone,
        "explode": table.explode != old_table.explode,
        # `decimal` and `time_format` may be added, because the values that were parsed without them were unambiguous.
        "decimal": old_table.decimal not in (None, table.decimal),
        "time_format": any(value not in (None, table.get_time_format(name)) for name, value in old_formats.items()),
        "columns": not (table.header or old_table.header) and column_order != old_column_order,
    }
    for key, is_changed in is_changed_by_key.items():
        if is_changed:
            raise IncompatibleRowsError(f"tables.{table_plan.name}.{key} has changed")
    for name in filter(None, [*table_plan.required_columns, table.valid_from, table.row_number, table.element_number]):
        if name not in stored_types and name not in table.derive:
            raise IncompatibleRowsError(f"they lack the column '{name}', which cannot be null")


def _select_expressions_to_recompute(
    table_plan: TablePlan, old_table: TableConfig, stored_types: dict[str, pa.DataType]
) -> dict[str, str]:
    """Return the `derive` entries to evaluate on the stored rows. The other entries keep their stored values."""
    table = table_plan.table
    # Exploded lists, and raw columns that a derived column replaced, are not stored.
    replaced_names = old_table.derive.keys() & set(table.input_column_names)
    unavailable_names = {name.lower() for name in [*table.explode.values(), *replaced_names]}
    expressions = {}
    for name, expression in table.derive.items():
        input_names = find_column_names(expression)
        unavailable_inputs = input_names & unavailable_names
        is_unchanged = name in stored_types and old_table.derive.get(name) == expression
        # `_file` may differ from its original value, because the file may have been renamed.
        if not (is_unchanged and ("_file" in input_names or unavailable_inputs)):
            if unavailable_inputs:
                raise IncompatibleRowsError(
                    f"tables.{table_plan.name}.derive.{name} reads '{min(unavailable_inputs)}', which is not stored"
                )
            expressions[name] = expression
        unavailable_names.discard(name.lower())
    return expressions


def _get_declared_type(table: TableConfig, name: str) -> pa.DataType | None:
    if name in table.explode:
        return ARROW_TYPES[table.columns[table.explode[name]]].value_type
    return ARROW_TYPES[table.columns[name]] if name in table.columns else None


def _convert_column(
    rows: Relation, table_plan: TablePlan, name: str, stored_type: pa.DataType, new_type: pa.DataType
) -> Relation:
    """Apply the table's `null_values` to a stored column, and cast it to `new_type`."""
    if (null_values := table_plan.table.null_values) and stored_type in _NUMBER_AND_STRING_TYPES:
        rows = rows.map(partial(_apply_null_values, name, pa.array(null_values, pa.string())))
    if stored_type == new_type:
        return rows
    if stored_type not in _INTEGER_AND_STRING_TYPES or new_type not in _NUMBER_AND_STRING_TYPES:
        raise IncompatibleRowsError(
            f"the type of tables.{table_plan.name}.columns.{name} has changed from {format_type(stored_type)} to "
            f"{format_type(new_type)}"
        )
    return rows.map(partial(_cast_column, table_plan, name, new_type))


def _add_null_columns(types: dict[str, pa.DataType], rows: pa.Table) -> pa.Table:
    for name, data_type in types.items():
        rows = set_column(rows, name, pa.nulls(len(rows), data_type))
    return rows


def _apply_null_values(name: str, null_values: pa.Array, rows: pa.Table) -> pa.Table:
    values = get_column(rows, name)
    texts = cast_values(values, pa.string())
    is_null = pc.is_in(texts, null_values)
    if values.type == pa.float64():
        is_null = pc.or_(is_null, pc.is_in(pc.replace_substring_regex(texts, r"\.0$", ""), null_values))
    return set_column(rows, name, pc.if_else(is_null, None, values))


def _cast_column(table_plan: TablePlan, name: str, new_type: pa.DataType, rows: pa.Table) -> pa.Table:
    def describe_values(rejected_rows: pa.Table) -> pa.Array:
        texts = cast_values(get_column(rejected_rows, name), pa.string())
        suffix = f"', which is not of type {format_type(new_type)}"
        return concatenate_strings(f"'{name}' has the value '", texts, suffix)

    values = get_column(rows, name)
    new_values = try_cast_values(values, new_type)
    is_invalid = pc.and_(values.is_valid(), new_values.is_null())
    return set_column(reject_rows(rows, table_plan, is_invalid, UNREADABLE, describe_values), name, new_values)
