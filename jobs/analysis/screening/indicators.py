"""Multi-hot encoding of any feature column. A level is an id, a quantile bin or "missing"."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from jobs.analysis.binning import QuantileBins

# Deciles, with finer bins in the tails, where a leak of a rare label would concentrate.
_QUANTILES = [0.001, 0.01, 0.05, *np.arange(1, 10) / 10, 0.95, 0.99, 0.999]


@dataclass
class LevelIndicators:
    matrix: sparse.csr_array  # [rows, levels] of 0 and 1. The last level is "missing".
    distinct_count: int  # Of the column's values, before binning or pooling.

    @property
    def missing_level(self) -> int:
        return self.matrix.shape[1] - 1

    @property
    def row_counts(self) -> np.ndarray:
        """The number of rows with each level."""
        return self.matrix.sum(axis=0)

    def sum_by_level(self, row_values: np.ndarray) -> np.ndarray:
        return row_values.astype(np.float64) @ self.matrix

    def pool_other_levels(self, levels: np.ndarray) -> LevelIndicators:
        """Return indicators of `levels` in that order, then of all other levels as one, then of "missing"."""
        levels = levels[levels != self.missing_level]
        new_levels = np.full(self.missing_level + 1, len(levels))
        new_levels[levels] = np.arange(len(levels))
        new_levels[self.missing_level] = len(levels) + 1
        row_indices, old_levels = self.matrix.nonzero()
        matrix = _make_matrix(row_indices, new_levels[old_levels], (self.matrix.shape[0], len(levels) + 2))
        return LevelIndicators(matrix, self.distinct_count)


@dataclass
class CategoricalIndicators(LevelIndicators):
    ids: np.ndarray  # One per level, except "missing".


@dataclass
class NumericIndicators(LevelIndicators):
    values: np.ndarray  # One per row.
    bins: QuantileBins


def encode_indicators(column: pa.ChunkedArray) -> CategoricalIndicators | NumericIndicators:
    """Encode a column of floats, of integer ids, or of lists of ids. A row with no id is "missing"."""
    row_count = len(column)
    row_indices = np.arange(row_count)
    if pa.types.is_floating(column.type):
        values = column.to_numpy()
        bins = QuantileBins(values, _QUANTILES)
        matrix = _make_matrix(row_indices, bins.assign_bins(values), (row_count, len(bins.names) + 1))
        return NumericIndicators(matrix, bins.distinct_count, values, bins)

    if not pa.types.is_integer(column.type):
        row_indices, column = pc.list_parent_indices(column).to_numpy(), pc.list_flatten(column)
    row_indices = row_indices[column.is_valid().to_numpy()]
    ids, levels = np.unique(column.drop_null().to_numpy(), return_inverse=True)
    empty_row_indices = np.flatnonzero(np.bincount(row_indices, minlength=row_count) == 0)
    row_indices = np.append(row_indices, empty_row_indices)
    levels = np.append(levels, np.full(len(empty_row_indices), len(ids)))
    return CategoricalIndicators(_make_matrix(row_indices, levels, (row_count, len(ids) + 1)), len(ids), ids)


def _make_matrix(row_indices: np.ndarray, levels: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    # Duplicate entries are summed, and `sign` clips them to 1.
    return sparse.csr_array((np.ones(len(row_indices)), (row_indices, levels)), shape=shape).sign()
