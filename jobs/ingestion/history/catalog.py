"""Finding ingested tables in a store.

Each definition of a table has its own directory, named `NAME-DEFINITION_HASH`. The other definitions of the same table
are its siblings. A table inherits the sources that only a sibling has ingested, because their raw files may be deleted.
"""

from collections.abc import Collection, Iterator, Sequence

from ctr_models.common import files
from jobs.ingestion.discovery import find_raw_files, matches_path
from jobs.ingestion.records import IngestionRecord, SourceFileRecord, TableSnapshot
from jobs.ingestion.table_plans import TablePlan, build_table_plans
from jobs.storage.data_sources import DataSourceBindings
from jobs.storage.delta import RecordedTable
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.spec import Spec


def get_directory_name(table_plan: TablePlan, store: Store) -> str:
    return store.get_ingested_table_path(table_plan.name, table_plan.definition_hash).rpartition("/")[2]


def load_table_version(store: Store, directory_name: str, version: int | None = None) -> TableSnapshot | None:
    """Load a version of an ingested table, by default the latest. Returns None if it is absent or was vacuumed."""
    table = RecordedTable(f"{store.root}/ingested/{directory_name}", IngestionRecord)
    version = max(table.list_versions(), default=None) if version is None else version
    if version is None or not files.exists(f"{table.path}/_records/{version}.json"):
        return None
    return TableSnapshot(directory_name.rpartition("-")[0], table.path, version, table.load_record(version))


def load_latest_snapshot(store: Store, table_plan: TablePlan) -> TableSnapshot | None:
    return load_table_version(store, get_directory_name(table_plan, store))


def load_ingested_tables(spec: Spec, store: Store) -> dict[str, TableSnapshot]:
    """Load the latest version of each table of `spec`, without listing the raw files.

    Raises:
        UserError: If a table has not been ingested.
    """
    snapshots = {}
    for name, table_plan in build_table_plans(spec).items():
        if not (snapshot := load_latest_snapshot(store, table_plan)):
            raise UserError(f"{store.root} has no table '{name}' for this spec. Run `clickmill ingest` first.")
        snapshots[name] = snapshot
    return snapshots


def find_siblings(
    table_plan: TablePlan,
    store: Store,
    bindings: DataSourceBindings,
    data_directory: str | None,
    spec_table_names: Collection[str],
) -> list[TableSnapshot]:
    """Return the table's other definitions on the same data directory, the most recently written first.

    A renamed table is included: one with the same `path` that the spec has used, but whose name is not in
    `spec_table_names`. If `data_directory` is None, the directory that the spec is bound to applies.
    """
    excluded_directories = {get_directory_name(table_plan, store), *bindings.get_foreign_tables(data_directory)}
    used_directories = bindings.binding.tables if bindings.binding else []
    siblings = []
    for directory_name in set(files.list_directories(f"{store.root}/ingested")) - excluded_directories:
        name = directory_name.rpartition("-")[0]
        may_be_renamed = directory_name in used_directories and name not in spec_table_names
        if (name == table_plan.name or may_be_renamed) and (snapshot := load_table_version(store, directory_name)):
            settings = snapshot.record.settings
            if name == table_plan.name or (settings and settings.path == table_plan.table.path):
                siblings.append(snapshot)

    def get_write_order(snapshot: TableSnapshot) -> tuple:
        record_location = f"{snapshot.path}/_records/{snapshot.version}.json"
        return snapshot.record.sequence, files.get_modification_time(record_location)

    return sorted(siblings, key=get_write_order, reverse=True)


def find_inheritable_sources(
    table_plan: TablePlan,
    snapshot: TableSnapshot | None,
    siblings: Sequence[TableSnapshot],
    bindings: DataSourceBindings,
    data_directory: str,
) -> Iterator[tuple[TableSnapshot, SourceFileRecord]]:
    """Yield each (sibling, source) whose source belongs in the table. `snapshot` is None if the table is new."""
    # An undated table represents the current state, which a sibling's older rows must not change.
    if snapshot and not table_plan.is_dated:
        return
    used_directories = bindings.binding.tables if bindings.binding else []
    seen_names: set[str] = set()
    for index, sibling in enumerate(siblings if table_plan.is_dated else siblings[:1]):
        settings, present_ids = sibling.record.settings, sibling.record.present_ids
        # A changed `path` is a move only if the old path has no files. Otherwise the spec has selected other data.
        has_same_data = settings is not None and (
            settings.path == table_plan.table.path
            or (sibling.directory_name in used_directories and not find_raw_files(data_directory, settings.path))
        )
        # Record format 1 did not track overwritten and deleted files, so an older sibling may have obsolete rows.
        is_current = settings is not None or (snapshot is None and index == 0)
        sources = [
            source
            for source in sibling.record.sources.values()
            if has_same_data or matches_path(source.name, table_plan.table.path)
            if is_current or (snapshot is None and source.id not in present_ids and source.name not in seen_names)
        ]
        seen_names |= {source.name for source in sources}
        yield from ((sibling, source) for source in sources)
