"""Copying rows whose raw files no longer exist from a sibling, which is another definition of the same table."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.progress import logger
from jobs.ingestion.history.deliveries import DeliveryPlan
from jobs.ingestion.history.rejections import check_rejected_rows
from jobs.ingestion.history.retractions import TableRetractions
from jobs.ingestion.records import SourceFileRecord, TableSnapshot, summarize_days
from jobs.ingestion.table_plans import TablePlan
from jobs.ingestion.transforms.columns import TIME_COLUMNS, set_column
from jobs.ingestion.transforms.conversion import IncompatibleRowsError, convert_rows
from jobs.ingestion.transforms.normalization import assign_times, reject_incomplete_rows
from jobs.ingestion.transforms.snapshots import get_stored_schema
from jobs.ingestion.transforms.staging import StagingArea
from schemas.errors import UserError


def carry_over_rows(
    staging: StagingArea,
    plan: DeliveryPlan,
    sibling: TableSnapshot,
    retractions: TableRetractions,
    time_table: TableSnapshot | None,
) -> None:
    """Convert and stage the sources that `plan` inherits from `sibling` and cannot read from raw files.

    Raises:
        UserError: If the rows cannot be converted to the current definition.
    """
    table_plan, sibling_sources = staging.table_plan, sibling.record.sources
    inherited_ids = [source_id for source_id, snapshot in plan.inherited_from.items() if snapshot is sibling]
    sources = [
        source
        for source in plan.get_sources(inherited_ids)
        if sibling_sources[source.id].row_count or sibling_sources[source.id].set_aside
        if source.id not in plan.files_to_read
        if not (retractions.is_file_retracted(source) or _is_superseded(table_plan, plan, source))
    ]
    if not sources:
        return
    try:
        _copy_rows(staging, sibling, sources, time_table)
    except IncompatibleRowsError as error:
        raise UserError(
            f"The store has rows of table '{table_plan.name}' whose raw files no longer exist, such as "
            f"{sources[0].name}, and they cannot be carried over: {error}. Restore the files or the setting, or remove "
            f"those rows with `clickmill retract SPEC --store DIR --table {table_plan.name} --file FILE`."
        ) from None


def _is_superseded(table_plan: TablePlan, plan: DeliveryPlan, source: SourceFileRecord) -> bool:
    """Return whether new content replaces all rows of an inherited `source`, so that they need no conversion."""
    if plan.is_obsolete(source, table_plan):
        return True
    if not (table_plan.is_partitioned and plan.is_overwritten(source)):
        return False
    old_days = summarize_days([plan.inherited_from[source.id].record.sources[source.id]])
    new_days = summarize_days([plan.record.sources[plan.record.listing[source.name].source_id]])
    return all(
        day in new_days and (new_days[day].min_time, new_days[day].max_time) == (summary.min_time, summary.max_time)
        for day, summary in old_days.items()
    )


def _copy_rows(
    staging: StagingArea, sibling: TableSnapshot, sources: Sequence[SourceFileRecord], time_table: TableSnapshot | None
) -> None:
    table_plan, table = staging.table_plan, staging.table_plan.table
    sibling_sources = [sibling.record.sources[source.id] for source in sources]
    sibling_reader = StagingArea(table_plan, sibling.path, "", get_stored_schema(sibling.record))
    rows = sibling_reader.read_rows(sibling_sources).union(sibling_reader.read_rejected_rows(sibling_sources))
    if table_plan.is_row_ordered:
        # The sibling must be row-ordered too, in which case its `_at` is the row number.
        if any(summary.last >= source.end_row for source in sibling_sources for summary in source.days):
            raise IncompatibleRowsError("impressions.time was removed, and their row order is not stored")
        rows = rows.map(lambda stored: set_column(stored, "_row", pc.coalesce(stored["_at"], stored["_row"])))
    rows = rows.map(partial(_restore_scanned_columns, pa.array([source.name for source in sources])))
    rows = convert_rows(rows, sibling.record, table_plan).map(partial(reject_incomplete_rows, table_plan))
    rows = assign_times(rows, table_plan, time_table)
    results = staging.write_rows(rows, sources)
    check_rejected_rows(table_plan, sources, results)

    stored_names, row_count = sibling_reader.schema.names, sum(result.row_count for result in results)
    new_columns = [name for name in table.column_names if name in table.columns and name not in stored_names]
    note = f", with null for {', '.join(new_columns)}" if new_columns else ""
    logger.info("Table '%s': carried over %d rows whose raw files no longer exist%s", table_plan.name, row_count, note)


def _restore_scanned_columns(source_names: pa.Array, rows: pa.Table) -> pa.Table:
    """Add `_file` to stored `rows`, and drop the columns that `assign_times` added."""
    rows = rows.drop_columns([name for name in TIME_COLUMNS if name in rows.column_names])
    return rows.append_column("_file", source_names.take(rows["_source"]))
