"""The record that is stored with each version of a feature table, and functions that read it."""

from pydantic import BaseModel

from ctr_models.common import files
from jobs.feature_table.file_records import HashRangeFile, StateFile, TableFile
from jobs.storage.delta import RecordedTable, TableRecord
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.impressions import ExcludeConfig
from schemas.manifest import DAY_COLUMN, Manifest
from schemas.spec import Spec


class JoinCounts(BaseModel):
    """The number of prediction rows, and of those whose non-null join key has no match."""

    row_count: int = 0
    miss_count: int = 0


class SnapshotRef(BaseModel, frozen=True):
    table: str  # The directory name of an ingested table.
    version: int


class DayBuildRecord(BaseModel):
    """The inputs and row counts of one built day."""

    fingerprint: str  # The hash of all dated input that determines the day's rows.
    delivery: str  # The hash of the day's impressions.
    versions: dict[str, int]  # The version of each undated table that the day was joined with.
    snapshot_tables: dict[str, str] = {}  # The directory name, if that version belongs to another table definition.
    duplicates: int = 0
    conflict_count: int = 0  # Rows dropped because a different row has their key.
    neighbours: int = 0  # Rows that are not predicted and serve only as page context.
    joins: dict[str, JoinCounts] = {}  # By join alias.

    def set_snapshot(self, table_name: str, ref: SnapshotRef, current_directory_name: str) -> None:
        self.versions[table_name] = ref.version
        if ref.table != current_directory_name:
            self.snapshot_tables[table_name] = ref.table


class BuildRecord(TableRecord):
    """One version of a feature table: its days, its files, and the settings that it was built with."""

    days: dict[int, DayBuildRecord] = {}
    files: list[TableFile] = []
    state: list[StateFile] = []
    items: list[HashRangeFile] = []
    exclude: ExcludeConfig = ExcludeConfig()  # As in the spec, without the quarantined days.
    quarantined: list[int] = []
    set_aside: dict[str, int] = {}  # The number of main table rows that ingestion rejected, by reason.
    input_tables: dict[str, str] = {}  # The directory name of each ingested table. Format 1 did not record them.
    # `Spec.feature_hashes`. Empty for a table that 0.1.0 began, whose days other tables must not reuse.
    feature_hashes: dict[str, str] = {}
    history_end: int | None = None  # The built days contain all history from before this time.

    @property
    def paths(self) -> set[str]:
        """The relative paths of all data, state and item files."""
        return {file.path for file_list in (self.files, self.state, self.items) for file in file_list}

    @property
    def last_day(self) -> int:
        """The last day that has prediction rows."""
        return max((file.day for file in self.files), default=max(self.days))


def open_feature_table(spec: Spec, store: Store) -> RecordedTable[BuildRecord]:
    """Return the spec's feature table, which may not exist yet. A table created under its format 1 hash stays there."""
    path = store.get_feature_table_path(spec.definition_hash)
    format1_path = store.get_feature_table_path(spec.format1_definition_hash)
    use_format1_path = path != format1_path and not files.exists(path) and files.exists(format1_path)
    return RecordedTable(format1_path if use_format1_path else path, BuildRecord, DAY_COLUMN)


def load_build_record(spec: Spec, store: Store, version: int | None = None) -> tuple[int, BuildRecord]:
    """Return the number and record of `version`, by default the latest. Raises UserError if there is no table."""
    table = open_feature_table(spec, store)
    latest = table.load_latest()
    if not latest:
        raise UserError(f"{store.root} has no feature table for this spec. Run `clickmill features` first.")
    return latest if version is None else (version, table.load_record(version))


def make_manifest(spec: Spec, table_path: str, version: int, record: BuildRecord) -> Manifest:
    impressions, contexts = spec.impressions, spec.context_lengths
    return Manifest(
        table=table_path,
        version=version,
        definition=table_path.rpartition("/")[2],
        keys=impressions.key,
        keep=impressions.keep,
        timed=spec.schedule.has_timestamps,
        day_length=spec.schedule.day_length,
        has_users=impressions.user is not None,
        has_pages=impressions.page is not None,
        outcomes=impressions.outcomes,
        has_weights=impressions.weight is not None,
        has_baseline=impressions.baseline is not None,
        columns=spec.columns,
        contexts=contexts,
        item_fields=spec.contexts.fields if contexts else [],
        context_numbers=spec.contexts.numbers if contexts else [],
        files=[file.to_manifest_file(table_path) for file in record.files],
        item_files=[f"{table_path}/{file.path}" for file in record.items],
    )


def load_manifest(spec: Spec, store: Store, version: int | None = None) -> Manifest:
    """Return the manifest of `version`, by default the latest.

    Raises UserError if the table does not exist or was modified externally, or if `version` is None and the table was
    built with a different `exclude`.
    """
    table = open_feature_table(spec, store)
    loaded_version, record = load_build_record(spec, store, version)
    if version is None and record.exclude.model_dump() != spec.exclude.model_dump():
        raise UserError("exclude: the feature table was built with other exclusions. Run `clickmill features` first.")
    if table.list_data_files(loaded_version) != {file.path for file in record.files}:
        raise UserError(f"Another program has changed {table.path}. Delete the table and run `clickmill features`.")
    return make_manifest(spec, table.path, loaded_version, record)


def load_row_counts(spec: Spec, store: Store) -> dict[str, int]:
    """Count the main table's rows by outcome. "read" is the sum of the others. The keys are part of `--json` output."""
    _, record = load_build_record(spec, store)
    counts = {f"set aside: {reason}": row_count for reason, row_count in record.set_aside.items()}
    counts["set aside: duplicate impression"] = sum(day.duplicates for day in record.days.values())
    counts["set aside: conflicting impression"] = sum(day.conflict_count for day in record.days.values())
    counts["page neighbours only"] = sum(day.neighbours for day in record.days.values())
    counts = {name: row_count for name, row_count in counts.items() if row_count}
    counts["kept"] = sum(file.rows for file in record.files)
    return {"read": sum(counts.values())} | counts
