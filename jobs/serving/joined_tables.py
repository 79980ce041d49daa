"""A joined table in an export: its rows with their precomputed columns, sorted by key and `valid_from`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import ArrowColumn, to_int64
from jobs.feature_table.inputs.graph import ColumnNode
from jobs.feature_table.inputs.joins import VALID_FROM_COLUMN
from jobs.kernels.keys import encode_keys, find_null_keys, unify_key_types
from jobs.kernels.search import find_as_of, find_keys
from jobs.serving.mapped_tables import MappedTable

# Except for this and `VALID_FROM_COLUMN`, a column is named after its node, and ends with the value for a miss.
KEY_COLUMN = "_key"


class JoinKey:
    """Encodes the key of either side of a join, as the batch job's join does."""

    def __init__(self, left_nodes: Sequence[ColumnNode], right_nodes: Sequence[ColumnNode]) -> None:
        self.left_nodes, self.right_nodes = left_nodes, right_nodes
        self._types = [
            unify_key_types(pa.field(left.name, left.data_type), pa.field(right.name, right.data_type))
            for left, right in zip(left_nodes, right_nodes, strict=True)
        ]

    def encode(self, columns: Sequence[ArrowColumn]) -> np.ndarray:
        return encode_keys(columns, self._types, null_safe=False)


class JoinedTable:
    def __init__(self, table: MappedTable, key: JoinKey) -> None:
        self.table, self.key = table, key
        self._codes = table.columns[KEY_COLUMN].to_numpy()
        self.is_versioned = VALID_FROM_COLUMN in table.columns
        self._valid_from = table.columns[VALID_FROM_COLUMN].to_numpy() if self.is_versioned else self._codes
        self.default_index = len(self._codes)

    def find_rows(self, key_columns: Sequence[ArrowColumn], times: ArrowColumn | None) -> np.ndarray:
        """Return the index of each key's row, or `default_index`. A versioned table needs `times`."""
        codes = self.key.encode(key_columns)
        if times is None:
            indices = find_keys(self._codes, codes)
        else:
            indices = find_as_of(self._codes, self._valid_from, codes, to_int64(times))
        indices[indices < 0] = self.default_index
        if any(column.null_count for column in key_columns):
            indices[find_null_keys(key_columns)] = self.default_index
        return indices
