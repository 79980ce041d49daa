"""Delta tables whose data files are written by executors and committed by the driver, with a JSON record per version.

Committing through `deltalake` takes milliseconds, and lets the trainer and the registry list a version without a JVM.
"""

import json
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import pyarrow as pa
lazy from deltalake import DeltaTable, Schema
lazy from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from ctr_models.common import files
from ctr_models.common.records import load_record, save_record
from schemas.base import VersionedRecord
from schemas.errors import UserError


class TableRecord(VersionedRecord):
    """The base class of the metadata that is stored with each version of a `RecordedTable`."""

    @property
    def paths(self) -> set[str]:
        """The paths of all files that this version requires, relative to the table."""
        raise NotImplementedError


@dataclass(frozen=True)
class DeltaFile:
    """A data file to add to a table or remove from it."""

    path: str  # Relative to the table.
    size: int  # In bytes.
    row_count: int
    partition: str | None = None  # The value of the partition column.


class RecordedTable[Record: TableRecord]:
    """The Delta table at `path`, with a `record_type` for each version. Writing requires the store's writer lock."""

    def __init__(self, path: str, record_type: type[Record], partition_by: str | None = None) -> None:
        self.path = path
        self._record_type = record_type
        self._partition_by = partition_by

    def get_head_version(self) -> int | None:
        """Return the latest version in the Delta log, or None before the first commit."""
        names = files.list_files(f"{self.path}/_delta_log")
        return max((int(name[:20]) for name in names if name[:20].isdigit() and name[20:] == ".json"), default=None)

    def load_latest(self) -> tuple[int, Record] | None:
        """Return the last version that Clickmill committed and its record, or None if there is none."""
        version = max(self.list_versions(), default=None)
        return None if version is None else (version, self.load_record(version))

    def list_versions(self) -> list[int]:
        """Return the versions that Clickmill committed and has not vacuumed, oldest first."""
        head_version = self.get_head_version()
        names = files.list_files(f"{self.path}/_records")
        versions = (int(name.removesuffix(".json")) for name in names if name.endswith(".json"))
        # A record is written before its commit, so a record beyond the head version is from a killed run.
        return sorted(version for version in versions if head_version is not None and version <= head_version)

    def load_record(self, version: int) -> Record:
        return load_record(self._record_type, f"{self.path}/{_get_record_path(version)}")

    def read_schema(self) -> pa.Schema:
        return pa.schema(DeltaTable(self.path).schema().to_arrow())

    def list_data_files(self, version: int) -> set[str]:
        """Return the relative paths of a version's files. Raise UserError if reading them requires a Delta reader."""
        table = DeltaTable(self.path, version=version)
        if table.protocol().min_reader_version > 1:
            raise UserError(
                f"{self.path} uses deletion vectors or column mapping, so its files cannot be read directly. "
                "Delete the table and build it again."
            )
        return set(pa.table(table.get_add_actions())["path"].to_pylist())

    def commit(
        self,
        schema: pa.Schema,
        added: Sequence[DeltaFile],
        record: Record,
        replaced_partitions: Sequence[str] | None,
        removed: Sequence[DeltaFile] = (),
    ) -> int:
        """Atomically add the files `added`, and return the new version.

        They overwrite `replaced_partitions`, or the entire table if that is None. If it is empty, they are appended,
        and the files `removed` are removed in the same commit.
        """
        head_version = self.get_head_version()
        version = 0 if head_version is None else head_version + 1
        save_record(f"{self.path}/{_get_record_path(version)}", record)
        column, now_ms = self._partition_by, int(time.time() * 1000)

        def get_partition_values(file: DeltaFile) -> dict[str, str | None]:
            return {column: file.partition} if column else {}

        additions = [
            AddAction(
                file.path,
                file.size,
                get_partition_values(file),
                modification_time=now_ms,
                data_change=True,
                stats=json.dumps({"numRecords": file.row_count}),
            )
            for file in added
        ]
        delta_schema, partition_columns = Schema.from_arrow(schema), [column] if column else None
        if head_version is None:
            create_table_with_add_actions(self.path, delta_schema, additions, partition_by=partition_columns)
            return version
        removals = [RemoveAction(file.path, True, now_ms, file.size, get_partition_values(file)) for file in removed]
        DeltaTable(self.path).create_write_transaction(
            [*additions, *removals],
            "overwrite" if replaced_partitions is None or replaced_partitions else "append",
            delta_schema,
            partition_by=partition_columns,
            partition_filters=[(column, "in", list(replaced_partitions))] if column and replaced_partitions else None,
        )
        return version

    def vacuum(self, cutoff_time: float, pinned_versions: Collection[int]) -> None:
        """Delete the unpinned versions superseded by `cutoff_time` (Unix seconds), and unreferenced older files."""
        versions = self.list_versions()
        if not versions:
            return
        table_files = files.list_files(self.path)
        old_paths = {path for path, info in table_files.items() if info.mtime.timestamp() <= cutoff_time}
        expired_versions = [
            version
            for version, next_version in pairwise(versions)
            if _get_record_path(next_version) in old_paths and version not in pinned_versions
        ]
        retained_versions = set(versions).difference(expired_versions)
        referenced_paths = {path for version in retained_versions for path in self.load_record(version).paths}
        orphans = [path for path in old_paths - referenced_paths if not path.startswith(("_delta_log/", "_records/"))]
        for path in [*map(_get_record_path, expired_versions), *orphans]:
            files.remove_path(f"{self.path}/{path}")


def _get_record_path(version: int) -> str:
    return f"_records/{version}.json"
