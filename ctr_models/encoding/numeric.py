"""Encoding of numbers as weighted embedding indices and as standardized values."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel

from ctr_models.common.jit import compile_kernel
from ctr_models.common.ragged import compute_offsets
from ctr_models.encoding.jagged import JaggedArrays, JaggedIndices
from schemas.training import EncodingConfig

_MAX_MAGNITUDE = 1e100  # Replaces infinity, and has a finite square.
_MAX_Z_SCORE = 5.0
# A value is excluded from the scaling statistics beyond this many (nonzero) median absolute deviations.
_OUTLIER_THRESHOLD = 100
_BINS, _STANDARD, _MINMAX = range(3)
_SCALE_CODES = {"bins": _BINS, "standard": _STANDARD, "minmax": _MINMAX}


class NumericEncoder(BaseModel, frozen=True):
    """Maps one column's numbers to embedding rows. Its fields are stored in encoder.json.

    The column has a row for missing values, then a shared row that the scaled number multiplies, then a row for each
    bin edge. With `scale` "bins", a number interpolates between the rows of its two nearest edges, so that close values
    get similar vectors. The shared row is then weighted by the centered rank, so that a monotonic trend is learned from
    all examples and not separately in each bin.
    """

    missing: int  # The column's first embedding row.
    transform: str
    scale: str
    # The mean, standard deviation, minimum and maximum of the transformed sample, without outliers.
    mean: float
    deviation: float
    low: float
    high: float
    edges: list[float]
    ranks: list[float]  # The centered rank of each edge.

    @classmethod
    def fit(cls, sample: np.ndarray, encoding: EncodingConfig, first_row: int) -> Self:
        """Fit on the finite values of `sample`. The encoder uses `row_count` embedding rows from `first_row`."""
        values = _apply_transform(sample[np.isfinite(sample)], encoding.transform)
        values = values if len(values) else np.zeros(1)
        distances = np.abs(values - np.quantile(values, 0.5, method="lower"))
        median_distance = np.quantile(distances[distances > 0], 0.5, method="lower") if distances.any() else 0
        inliers = values[distances <= _OUTLIER_THRESHOLD * median_distance]
        edges, ranks = _compute_bin_edges(values, encoding.bins) if encoding.scale == "bins" else ([], [])
        return cls(
            missing=first_row,
            transform=encoding.transform,
            scale=encoding.scale,
            mean=inliers.mean(),
            deviation=inliers.std() or 1.0,
            low=inliers.min(),
            high=inliers.max(),
            edges=edges,
            ranks=ranks,
        )

    @property
    def row_count(self) -> int:
        return 2 + len(self.edges)


class StackedNumberEncoder:
    """Applies each of `encoders` to one column."""

    def __init__(self, encoders: Sequence[NumericEncoder]) -> None:
        transforms = np.array([encoder.transform for encoder in encoders], str)
        self._columns_by_transform = {name: np.flatnonzero(transforms == name) for name in set(transforms.tolist())}
        self._parameters = (
            np.array([_SCALE_CODES[encoder.scale] for encoder in encoders], np.int64),
            np.array([encoder.missing for encoder in encoders], np.int64),
            np.array([(encoder.mean, encoder.deviation, encoder.low, encoder.high) for encoder in encoders]),
            compute_offsets(np.array([len(encoder.edges) for encoder in encoders], np.int64)),
            np.array([edge for encoder in encoders for edge in encoder.edges]),
            np.array([rank for encoder in encoders for rank in encoder.ranks]),
        )

    def encode_numbers(self, numbers: np.ndarray) -> tuple[JaggedIndices, np.ndarray]:
        """Return the bags [columns * rows] and the clipped float32 z-scores [rows, columns] of `numbers`.

        `numbers` is [columns, rows]. NaN maps to the row for missing values, and to a z-score of 0.
        """
        values = np.empty(numbers.shape)
        for transform, columns in self._columns_by_transform.items():
            values[columns] = _apply_transform(numbers[columns], transform)
        bags, z_scores = _encode_columns(values, *self._parameters)
        return JaggedIndices(*bags), np.ascontiguousarray(z_scores.T)


@compile_kernel(error_model="numpy")
def _encode_columns(
    values: np.ndarray,
    scales: np.ndarray,
    missing_rows: np.ndarray,
    statistics: np.ndarray,
    edge_offsets: np.ndarray,
    edges: np.ndarray,
    ranks: np.ndarray,
) -> tuple[JaggedArrays, np.ndarray]:
    """Return the bags and the z-scores of the transformed `values` [columns, rows], both in that order."""
    row_count, bag_sizes = values.shape[1], np.where(scales == _BINS, 3, 1)
    entry_count, offsets = row_count * bag_sizes.sum(), np.zeros(values.size + 1, np.int64)
    indices, weights = np.empty(entry_count, np.int32), np.empty(entry_count, np.float32)
    z_scores = np.empty(values.shape, np.float32)
    for column, bag_size in enumerate(bag_sizes):
        mean, deviation, low, high = statistics[column]
        missing_row, start = missing_rows[column], offsets[column * row_count]
        bag_ends = offsets[column * row_count + 1 :]
        for row in range(row_count):
            z_score = (values[column, row] - mean) / deviation
            z_scores[column, row] = 0 if np.isnan(z_score) else min(max(z_score, -_MAX_Z_SCORE), _MAX_Z_SCORE)
            bag_ends[row] = start + (row + 1) * bag_size
        if scales[column] == _BINS:
            bins = slice(edge_offsets[column], edge_offsets[column + 1])
            _encode_binned(values[column], edges[bins], ranks[bins], missing_row, indices[start:], weights[start:])
            continue
        for row, value in enumerate(values[column]):
            if np.isnan(value):
                indices[start + row], weights[start + row] = missing_row, 1
            elif scales[column] == _STANDARD:
                indices[start + row], weights[start + row] = missing_row + 1, z_scores[column, row]
            else:
                fraction = (value - low) / (high - low if high > low else 1)
                indices[start + row], weights[start + row] = missing_row + 1, min(max(fraction, 0), 1)
    return (offsets, indices, weights), z_scores


@compile_kernel(error_model="numpy")
def _encode_binned(
    values: np.ndarray, edges: np.ndarray, ranks: np.ndarray, missing_row: int, indices: np.ndarray, weights: np.ndarray
) -> None:
    """Write three `indices` and `weights` for each value: of the shared row, the lower edge and the upper edge."""
    # A binary search for the last edge that is at most the value. All values advance together, without branches.
    lower_edges, last_edge, span = np.zeros(len(values), np.uint64), np.uint64(len(edges) - 1), len(edges)
    while span > 1:
        step = np.uint64(span // 2)
        for index, value in enumerate(values):
            lower_edges[index] += step * np.uint64(edges[lower_edges[index] + step] <= value)
        span -= span // 2
    for index, value in enumerate(values):
        lower = lower_edges[index]
        upper = min(lower + np.uint64(1), last_edge)
        fraction = max((value - edges[lower]) / (edges[upper] - edges[lower]), 0) if lower < upper else 0
        entries = (
            (1, ranks[lower] * (1 - fraction) + ranks[upper] * fraction),
            (2 + int(np.int64(lower)), 1.0 - fraction),
            (2 + int(np.int64(upper)), fraction),
        )
        for entry, (row, weight) in enumerate(entries):
            indices[np.uint64(3 * index + entry)] = missing_row if np.isnan(value) else missing_row + row
            weights[np.uint64(3 * index + entry)] = 1 / 3 if np.isnan(value) else weight


def _apply_transform(numbers: np.ndarray, transform: str) -> np.ndarray:
    numbers = numbers.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    if transform == "none":
        return numbers
    magnitudes = np.log1p(np.abs(numbers))
    return np.copysign(magnitudes**2 if transform == "log_squared" else magnitudes, numbers)


def _compute_bin_edges(values: np.ndarray, bin_count: int) -> tuple[list[float], list[float]]:
    """Return equal-frequency edges from the minimum to the maximum, and their centered ranks with a variance near 1."""
    edges, counts = np.unique(values, return_counts=True)
    ranks = ((counts.cumsum() - counts / 2) / len(values) - 0.5) * np.sqrt(12)
    if len(edges) > bin_count + 1:
        # Cap each value's weight at one bin, so that a dominant value such as 0 takes only one edge.
        weights = counts.astype(float)
        for _ in range(10):
            weights = np.minimum(weights, weights.sum() / bin_count)
        cumulative_weights = weights.cumsum()
        edge_indices = np.unique(cumulative_weights.searchsorted(np.linspace(0, cumulative_weights[-1], bin_count + 1)))
        edges, ranks = edges[edge_indices], ranks[edge_indices]
    return edges.tolist(), ranks.tolist()
