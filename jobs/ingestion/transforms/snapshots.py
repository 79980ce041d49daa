"""Reading a version of an ingested table, directly from its Parquet files."""

from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from jobs.engines.relation import Relation
from jobs.engines.scans import ParquetInput, scan_parquet
from jobs.ingestion.records import IngestionRecord, TableSnapshot
from jobs.kernels.types import parse_schema


def get_stored_schema(record: IngestionRecord) -> pa.Schema:
    return parse_schema(record.spark_schema)


def read_ingested_table(
    snapshot: TableSnapshot, days: Collection[int] | None = None, columns: Sequence[str] | None = None
) -> Relation:
    """Read the `columns`, or all columns, of the rows of `days`, or of all days. An undated table ignores `days`."""
    schema = get_stored_schema(snapshot.record)
    names = schema.names if columns is None else list(columns)
    data_files = [file for file in snapshot.files if days is None or file.day is None or file.day in days]
    inputs = [ParquetInput(f"{snapshot.path}/{file.path}", file.rows) for file in data_files]
    if days is None or "_day" not in schema.names or all(file.day is not None for file in data_files):
        return scan_parquet(pa.schema(map(schema.field, names)), inputs)
    selected_days = pa.array([day for day in snapshot.days if day in days], pa.int32())
    rows = scan_parquet(pa.schema(map(schema.field, dict.fromkeys([*names, "_day"]))), inputs)
    return rows.filter(lambda table: pc.is_in(table["_day"], selected_days)).select(names)
