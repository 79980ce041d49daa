"""Writes DataFrames to a store's scratch directory."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from ctr_models.common import files
from jobs.dataframes.conversion import DataFrame, check_column_names, check_frame, convert_to_arrow, is_spark_frame
from jobs.storage.store import Store
from schemas.errors import UserError
lazy from jobs.engines.spark.frames import write_spark_frame

_ROW_GROUP_ROWS = 131_072


@contextmanager
def stage_tables(store: Store, frames: Mapping[str, DataFrame | None]) -> Iterator[Store]:
    """Yield a store from which ingestion reads `frames`, by table name. A table whose frame is None keeps its rows."""
    with ExitStack() as stack:
        directories = {
            name: stack.enter_context(stage_frame(store, frame, f"tables['{name}']")) for name, frame in frames.items()
        }
        yield Store(store.root, directories)


@contextmanager
def stage_frame(store: Store, frame: DataFrame | None, frame_name: str) -> Iterator[str]:
    """Yield a temporary directory with the rows of `frame` as Parquet files. For None, it is empty.

    In a UserError that the block raises, `frame_name` replaces the locations of these files.
    """
    with store.create_scratch_directory() as directory:
        if frame is not None:
            write_frame(frame, directory, frame_name)
        try:
            yield directory
        except UserError as error:
            error.args = (re.sub(rf"{re.escape(directory)}(/[\w-]+\.parquet)?", lambda _: frame_name, str(error)),)
            raise


def write_frame(frame: DataFrame, directory: str, frame_name: str) -> None:
    check_frame(frame, frame_name)
    if is_spark_frame(frame):
        check_column_names(frame.columns, frame_name)
        write_spark_frame(frame, directory)
        return
    table = convert_to_arrow(frame, frame_name)
    try:
        with (
            files.open_atomic_output(f"{directory}/part-00000.parquet") as file,
            # Without the Arrow schema, dictionaries are read back as plain values.
            pq.ParquetWriter(file, table.schema, store_schema=False) as writer,
        ):
            # The bytes identify the delivery, so they must not depend on the table's chunks.
            for start in range(0, len(table), _ROW_GROUP_ROWS):
                writer.write_table(table.slice(start, _ROW_GROUP_ROWS).combine_chunks())
    except pa.ArrowNotImplementedError as error:
        raise UserError(f"{frame_name} has a column that Parquet cannot store: {error}. Cast or drop it.") from None
