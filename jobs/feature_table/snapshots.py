"""Binds each day to the version of each undated joined table that it is joined with.

Such a table is overwritten with newer values, so joining a day with a later version would leak future data. The first
build of a day creates its binding. Bindings are stored per ingested table, so they outlive any feature table.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping

from ctr_models.common import files
from ctr_models.common.progress import logger
from ctr_models.common.records import load_optional_record, load_record_or_default, save_record
from jobs.feature_table.catalog import BuildRecord, DayBuildRecord, SnapshotRef
from jobs.ingestion.history.catalog import find_siblings, load_table_version
from jobs.ingestion.records import IngestionRecord, TableSnapshot
from jobs.ingestion.table_plans import build_table_plans
from jobs.storage.data_sources import DataSourceBindings
from jobs.storage.delta import RecordedTable
from jobs.storage.store import Store
from schemas.base import VersionedRecord
from schemas.spec import Spec


class SnapshotBindings(VersionedRecord):
    """The stored bindings of one ingested table."""

    by_clock: dict[str, dict[int, SnapshotRef]] = {}
    """By time axis and by the start time of the day. The axis is `time`, or `rows of TABLE` without timestamps."""


class SnapshotResolver:
    """Resolves and saves the bindings of one spec. `tables` are the latest versions of its ingested tables."""

    def __init__(self, spec: Spec, store: Store, tables: Mapping[str, TableSnapshot]) -> None:
        self._spec, self._store, self._tables = spec, store, tables
        self._undated_plans = {
            name: table_plan for name, table_plan in sorted(build_table_plans(spec).items()) if not table_plan.is_dated
        }
        self._time_axis = "time" if spec.schedule.has_timestamps else f"rows of {spec.impressions.table}"
        self._snapshot_cache: dict[SnapshotRef, TableSnapshot | None] = {
            self._get_latest_ref(name): tables[name] for name in self._undated_plans
        }

    def assign_snapshots(
        self,
        planned_days: Mapping[int, DayBuildRecord],
        built_days: Mapping[int, DayBuildRecord],
        rebind_from: int | None,
    ) -> None:
        """Set the snapshots of `planned_days` in place.

        A day keeps its snapshot from `built_days` or the stored bindings. Days from `rebind_from` on get the latest.
        """
        day_length = self._spec.schedule.day_length
        watermark = self._tables[self._spec.impressions.table].record.watermark
        for name in self._undated_plans:
            latest_ref, bindings = self._get_latest_ref(name), self._find_bindings(name)
            bindings |= {
                day * day_length: self._get_bound_ref(day_record, name)
                for day, day_record in built_days.items()
                if name in day_record.versions
            }
            # A late day takes the snapshot of the next bound day. Days after the watermark have only outlier rows.
            start_times = sorted(time for time in bindings if watermark is None or time < watermark)
            for day, day_record in planned_days.items():
                next_index = bisect_left(start_times, day * day_length)
                if rebind_from is not None and day >= rebind_from:
                    ref = latest_ref
                elif day * day_length in bindings:
                    ref = bindings[day * day_length]
                else:
                    ref = bindings[start_times[next_index]] if next_index < len(start_times) else latest_ref
                day_record.set_snapshot(name, self._find_existing_ref(name, ref), latest_ref.table)

    def save_bindings(self, days: Mapping[int, DayBuildRecord], rebind_from: int | None) -> None:
        """Store the bindings of new days and of days from `rebind_from` on. The caller holds the writer lock."""
        for name in self._undated_plans:
            directory_name = self._tables[name].directory_name
            record = self._load_bindings(directory_name)
            bindings = record.by_clock.setdefault(self._time_axis, {})
            for day, day_record in days.items():
                start_time = day * self._spec.schedule.day_length
                if start_time not in bindings or (rebind_from is not None and day >= rebind_from):
                    bindings[start_time] = self._get_bound_ref(day_record, name)
            save_record(_get_bindings_location(self._store, directory_name), record)

    def load_tables(self, day_record: DayBuildRecord) -> dict[str, TableSnapshot]:
        """Return all the spec's tables, with the undated ones at the versions that the day is bound to."""
        refs = {
            name: self._find_existing_ref(name, self._get_bound_ref(day_record, name)) for name in day_record.versions
        }
        return dict(self._tables) | {name: self._load_snapshot(ref) or self._tables[name] for name, ref in refs.items()}

    def log_older_snapshots(self, days: Mapping[int, DayBuildRecord]) -> None:
        """Log how many of `days` are bound to content other than the latest."""
        for name in self._undated_plans:
            table, refs = self._tables[name], [self._get_bound_ref(day_record, name) for day_record in days.values()]
            older_refs = {ref for ref in set(refs) if not _has_same_content(table, self._load_snapshot(ref))}
            if older_refs:
                has_other_definition = any(ref.table != table.directory_name for ref in older_refs)
                logger.info(
                    "%d day(s) stay joined with earlier versions of table '%s'%s. --rebuild-from applies the latest.",
                    sum(ref in older_refs for ref in refs),
                    name,
                    ", with null for its new columns" if has_other_definition else "",
                )

    def _get_bound_ref(self, day_record: DayBuildRecord, name: str) -> SnapshotRef:
        directory_name = day_record.snapshot_tables.get(name, self._tables[name].directory_name)
        return SnapshotRef(table=directory_name, version=day_record.versions[name])

    def _get_latest_ref(self, name: str) -> SnapshotRef:
        return SnapshotRef(table=self._tables[name].directory_name, version=self._tables[name].version)

    def _load_snapshot(self, ref: SnapshotRef) -> TableSnapshot | None:
        if ref not in self._snapshot_cache:
            self._snapshot_cache[ref] = load_table_version(self._store, ref.table, ref.version)
        return self._snapshot_cache[ref]

    def _find_existing_ref(self, name: str, ref: SnapshotRef) -> SnapshotRef:
        """Replace a bound version that format 1 has vacuumed with the nearest existing one, preferably earlier."""
        if self._load_snapshot(ref):
            return ref
        versions = _open_ingested_table(self._store, ref.table).list_versions()
        nearest = min(versions, key=lambda version: (version > ref.version, abs(version - ref.version)), default=None)
        return self._get_latest_ref(name) if nearest is None else SnapshotRef(table=ref.table, version=nearest)

    def _find_bindings(self, name: str) -> dict[int, SnapshotRef]:
        """Return the table's bindings. Days without one inherit a binding from another definition of the table."""
        table, data_sources = self._tables[name], DataSourceBindings(self._store, self._spec.name)
        siblings = find_siblings(self._undated_plans[name], self._store, data_sources, None, self._spec.tables)
        inherited: dict[int, SnapshotRef] = {}
        for sibling in reversed(siblings):
            inherited |= self._load_bindings(sibling.directory_name).by_clock.get(self._time_axis, {})
        bindings = self._load_bindings(table.directory_name).by_clock.get(self._time_axis, {})
        inherited = {time: ref for time, ref in inherited.items() if time not in bindings}
        # If the raw content is the same, prefer the latest version, which has the columns of the current definition.
        replacements = {
            ref: self._get_latest_ref(name)
            for ref in set(inherited.values())
            if _has_same_content(table, self._load_snapshot(ref))
        }
        return {time: replacements.get(ref, ref) for time, ref in inherited.items()} | bindings

    def _load_bindings(self, directory_name: str) -> SnapshotBindings:
        location = _get_bindings_location(self._store, directory_name)
        return load_optional_record(SnapshotBindings, location) or self._migrate_bindings(directory_name)

    def _migrate_bindings(self, directory_name: str) -> SnapshotBindings:
        """Recover bindings that format 1 recorded only in its feature tables. The earliest version of a day wins."""
        table = _open_ingested_table(self._store, directory_name)
        table_versions = table.list_versions()
        # Format 1 did not record `settings`.
        if not table_versions or table.load_record(table_versions[0]).settings is not None:
            return SnapshotBindings()
        name, versions_by_time = directory_name.rpartition("-")[0], defaultdict(list)
        for record in _load_build_records(self._store):
            for day, day_record in record.days.items():
                if not record.input_tables and name in day_record.versions:
                    versions_by_time[day * self._spec.schedule.day_length].append(day_record.versions[name])
        bindings = {
            time: SnapshotRef(table=directory_name, version=min(versions))
            for time, versions in versions_by_time.items()
        }
        return SnapshotBindings(by_clock={self._time_axis: bindings})


def vacuum_ingested_tables(spec: Spec, store: Store, horizon: float) -> None:
    """Remove the versions that were superseded before `horizon` (Unix time in seconds) and that no day is bound to."""
    bound_versions = _find_bound_versions(store)
    for table_plan in build_table_plans(spec).values():
        path = store.get_ingested_table_path(table_plan.name, table_plan.definition_hash)
        # Format 1 recorded the table's name instead of its directory name.
        pinned_versions = bound_versions[path.rpartition("/")[2]] | bound_versions[table_plan.name]
        RecordedTable(path, IngestionRecord).vacuum(horizon, pinned_versions)


def _find_bound_versions(store: Store) -> dict[str, set[int]]:
    """Return the versions that some day is bound to, by the directory name of the ingested table."""
    versions: dict[str, set[int]] = defaultdict(set)
    for directory_name in files.list_directories(f"{store.root}/ingested"):
        stored = load_record_or_default(SnapshotBindings, _get_bindings_location(store, directory_name))
        for bindings in stored.by_clock.values():
            for ref in bindings.values():
                versions[ref.table].add(ref.version)
    # A feature table keeps its snapshots when the build of another one rebinds the same days.
    for record in _load_build_records(store):
        for day_record in record.days.values():
            for name, version in day_record.versions.items():
                versions[day_record.snapshot_tables.get(name) or record.input_tables.get(name, name)].add(version)
    return versions


def _has_same_content(table: TableSnapshot, other: TableSnapshot | None) -> bool:
    """Whether both snapshots were ingested from the same non-empty raw files."""
    if other is None:
        return False
    sources = [source for source in table.record.sources.values() if source.row_count]
    other_sources = [source for source in other.record.sources.values() if source.row_count]
    return len(sources) == len(other_sources) and all(
        any(source.is_same_source(candidate, compare_names=False) for candidate in other_sources) for source in sources
    )


def _get_bindings_location(store: Store, directory_name: str) -> str:
    return f"{store.root}/snapshots/{directory_name}.json"


def _open_ingested_table(store: Store, directory_name: str) -> RecordedTable[IngestionRecord]:
    return RecordedTable(f"{store.root}/ingested/{directory_name}", IngestionRecord)


def _load_build_records(store: Store) -> Iterator[BuildRecord]:
    """Yield the latest record of each feature table in the store."""
    for definition_hash in files.list_directories(f"{store.root}/features"):
        if latest := RecordedTable(store.get_feature_table_path(definition_hash), BuildRecord).load_latest():
            yield latest[1]
