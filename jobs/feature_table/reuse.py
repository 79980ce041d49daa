"""Starts a new feature table from another one in the store, so that only the changed features are computed.

A day can be reused if both tables have the same inputs, snapshots and exclusions up to it, and no row of those days
conflicts with another. A conflict is decided by comparing all features, so it could select another row.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from ctr_models.common import files
from jobs.engines.scans import run_tasks
from jobs.feature_table import plan, state
from jobs.feature_table.catalog import BuildRecord, DayBuildRecord
from jobs.feature_table.file_records import TableFile
from jobs.feature_table.stages.assembly import write_data_file
from jobs.kernels.keys import KeyIndex, encode_keys
from jobs.storage.delta import RecordedTable
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.impressions import ContextsConfig
from schemas.manifest import DAY_COLUMN
from schemas.spec import Spec

# A task for each file would take longer to schedule on Spark than to run.
_MAX_TASK_COUNT = 64


@dataclass(frozen=True)
class ReusableTable:
    """The table at `path`, whose contexts and `features` equal those of a new table on `days`."""

    path: str
    record: BuildRecord
    days: list[int]
    features: set[str]

    def remove_reused_columns(self, spec: Spec) -> Spec:
        """Return `spec` with only the features that must be computed."""
        features = {name: feature for name, feature in spec.features.items() if name not in self.features}
        events = {name: events.model_copy(update={"length": 0}) for name, events in spec.events.items()}
        return spec.model_copy(update={"features": features, "events": events, "contexts": ContextsConfig()})

    def add_reused_columns(self, spec: Spec, table_path: str, record: BuildRecord, schema: pa.Schema) -> None:
        """Complete `record`, which was built with `remove_reused_columns`. Its data files are replaced."""
        old_files = [file for file in self.record.files if file.day <= self.days[-1]]
        state_files = [
            file
            for file in state.truncate_state(self.record.state, self.days[-1] + 1)
            if file.name in self.features or file.name not in self.record.feature_hashes
        ]
        copied_paths = [file.path for file_list in (state_files, self.record.items) for file in file_list]
        merge_file = partial(_merge_file, spec, self.path, table_path, record.files, schema)
        old_path, task_count = self.path, min(_MAX_TASK_COUNT, len(old_files) + len(copied_paths))

        def run_task(index: int) -> list[TableFile]:
            for path in copied_paths[index::task_count]:
                files.write_bytes(f"{table_path}/{path}", files.read_bytes(f"{old_path}/{path}"))
            return list(map(merge_file, old_files[index::task_count]))

        merged_files = [file for task_files in run_tasks(run_task, range(task_count)) for file in task_files]
        for file in record.files:
            files.remove_path(f"{table_path}/{file.path}")
        record.files = sorted(merged_files, key=lambda file: (file.day, file.part))
        record.state, record.items = state_files + record.state, list(self.record.items)


def find_reusable_table(store: Store, record: BuildRecord, days: Mapping[int, DayBuildRecord]) -> ReusableTable | None:
    """Return the table that saves the most work for the empty table of `record`, which will have `days`."""
    candidates = _iter_reusable_tables(store, record, days)
    return max(candidates, key=lambda table: len(table.days) * len(table.features), default=None)


def _iter_reusable_tables(
    store: Store, record: BuildRecord, days: Mapping[int, DayBuildRecord]
) -> Iterator[ReusableTable]:
    for name in files.list_directories(store.features_directory):
        table, latest = RecordedTable(store.get_feature_table_path(name), BuildRecord, DAY_COLUMN), None
        with suppress(UserError):  # A later release may have written it.
            latest = table.load_latest()
        if not latest:
            continue
        other = latest[1]
        features = {name for name, _ in other.feature_hashes.items() & record.feature_hashes.items()}
        if not features or other.input_tables != record.input_tables:
            continue
        if (other.exclude.users, other.exclude.where) != (record.exclude.users, record.exclude.where):
            continue
        end_days = [
            plan.find_first_stale_day(other.days, days),
            plan.find_first_damaged_day(other, files.list_files(table.path)),
            *(day for day, built in other.days.items() if day in days and not _is_reusable(built, days[day])),
        ]
        end_day = min((day for day in end_days if day is not None), default=max(days) + 1)
        if reusable_days := sorted(day for day in days if day < end_day):
            yield ReusableTable(table.path, other, reusable_days, features)


def _is_reusable(built: DayBuildRecord, planned: DayBuildRecord) -> bool:
    has_same_snapshots = (built.versions, built.snapshot_tables) == (planned.versions, planned.snapshot_tables)
    return has_same_snapshots and not built.conflict_count


def _merge_file(
    spec: Spec, old_path: str, table_path: str, new_files: list[TableFile], schema: pa.Schema, old_file: TableFile
) -> TableFile:
    """Write the rows of `old_file` with the columns of `new_files`, matched by the impression key."""
    new_rows = pa.concat_tables(
        files.open_parquet(f"{table_path}/{file.path}").read(use_threads=False)
        for file in new_files
        if file.day == old_file.day and file.overlaps_partition(old_file.part, old_file.parts)
    )
    old_rows = files.open_parquet(f"{old_path}/{old_file.path}").read(use_threads=False)
    new_codes, old_codes = (encode_keys(rows.select(spec.impressions.key).columns) for rows in (new_rows, old_rows))
    new_rows = new_rows.take(KeyIndex(new_codes).find_rows(old_codes))
    columns = {name: (new_rows if name in new_rows.column_names else old_rows)[name] for name in schema.names}
    return write_data_file(
        spec, table_path, pa.table(columns).cast(schema), old_file.day, old_file.part, old_file.parts
    )
