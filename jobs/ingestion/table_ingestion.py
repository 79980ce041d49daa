"""Staging and committing the next version of one table."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pyarrow as pa

from ctr_models.common import files
from ctr_models.common.progress import logger
from jobs.ingestion.formats.detection import FileSchema
from jobs.ingestion.history.deliveries import DeliveryPlan
from jobs.ingestion.history.rejections import check_rejected_rows, update_rejected_days
from jobs.ingestion.history.retractions import TableRetractions
from jobs.ingestion.history.watermarks import compute_watermark
from jobs.ingestion.records import NO_TIME, REJECTED_ROWS_DIRECTORY, IngestionRecord, SourceFileRecord, TableSnapshot
from jobs.ingestion.table_plans import TablePlan
from jobs.ingestion.transforms.carry_over import carry_over_rows
from jobs.ingestion.transforms.columns import select_columns
from jobs.ingestion.transforms.normalization import assign_times, normalize_rows
from jobs.ingestion.transforms.pages import align_stored_page_times, get_row_days
from jobs.ingestion.transforms.replacement import remove_replaced_rows
from jobs.ingestion.transforms.scanning import scan_raw_files
from jobs.ingestion.transforms.snapshots import get_stored_schema
from jobs.ingestion.transforms.staging import StagingArea
from jobs.ingestion.transforms.time_join import find_changed_days, get_time_digests, update_joined_times
from jobs.ingestion.transforms.unique_keys import reject_duplicates
from jobs.kernels.types import format_schema, parse_schema
from jobs.storage.delta import DeltaFile, RecordedTable
from jobs.storage.store import Store


class TableIngestion:
    """A two-phase write of one table: `stage` writes and checks the files, and `commit` publishes them.

    In each method, `time_table` is the latest version of the table's time table, or None without a time join.

    Args:
        previous_snapshot: The latest committed version, or None for a new table.
        file_schemas: The schemas of `plan.files_to_read`, in the same order.

    Attributes:
        snapshot: `previous_snapshot` or, after `stage`, the staged version, which can already be read.
    """

    def __init__(
        self,
        table_plan: TablePlan,
        store: Store,
        previous_snapshot: TableSnapshot | None,
        plan: DeliveryPlan,
        retractions: TableRetractions,
        file_schemas: Sequence[FileSchema] = (),
    ) -> None:
        self.table_plan, self.snapshot, self._previous_snapshot = table_plan, previous_snapshot, previous_snapshot
        self._plan, self._retractions, self._file_schemas = plan, retractions, file_schemas
        path = store.get_ingested_table_path(table_plan.name, table_plan.definition_hash)
        self._table = RecordedTable(path, IngestionRecord, "_day" if table_plan.is_partitioned else None)
        head_version = self._table.get_head_version()
        self._version = 0 if head_version is None else head_version + 1
        schema = get_stored_schema(previous_snapshot.record) if previous_snapshot else pa.schema([])
        self._staging = StagingArea(table_plan, self._table.path, f"v{self._version}", schema)
        self._days_to_drop = retractions.mark_retracted_sources(plan.record.sources.values())

    def needs_update(self, time_table: TableSnapshot | None) -> bool:
        record = self._previous_snapshot.record if self._previous_snapshot else None
        if record is None or record.settings is None:
            return True
        return bool(self._plan.record != record or self._days_to_drop or find_changed_days(record, time_table))

    def stage(self, time_table: TableSnapshot | None) -> None:
        """Write the files of the next version, and set `snapshot` to it. Raises `UserError` if a check fails."""
        table_plan = self.table_plan
        record = self._stage_rows(time_table, reuse_row_numbers=True)
        if table_plan.has_row_numbers and _has_overlapping_row_numbers(record.sources.values()):
            record = self._stage_rows(time_table, reuse_row_numbers=False)
        if not table_plan.is_dated:
            for source_id in record.sources.keys() - record.present_ids:
                if not record.sources[source_id].row_count:
                    del record.sources[source_id]
        record.spark_schema, record.settings = format_schema(self._staging.schema), table_plan.table
        record.time_digests, record.sequence = get_time_digests(time_table), self._plan.sequence
        staged = TableSnapshot(table_plan.name, self._table.path, self._version, record)
        if table_plan.is_partitioned and not table_plan.is_row_ordered:
            if not table_plan.unique_key:
                earlier_snapshots = filter(None, [self._previous_snapshot, *self._plan.siblings])
                accepted_days = {day for snapshot in earlier_snapshots for day in snapshot.days}
                update_rejected_days(staged, self._staging.version_directory, accepted_days)
            record.watermark = compute_watermark(staged)
        self.snapshot = staged
        self.discard_staged_files(retained_paths=record.paths)
        if untimed_count := staged.rejected_counts.get(NO_TIME):
            logger.warning(
                f"{untimed_count:,} of {staged.input_row_count:,} rows of table '{staged.name}' have no time yet. "
                "They are ingested when the joined table has their rows."
            )

    def discard_staged_files(self, retained_paths: set[str] | None = None) -> None:
        """Delete the files of the uncommitted version, except `retained_paths`, which are relative to the table."""
        version_directory = self._staging.version_directory
        for directory in (version_directory, f"{REJECTED_ROWS_DIRECTORY}/{version_directory}"):
            location = f"{self._table.path}/{directory}"
            if not retained_paths:
                files.remove_path(location)
            else:
                for name in files.list_files(location):
                    if f"{directory}/{name}" not in retained_paths:
                        files.remove_path(f"{location}/{name}")

    def commit(self) -> None:
        """Commit the staged version to the Delta log. Does nothing if `stage` was not called."""
        if self.snapshot is None or self.snapshot is self._previous_snapshot:
            return
        old_files, new_files = _get_delta_files(self._previous_snapshot), _get_delta_files(self.snapshot)
        added_files = [file for path, file in new_files.items() if path not in old_files]
        removed_files = [file for path, file in old_files.items() if path not in new_files]
        self._table.commit(self._staging.schema, added_files, self.snapshot.record, [], removed_files)

    def _stage_rows(self, time_table: TableSnapshot | None, reuse_row_numbers: bool) -> IngestionRecord:
        """Execute a copy of the delivery plan, and return its record, which lists the resulting files."""
        self.discard_staged_files()
        table_plan, staging = self.table_plan, self._staging
        plan = replace(self._plan, record=self._plan.record.model_copy(deep=True))
        sources = list(plan.record.sources.values())
        written_ids = plan.files_to_read.keys() | plan.inherited_from.keys()
        existing_sources = [source for source in sources if source.id not in written_ids]
        written_sources = [source for source in sources if source.id in written_ids]

        # Write the new rows, and update the times that depend on them.
        changed_time_days = find_changed_days(plan.record, time_table)
        if plan.files_to_read or not self._previous_snapshot:
            self._stage_raw_files(plan, time_table, changed_time_days, reuse_row_numbers)
        for sibling in plan.siblings:
            carry_over_rows(staging, plan, sibling, self._retractions, time_table)
        parsed_sources = plan.get_sources(plan.files_to_read)
        changed_days = update_joined_times(staging, time_table, changed_time_days, existing_sources, parsed_sources)
        for source in written_sources:
            changed_days.update(*(get_row_days(summary, table_plan) for summary in source.days))
        if table_plan.page_column and changed_days:
            align_stored_page_times(staging, sources, changed_days)

        # Remove the rows that were replaced earlier, are retracted, or are replaced now.
        if table_plan.is_partitioned:
            for source in written_sources:
                source.drop_rows(source.replaced_days)
        for source_id, retracted_days in self._retractions.mark_retracted_sources(sources).items():
            staging.drop_days(plan.record.sources[source_id], retracted_days)
        # Inherited sources were delivered after the existing sources, and before the new ones.
        old_sources = [source for source in sources if source.id not in plan.new_ids]
        inherited_sources = [source for source in old_sources if source.id in plan.inherited_from]
        new_sources = [source for source in written_sources if source.id in plan.new_ids]
        remove_rows = partial(remove_replaced_rows, staging, plan)
        has_removed_rows = bool(inherited_sources) and remove_rows(existing_sources, inherited_sources)
        has_removed_rows |= remove_rows(old_sources, new_sources)
        if table_plan.page_column and changed_days and has_removed_rows:
            align_stored_page_times(staging, sources, changed_days)
        if table_plan.unique_key:
            reject_duplicates(staging, existing_sources, written_sources)
        return plan.record

    def _stage_raw_files(
        self, plan: DeliveryPlan, time_table: TableSnapshot | None, time_days: set[int], reuse_row_numbers: bool
    ) -> None:
        """Parse and write `plan.files_to_read`, joined with the `time_days` of `time_table`."""
        table_plan, sources = self.table_plan, plan.get_sources(plan.files_to_read)
        requested_first_rows = [plan.first_rows.get(source.id) if reuse_row_numbers else None for source in sources]
        # In a row-ordered table, the numbers of renumbered and overwritten rows become free.
        occupied_end_rows = [
            source.end_row
            for source in plan.record.sources.values()
            if not table_plan.is_row_ordered
            or source.id in plan.first_rows
            or not (source.id in plan.files_to_read or plan.is_overwritten(source))
        ]
        next_row = max(occupied_end_rows, default=0)
        rows, first_rows = scan_raw_files(table_plan, self._file_schemas, requested_first_rows, next_row)
        rows = assign_times(normalize_rows(rows, table_plan), table_plan, time_table, time_days)
        stored_schema = select_columns(rows.schema.empty_table(), table_plan.stored_columns).schema
        self._staging.schema = parse_schema(format_schema(stored_schema))
        results = self._staging.write_rows(rows, sources) if sources else []
        check_rejected_rows(table_plan, sources, results)
        if table_plan.has_row_numbers:
            for source, first_row, result in zip(sources, first_rows, results, strict=True):
                source.first_row, source.end_row = first_row, max(first_row, result.end_row)


def _get_delta_files(snapshot: TableSnapshot | None) -> dict[str, DeltaFile]:
    data_files = snapshot.files if snapshot else []
    return {file.path: DeltaFile(file.path, file.size, file.rows, str(file.day)) for file in data_files}


def _has_overlapping_row_numbers(sources: Iterable[SourceFileRecord]) -> bool:
    sorted_sources = sorted((source for source in sources if source.row_count), key=lambda source: source.first_row)
    return any(later.first_row < earlier.end_row for earlier, later in pairwise(sorted_sources))
