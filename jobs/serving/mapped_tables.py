"""Tables that are memory-mapped instead of read: one uncompressed Arrow file for each column.

Each column is one array, so a row is found by its index alone. Writing holds one column in memory at a time.
"""

import uuid
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctr_models.common.buffers import make_contiguous
from ctr_models.common.columns import ArrowColumn
from jobs.feature_table.aggregations.arrays import Arrays

# A larger column needs 64-bit offsets.
MAX_NARROW_BYTES = 2**31 - 1


def write_column(directory: str, name: str, values: ArrowColumn, order: np.ndarray | None = None) -> str:
    """Write `values`, or those at the indices `order`, to a new file in `directory`, and return its name."""
    # The schema of an empty table in the metadata restores a widened type.
    metadata = {"schema": pa.schema({name: values.type}).serialize().to_pybytes()}
    if values.nbytes > MAX_NARROW_BYTES:
        values = values.cast(_widen_offsets(values.type))
    array = make_contiguous(values)
    batch = pa.record_batch([array if order is None else array.take(order)], [name], metadata=metadata)
    file_name = f"{uuid.uuid4().hex}.arrow"
    with pa.ipc.new_file(f"{directory}/{file_name}", batch.schema) as writer:
        writer.write_batch(batch)
    return file_name


def _widen_offsets(data_type: pa.DataType) -> pa.DataType:
    if pa.types.is_list(data_type):
        return pa.large_list(_widen_offsets(data_type.value_type))
    return pa.large_string() if data_type == pa.string() else data_type


class MappedTable:
    """The columns in `file_names`, which may differ in length. They stay readable after the files are deleted."""

    def __init__(self, directory: str, file_names: Sequence[str]) -> None:
        self.columns: dict[str, pa.Array] = {}
        self._fields: dict[str, pa.Field] = {}
        for file_name in file_names:
            with pa.memory_map(f"{directory}/{file_name}") as file:
                batch = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False)).get_batch(0)
            field = pa.ipc.read_schema(pa.py_buffer(batch.schema.metadata[b"schema"])).field(0)
            self.columns[field.name], self._fields[field.name] = batch.column(0), field

    def view_arrays(self) -> Arrays:
        """View all columns, which must be numbers without nulls, as NumPy arrays."""
        return {name: values.to_numpy() for name, values in self.columns.items()}

    def select(self, names: Sequence[str]) -> RowSelector:
        batch = pa.record_batch([self.columns[name] for name in names], list(names))
        return RowSelector(batch, pa.schema(self._fields[name] for name in names))


class RowSelector:
    """Copies rows of some mapped columns."""

    def __init__(self, batch: pa.RecordBatch, schema: pa.Schema) -> None:
        self._batch, self._schema, self._is_widened = batch, schema, batch.schema.types != schema.types

    def take(self, indices: pa.Array) -> pa.RecordBatch:
        rows = self._batch.take(indices)
        return rows.cast(self._schema) if self._is_widened else rows
