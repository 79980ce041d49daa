"""Writes the mapped tables of an export. Each function returns the names of the files that it wrote in `directory`."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa

from ctr_models.common import files
from ctr_models.common.columns import to_int64
from jobs.engines.scans import write_rows
from jobs.feature_table.inputs.joins import VALID_FROM_COLUMN, TableReader, compute_table_nodes
from jobs.feature_table.stages.messages import IndexFile
from jobs.kernels.sorting import compute_sort_order
from jobs.serving.joined_tables import KEY_COLUMN
from jobs.serving.mapped_tables import write_column
from jobs.serving.request_graph import RequestGraph
from jobs.storage.parquet import read_schema
from schemas.impressions import JoinConfig
from schemas.manifest import VERSION_COLUMN


def write_joined_table(
    directory: str, graph: RequestGraph, join: JoinConfig, read_table: TableReader, scratch_directory: str
) -> list[str]:
    nodes, key = graph.table_nodes[join.name], graph.join_keys[join.name]
    rows, default_row = compute_table_nodes(graph.resolver, join, read_table, nodes)
    key_names = [node.name for node in key.right_nodes]
    rows = rows.map(
        lambda table: table.append_column(KEY_COLUMN, pa.array(key.encode(table.select(key_names).columns)))
    )
    locations = [file.location for file in write_rows(rows, scratch_directory)]

    def read_column(name: str) -> pa.ChunkedArray:
        return _read_column(locations, rows.schema.field(name))

    sort_columns = {name: read_column(name) for name in (VALID_FROM_COLUMN, KEY_COLUMN) if name in rows.schema.names}
    order = np.lexsort([to_int64(column) for column in sort_columns.values()])
    file_names = [write_column(directory, name, column, order) for name, column in sort_columns.items()]
    order = np.append(order, len(order))
    for node in nodes:
        column = read_column(node.name)
        column = pa.chunked_array([*column.chunks, *default_row[node.name].cast(column.type).chunks])
        file_names.append(write_column(directory, node.name, column, order))
    return file_names


def write_indexes(directory: str, index_files: Sequence[IndexFile]) -> Iterator[tuple[str, list[str]]]:
    """Concatenate the partitions of each index, and yield its name and files."""
    for name, partitions in groupby(sorted(index_files), lambda file: file.name):
        locations = [file.location for file in partitions]
        fields = read_schema(locations[0])
        yield name, [write_column(directory, field.name, _read_column(locations, field)) for field in fields]


def write_items(directory: str, locations: Sequence[str], column_names: Sequence[str]) -> list[str]:
    """Write the item files at `locations`, sorted by version."""
    schema = read_schema(locations[0])
    order = compute_sort_order(to_int64(_read_column(locations, schema.field(VERSION_COLUMN))))
    return [
        write_column(directory, name, _read_column(locations, schema.field(name)), order)
        for name in [VERSION_COLUMN, *column_names]
    ]


def _read_column(locations: Sequence[str], field: pa.Field) -> pa.ChunkedArray:
    columns = (files.open_parquet(location).read([field.name])[field.name].cast(field.type) for location in locations)
    return pa.chunked_array([chunk for column in columns for chunk in column.chunks], field.type)
