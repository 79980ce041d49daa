"""Encoding of vectors, such as pretrained embeddings, as the principal components of their directions."""

from typing import Self

import numpy as np
from pydantic import BaseModel

from ctr_models.common.columns import ArrowColumn
from ctr_models.common.jit import compile_kernel
from ctr_models.common.vectors import compute_norms, to_vector_matrix
from ctr_models.encoding.jagged import JaggedIndices

_SAMPLE_SIZE = 10_000
_MIN_VARIANCE = 1e-10  # Of a component of unit vectors. A smaller one is rounding error.
_TOTAL_VARIANCE = 4.0  # Of all components. It is comparable to that of the weights of a binned number.


class VectorSample:
    """A uniform sample of a column's vectors in bounded memory. Missing vectors do not count towards its size."""

    def __init__(self, name: str) -> None:
        self._name, self._rng = name, np.random.default_rng(0)
        self._priorities, self.vectors = np.empty(0), np.empty((0, 0), np.float32)

    def add_column(self, column: ArrowColumn) -> None:
        """Raise UserError if a vector's length differs from that of an earlier one."""
        _, vectors = to_vector_matrix(self._name, column, self.vectors.shape[1])
        priorities = self._rng.random(len(vectors))
        threshold = self._priorities[-1] if len(self._priorities) == _SAMPLE_SIZE else 1
        candidates = np.argsort(priorities)[: min(_SAMPLE_SIZE, np.count_nonzero(priorities < threshold))]
        if len(candidates):
            priorities = np.append(self._priorities, priorities[candidates])
            vectors = np.concatenate([self.vectors.reshape(-1, vectors.shape[1]), vectors[candidates]])
            selected = np.argsort(priorities)[:_SAMPLE_SIZE]
            self._priorities, self.vectors = priorities[selected], vectors[selected]


class VectorEncoder(BaseModel, frozen=True):
    """The fitted projection (v / |v| - mean) @ axes of one column. Its fields are stored in a bundle.

    In an embedding table, the column has a row for missing vectors, a row for all others, and a row for each component,
    which the component multiplies. The field's embedding is thus a learned affine function of the normalized vector.
    """

    missing: int  # The column's first embedding row.
    mean: list[float]  # [dimension]. Empty if no training row had a vector.
    axes: list[list[float]]  # [components, dimension], in descending order of variance.

    @classmethod
    def fit(cls, sample: VectorSample, max_components: int, first_row: int = 0) -> Self:
        """All axes have the same scale, so that the projection preserves the ratios of distances."""
        if not len(sample.vectors):
            return cls(missing=first_row, mean=[], axes=[])
        directions = sample.vectors / compute_norms(sample.vectors)[:, None]
        mean = directions.mean(0)
        directions -= mean
        variances, eigenvectors = np.linalg.eigh(directions.T @ directions / len(directions))
        selected = np.flatnonzero(variances > _MIN_VARIANCE)[::-1][:max_components]
        scale = np.sqrt(_TOTAL_VARIANCE / max(variances[selected].sum(), _MIN_VARIANCE))
        return cls(missing=first_row, mean=mean.tolist(), axes=(scale * eigenvectors[:, selected].T).tolist())

    @property
    def row_count(self) -> int:
        return 2 + len(self.axes)


class VectorProjector:
    """Applies `encoder` to the column `name`. Its methods raise UserError for a vector of another length."""

    def __init__(self, name: str, encoder: VectorEncoder) -> None:
        self._name, self._missing_row, self._mean = name, encoder.missing, np.array(encoder.mean, np.float32)
        axes = np.array(encoder.axes, np.float32).reshape(len(encoder.axes), len(encoder.mean))
        self._axes = np.ascontiguousarray(axes.T)

    def project_column(self, column: ArrowColumn) -> np.ndarray:
        """Return float32 [rows, components]. A vector that is missing, zero or not finite gives NaN."""
        row_indices, vectors = to_vector_matrix(self._name, column, len(self._mean))
        components = np.full((len(column), self._axes.shape[1]), np.nan, np.float32)
        _project_vectors(vectors, compute_norms(vectors), self._mean, self._axes, row_indices, components)
        return components

    def encode_column(self, column: ArrowColumn) -> JaggedIndices:
        """Return a bag for each row."""
        components = self.project_column(column)
        is_missing, bag_size = np.isnan(components[:, :1]).all(1), 1 + components.shape[1]
        indices = np.tile(self._missing_row + 1 + np.arange(bag_size, dtype=np.int32), (len(column), 1))
        weights = np.hstack([np.ones((len(column), 1), np.float32), components])
        indices[is_missing], weights[is_missing] = self._missing_row, 1 / bag_size
        return JaggedIndices(np.arange(len(column) + 1) * bag_size, indices.ravel(), weights.ravel())


@compile_kernel()
def _project_vectors(
    vectors: np.ndarray,
    norms: np.ndarray,
    mean: np.ndarray,
    axes: np.ndarray,
    row_indices: np.ndarray,
    components: np.ndarray,
) -> None:
    """Write the projection of each vector on `axes` [dimension, components] to its row of `components`.

    Unlike in a BLAS call, the rounding does not depend on the row count, so a tree takes the same branch in any batch.
    """
    for index, row in enumerate(row_indices):
        if 0 < norms[index] < np.inf:
            output, scale = components[row], 1 / norms[index]
            output[:] = 0
            for element in range(len(mean)):
                value, weights = np.float32(vectors[index, element] * scale) - mean[element], axes[element]
                for component in range(len(output)):
                    output[component] += value * weights[component]
