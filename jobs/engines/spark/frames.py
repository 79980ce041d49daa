"""Moves rows between the application's DataFrames and Parquet files, on the executors.

Arrow does the I/O, so it needs no Hadoop connector, and no Parquet or time zone setting of the session affects it.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import TaskContext
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from ctr_models.common import files
from jobs.engines.spark.session import get_context, get_session


def write_spark_frame(frame: DataFrame, directory: str) -> None:
    """Write one file for each non-empty partition of `frame`, or one empty file."""
    get_context(frame.sparkSession)
    get_session()  # It sends the source code to the executors.
    # `mapInArrow` rejects column names that contain dots or backticks.
    renamed_frame = frame.toDF(*_make_column_names(len(frame.columns)))
    if not renamed_frame.mapInArrow(partial(_write_partition, directory, frame.columns), "partition int").collect():
        files.write_parquet(
            f"{directory}/part-00000.parquet", to_arrow_schema(frame.schema, timezone="UTC").empty_table()
        )


def read_spark_frame(spark: SparkSession, location: str) -> DataFrame:
    """Return a lazy DataFrame of the Parquet file at `location`."""
    with files.open_parquet(location) as parquet:
        schema, row_group_count = parquet.schema_arrow, parquet.num_row_groups
    spark_schema = from_arrow_schema(pa.schema(zip(_make_column_names(len(schema)), schema.types, strict=True)))
    row_groups = spark.range(row_group_count)
    return row_groups.mapInArrow(partial(_read_row_groups, location), spark_schema).toDF(*schema.names)


def _make_column_names(column_count: int) -> list[str]:
    return [f"_c0_{index}" for index in range(column_count)]


def _write_partition(directory: str, names: list[str], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    renamed_batches = (batch.rename_columns(names) for batch in batches)
    if (first_batch := next(renamed_batches, None)) is None:
        return
    task = TaskContext.get()
    assert task is not None
    with (
        files.open_atomic_output(f"{directory}/part-{task.partitionId():05}.parquet") as file,
        pq.ParquetWriter(file, first_batch.schema, store_schema=False) as writer,
    ):
        for batch in chain([first_batch], renamed_batches):
            writer.write_batch(batch)
    yield pa.record_batch({"partition": pa.array([task.partitionId()], pa.int32())})


def _read_row_groups(location: str, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    with files.open_parquet(location) as parquet:
        names = _make_column_names(len(parquet.schema_arrow))
        for indices in batches:
            yield from (
                batch.rename_columns(names) for batch in parquet.iter_batches(row_groups=indices["id"].to_pylist())
            )
