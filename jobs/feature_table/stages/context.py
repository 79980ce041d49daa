"""The read-only context that the driver sends to every task of a batch, with access to the table's files."""

import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from ctr_models.common import files
from jobs.feature_table import state
from jobs.feature_table.aggregations.arrays import Arrays, concatenate_rows
from jobs.feature_table.aggregations.selection import Aggregator, make_aggregator
from jobs.feature_table.file_records import HashRangeFile, StateFile
from jobs.feature_table.lookup_groups import find_request_owners
from jobs.feature_table.stages.messages import (
    LOGGED_IMPRESSIONS,
    QUERY_IMPRESSIONS,
    ImpressionTopic,
    IndexFile,
    to_arrays,
)
from schemas.features import AggregateFeature
from schemas.label_guard import find_outcome_aggregates
from schemas.spec import Spec


@dataclass(frozen=True)
class BatchContext:
    spec: Spec
    table_path: str
    days: list[int]  # In ascending order.
    partition_count: int
    state_files: list[StateFile]  # The state at the start of the first day.
    item_files: list[HashRangeFile]
    output_schema: pa.Schema
    query_directory: str | None = None  # Set for retrieval, which writes its data and item files here, and no state.
    indexed_names: Collection[str] = ()  # The features and context columns whose lookup indexes retrieval also writes.

    @property
    def output_topic(self) -> ImpressionTopic:
        """The impressions whose features are written."""
        return QUERY_IMPRESSIONS if self.query_directory else LOGGED_IMPRESSIONS

    @property
    def output_directory(self) -> str:
        return self.query_directory or self.table_path

    @property
    def writes_state(self) -> bool:
        return not self.query_directory

    @property
    def writes_snapshot(self) -> bool:
        return self.writes_state and state.is_snapshot_due(self.state_files, self.days[0], self.days[-1])

    @property
    def aggregate_features(self) -> dict[str, AggregateFeature]:
        return {name: feature for name, feature in self.spec.features.items() if isinstance(feature, AggregateFeature)}

    @cached_property
    def request_owners(self) -> dict[str, str]:
        return find_request_owners(self.spec)

    @cached_property
    def outcome_aggregates(self) -> set[str]:
        return find_outcome_aggregates(self.spec)

    def make_aggregator(self, feature_name: str) -> Aggregator:
        return make_aggregator(self.spec, self.aggregate_features[feature_name])

    def load_state(self, name: str, key_column: str, partition: int, new_rows: Arrays | None) -> Arrays | None:
        """Return the partition's state of a feature or context, followed by `new_rows`. None if there is neither."""
        tables = [
            to_arrays(state.read_state_file(self.table_path, file, key_column, partition, self.partition_count))
            for file in self.state_files
            if file.name == name and file.overlaps_partition(partition, self.partition_count)
        ]
        if new_rows:
            tables.append(new_rows)
        return concatenate_rows(tables) if tables else None

    def write_state(self, name: str, partition: int, rows: Arrays, is_snapshot: bool) -> Iterator[StateFile]:
        """Write a state file and yield its record. An empty delta is skipped."""
        # An empty snapshot is needed: it records that all earlier state has expired.
        if not len(rows["day"]) and not is_snapshot:
            return
        table = pa.table(rows)
        dictionary_columns = [column for column in rows if column not in ("key", "user")]
        path, size = write_table_file(
            self.table_path, f"_state/{name}", table, use_dictionary=dictionary_columns, write_statistics=False
        )
        yield StateFile(
            path=path,
            rows=len(table),
            size=size,
            part=partition,
            parts=self.partition_count,
            name=name,
            first_day=self.days[0],
            last_day=self.days[-1],
            snapshot=is_snapshot,
        )

    def write_index(self, name: str, partition: int, rows: Arrays) -> IndexFile:
        path, _ = write_table_file(
            self.output_directory, "_indexes", pa.table(rows), use_dictionary=False, write_statistics=False
        )
        return IndexFile(name, partition, f"{self.output_directory}/{path}")


def write_table_file(directory: str, subdirectory: str, rows: pa.Table, **parquet_options: Any) -> tuple[str, int]:
    """Write a Parquet file, and return its path relative to `directory` and its size.

    A random name makes task retries safe.
    """
    path = f"{subdirectory}/{uuid.uuid4().hex}.parquet"
    return path, files.write_parquet(f"{directory}/{path}", rows, **parquet_options)
