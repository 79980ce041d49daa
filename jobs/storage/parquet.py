"""Streaming reads and writes of Parquet files that may not fit in memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from ctr_models.common.files import open_atomic_output
from ctr_models.data.row_filter import open_parquet_stream


def read_schema(location: str) -> pa.Schema:
    with open_parquet_stream(location) as parquet:
        return parquet.schema_arrow


def read_batches(location: str) -> Iterator[pa.Table]:
    with open_parquet_stream(location) as parquet:
        yield from map(pa.table, parquet.iter_batches())


@contextmanager
def open_parquet_writer(location: str, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
    """Open a writer whose file replaces `location` only if the block succeeds."""
    with open_atomic_output(location) as file, pq.ParquetWriter(file, schema) as writer:
        yield writer
