"""Conversion of lists of numbers to the vectors that a feature table stores."""

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import ArrowColumn, flatten_lists, to_float64
from ctr_models.common.ragged import compute_offsets
from schemas.errors import UserError
from schemas.features import MAX_VECTOR_DIMENSION


def cast_to_vectors(lists: ArrowColumn, spec_key: str) -> pa.Array:
    """Return list<float32>. A list without a direction is null: one that is empty, zero, or has a non-finite element.

    Raises UserError, which names `spec_key`, if a list has more than `MAX_VECTOR_DIMENSION` elements.
    """
    elements, lengths = flatten_lists(lists)
    if lengths.max(initial=0) > MAX_VECTOR_DIMENSION:
        raise UserError(
            f"{spec_key}: a vector has {lengths.max():,} elements, and the limit is {MAX_VECTOR_DIMENSION:,}. "
            "Reduce its dimension, or truncate it with `slice`."
        )
    with np.errstate(over="ignore"):
        values = to_float64(elements).astype(np.float32)
    is_valid = lengths > 0
    # `maximum` propagates NaN, which also represents a null element.
    magnitudes = np.maximum.reduceat(np.abs(values), compute_offsets(lengths)[:-1][is_valid])
    is_valid[is_valid.copy()] = np.isfinite(magnitudes) & (magnitudes > 0)
    if lengths[~is_valid].any():
        values = values[np.repeat(is_valid, lengths)]
    return pa.ListArray.from_arrays(compute_offsets(lengths * is_valid), values, mask=pa.array(~is_valid))
