"""Brings a feature table up to date with the ingested tables."""

from collections.abc import Callable, Collection, Mapping
from datetime import date

import pyarrow as pa

from ctr_models.common import files
from ctr_models.common.progress import logger, report_progress
from jobs.engines.selection import get_parallelism
from jobs.feature_table import plan, state
from jobs.feature_table.catalog import (
    BuildRecord,
    DayBuildRecord,
    load_build_record,
    load_manifest,
    make_manifest,
    open_feature_table,
)
from jobs.feature_table.checks.duplicates import DuplicateCheck
from jobs.feature_table.checks.joins import check_join_misses, sum_join_counts
from jobs.feature_table.file_records import TableFile
from jobs.feature_table.freshness import find_history_end
from jobs.feature_table.inputs.reader import ImpressionReader
from jobs.feature_table.pipeline import PROGRESS_STEPS_PER_BATCH, make_output_schema, run_day_batch
from jobs.feature_table.reuse import find_reusable_table
from jobs.feature_table.snapshots import SnapshotResolver
from jobs.ingestion.history.catalog import load_ingested_tables
from jobs.ingestion.pipeline import ingest_tables
from jobs.ingestion.records import TableSnapshot
from jobs.storage.delta import DeltaFile
from jobs.storage.quarantine import load_quarantined_days
from jobs.storage.store import Store
from jobs.storage.table_usage import record_table_usage
from schemas.errors import UserError
from schemas.impressions import ExcludeConfig
from schemas.manifest import DAY_COLUMN, Manifest
from schemas.spec import Spec
from schemas.timing import from_epoch_day, to_epoch_day


def build_features(
    spec: Spec, data_directory: str, store: Store, through: date | None = None, rebuild_from: date | None = None
) -> Manifest:
    """Ingest new raw files, build and commit the missing or stale days, and return the table's latest version."""
    if through and not spec.schedule.has_timestamps:
        raise UserError("--through requires impressions.time, which this spec does not set. Omit --through.")
    with store.acquire_writer_lock():
        tables = ingest_tables(spec, data_directory, store)
        record_table_usage(store, spec)
        update_feature_table(spec, store, tables, through, rebuild_from=rebuild_from, commit_each_batch=True)
        return load_manifest(spec, store)


def update_feature_table(
    spec: Spec,
    store: Store,
    tables: Mapping[str, TableSnapshot],
    through: date | None,
    *,
    rebuild_from: date | None = None,
    quarantined_days: Collection[int] | None = None,
    commit_each_batch: bool = False,
) -> None:
    """Extend the feature table from the ingested `tables` and commit it. The caller holds the store's writer lock.

    `quarantined_days` defaults to the days that the store records as quarantined for `spec`. The other arguments are
    those of `FeatureTableBuilder.extend`.
    """
    if quarantined_days is None:
        quarantined_days = load_quarantined_days(store, spec)
    builder = FeatureTableBuilder(spec, store, tables, list(quarantined_days))
    builder.extend(through, rebuild_from, commit_each_batch)
    builder.commit()


def update_model_features(model_spec: Spec, current_spec: Spec, store: Store) -> None:
    """Update a model's feature table if its exclusions differ, or if it lags the spec's, as after a rollback."""
    _, record = load_build_record(model_spec, store)
    last_day, has_timestamps = record.last_day, model_spec.schedule.has_timestamps
    if has_timestamps and current_spec.schedule.has_timestamps:
        current_version = open_feature_table(current_spec, store).load_latest()
        last_day = max(last_day, current_version[1].last_day) if current_version else last_day
    if last_day > record.last_day or record.exclude.model_dump() != model_spec.exclude.model_dump():
        with store.acquire_writer_lock():
            tables = load_ingested_tables(model_spec, store)
            update_feature_table(model_spec, store, tables, from_epoch_day(last_day) if has_timestamps else None)


class FeatureTableBuilder:
    """Builds the next version of a feature table, which can be inspected before `commit` or `discard`.

    `tables` are the latest versions of the ingested tables. Rows of `quarantined_days` get no labels. The caller holds
    the store's writer lock.
    """

    def __init__(
        self, spec: Spec, store: Store, tables: Mapping[str, TableSnapshot], quarantined_days: list[int]
    ) -> None:
        self._spec, self._store, self._tables = spec, store, tables
        self._table = open_feature_table(spec, store)
        latest = self._table.load_latest()
        self._committed = latest[1] if latest else BuildRecord(exclude=spec.exclude, feature_hashes=spec.feature_hashes)
        # This is a shallow copy, so its fields must be replaced and never modified in place.
        self._record = self._committed.model_copy(update={"exclude": spec.exclude, "quarantined": quarantined_days})
        self._schema: pa.Schema | None = None
        self._snapshots = SnapshotResolver(spec, store, tables)
        self._rebind_from: int | None = None

    @property
    def record(self) -> BuildRecord:
        """The record of the uncommitted version."""
        return self._record

    @property
    def manifest(self) -> Manifest:
        """The manifest of the uncommitted version, with -1 as its version number."""
        return make_manifest(self._spec, self._table.path, -1, self._record)

    def extend(self, through: date | None, rebuild_from: date | None = None, commit_each_batch: bool = False) -> None:
        """Build all days from the first one that is missing or stale.

        Args:
            through: The last day to build, or None for all. Later days that are already built are kept.
            rebuild_from: Rebuild from this day even if it is up to date, with the latest undated joined tables.
            commit_each_batch: Commit after each batch of days, so that an interrupted backfill keeps its progress.

        Raises:
            UserError: There are no impressions, or the rows fail a check.
        """
        spec, tables, built_days = self._spec, self._tables, self._committed.days
        last_day = max([to_epoch_day(through), *built_days]) if through else None
        unlabelled_days = {*self._record.quarantined, *map(to_epoch_day, spec.exclude.days)}
        planned_days = plan.plan_days(spec, tables, last_day, unlabelled_days)
        main_table = tables[spec.impressions.table]
        if planned_days.keys().isdisjoint(main_table.days):
            raise UserError(_describe_empty_log(spec, main_table, through))
        if rebuild_from:
            self._rebind_from = to_epoch_day(rebuild_from) if spec.schedule.has_timestamps else 0
        input_tables = {name: table.directory_name for name, table in tables.items()}
        # The order of `derive` or of a headerless file's columns changes an ingested table's hash, but not this one's.
        has_new_inputs = self._committed.input_tables not in ({}, input_tables)
        existing_paths = files.list_files(self._table.path)
        candidate_days = [
            plan.find_first_stale_day(built_days, planned_days),
            plan.find_first_damaged_day(self._committed, existing_paths),
            self._find_first_day_with_changed_exclusion(),
            self._rebind_from,
            min(built_days) if has_new_inputs else None,
        ]
        first_day = min((day for day in candidate_days if day is not None), default=None)
        if first_day is None:
            logger.info("The feature table is up to date")
            if self._record.history_end is not None:
                self._record.history_end = find_history_end(spec, tables, max(built_days))
            return
        self._record.set_aside, self._record.input_tables = main_table.rejected_counts, input_tables
        self._record.items = [file for file in self._record.items if file.path in existing_paths]
        self._snapshots.assign_snapshots(planned_days, {} if has_new_inputs else built_days, self._rebind_from)
        if not built_days:
            self._snapshots.log_older_snapshots(planned_days)
            if not rebuild_from and (reused_days := self._reuse_days(planned_days)):
                first_day = reused_days[-1] + 1
        self._build_days(spec, planned_days, range(first_day, max(planned_days) + 1), commit_each_batch)

    def commit(self) -> None:
        """Commit a new Delta version, unless nothing has changed."""
        if self._record.model_dump() == self._committed.model_dump():
            return
        self._snapshots.save_bindings(self._record.days, self._rebind_from)
        schedule, old_files, new_files = self._spec.schedule, set(self._committed.files), set(self._record.files)

        def to_delta_files(table_files: set[TableFile]) -> list[DeltaFile]:
            return [DeltaFile(file.path, file.size, file.rows, schedule.format_day(file.day)) for file in table_files]

        day_field = pa.field(DAY_COLUMN, pa.date32() if schedule.has_timestamps else pa.int32())
        schema = self._schema.append(day_field) if self._schema else self._table.read_schema()
        added, removed = to_delta_files(new_files - old_files), to_delta_files(old_files - new_files)
        self._table.commit(schema, added, self._record, replaced_partitions=[], removed=removed)
        self._committed = self._record.model_copy()

    def discard(self) -> None:
        """Delete the files that are not committed."""
        for path in self._record.paths - self._committed.paths:
            files.remove_path(f"{self._table.path}/{path}")

    def _find_first_day_with_changed_exclusion(self) -> int | None:
        """`exclude.days` is part of the day fingerprints, but a change of `users` or `where` requires a scan."""
        old_exclude, new_exclude = (
            ExcludeConfig(users=exclude.users, where=exclude.where)
            for exclude in (self._committed.exclude, self._spec.exclude)
        )
        if old_exclude == new_exclude:
            return None
        return ImpressionReader(self._spec, self._tables).find_first_affected_day(old_exclude, new_exclude)

    def _reuse_days(self, planned_days: Mapping[int, DayBuildRecord]) -> list[int]:
        """Build the first days of a new table with the unchanged columns of another table, and return those days."""
        if not (reusable := find_reusable_table(self._store, self._record, planned_days)):
            return []
        logger.info("Reusing %d of %d features of %s", len(reusable.features), len(self._spec.features), reusable.path)
        empty_record, days = self._record.model_copy(), range(reusable.days[0], reusable.days[-1] + 1)
        self._build_days(reusable.remove_reused_columns(self._spec), planned_days, days, commit_each_batch=False)
        if any(day.conflict_count for day in self._record.days.values()):
            self.discard()
            self._record = empty_record
            return []
        assert self._schema
        self._schema = make_output_schema(self._spec, self._schema)
        with report_progress("Adding the reused columns"):
            reusable.add_reused_columns(self._spec, self._table.path, self._record, self._schema)
        return reusable.days

    def _build_days(
        self, spec: Spec, planned_days: Mapping[int, DayBuildRecord], day_range: range, commit_each_batch: bool
    ) -> None:
        """Replace the record's days from the start of `day_range` with the planned days in it."""
        record, first_day = self._record, day_range.start
        record.days = {day: day_record for day, day_record in record.days.items() if day < first_day}
        record.files = [file for file in record.files if file.day < first_day]
        record.state = state.truncate_state(record.state, first_day)
        days = {day: day_record.model_copy() for day, day_record in planned_days.items() if day in day_range}
        if not days:
            return
        batches = list(plan.plan_day_batches(spec, self._tables, days, get_parallelism()))
        duplicate_check = DuplicateCheck(spec, self._tables, days)
        title = "Building features"
        if spec.schedule.has_timestamps:
            title += f" for {from_epoch_day(min(days))} to {from_epoch_day(max(days))}"
        with report_progress(title, PROGRESS_STEPS_PER_BATCH * len(batches)) as advance_progress:
            for batch in batches:
                self._build_batch(
                    spec, {day: days[day] for day in batch}, max(planned_days), duplicate_check, advance_progress
                )
                # A rebuild must not commit a version that lacks days of the previous one.
                if commit_each_batch and batch[-1] >= max(self._committed.days, default=batch[-1]):
                    self.commit()

    def _build_batch(
        self,
        spec: Spec,
        days: dict[int, DayBuildRecord],
        last_day: int,
        duplicate_check: DuplicateCheck,
        advance_progress: Callable[[int], None],
    ) -> None:
        """Build `days`, check the result, and add it to the uncommitted record."""
        record, first_day = self._record, min(days)
        result = run_day_batch(
            spec,
            self._table.path,
            record,
            first_day=first_day,
            log_days=dict.fromkeys(days, self._snapshots.load_tables(days[first_day])),
            last_day=last_day,
            advance_progress=advance_progress,
        )
        duplicate_check.check_batch(result.row_counts)
        join_counts = sum_join_counts(result.row_counts)
        check_join_misses(spec, join_counts, record.quarantined)

        for counts in result.row_counts:
            days[counts.day].duplicates += counts.duplicate_count
            days[counts.day].conflict_count += counts.conflict_count
            days[counts.day].neighbours += counts.context_only_count
        for day, counts_by_alias in join_counts.items():
            days[day].joins = counts_by_alias
        self._schema = result.schema
        record.days = record.days | days
        record.history_end = find_history_end(spec, self._tables, max(days))
        record.files = record.files + sorted(result.data_files, key=lambda file: file.day)
        record.items = record.items + result.item_files
        record.state = state.drop_old_snapshots(record.state + result.state_files)


def _describe_empty_log(spec: Spec, main_table: TableSnapshot, through: date | None) -> str:
    if through and main_table.days:
        return f"There are no impressions up to {through}. The log starts on {from_epoch_day(min(main_table.days))}."
    reasons = "".join(
        f" {row_count:,} rows were rejected: {reason}." for reason, row_count in main_table.rejected_counts.items()
    )
    return f"Table '{main_table.name}' ({spec.tables[main_table.name].path}) has no impressions.{reasons}"
