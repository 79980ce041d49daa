"""Conversion of a vector column, which is a list column whose non-empty lists have one length, to a matrix."""

import numpy as np

from ctr_models.common.columns import ArrowColumn, flatten_lists
from schemas.errors import UserError


def to_vector_matrix(name: str, column: ArrowColumn, dimension: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rows that have a vector, and their vectors as read-only float32 [vectors, dimension].

    Raise UserError, which names the column `name`, if a vector's length is not `dimension`. If that is 0, the length
    of the first vector is expected.
    """
    elements, lengths = flatten_lists(column)
    row_indices = np.flatnonzero(lengths)
    dimension = check_vector_lengths(name, lengths[row_indices], dimension)
    values = np.ascontiguousarray(elements.to_numpy(zero_copy_only=False), np.float32)
    matrix = values.reshape(len(row_indices), dimension)
    matrix.setflags(write=False)  # Otherwise that depends on the column, and Numba would compile for each case.
    return row_indices, matrix


def check_vector_lengths(name: str, lengths: np.ndarray, dimension: int = 0) -> int:
    """Return `dimension` or, if that is 0, the first of `lengths`. Raise UserError if one of them differs from it."""
    dimension = dimension or int(lengths[:1].sum())
    if len(other_lengths := lengths[lengths != dimension]):
        raise UserError(
            f"The vector feature '{name}' has vectors of lengths {dimension} and {other_lengths[0]}. "
            "Pass vectors of one length, or null for a missing one."
        )
    return dimension


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    """Return the Euclidean norm of each row in float64, in which no square of a float32 overflows."""
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))
