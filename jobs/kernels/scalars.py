"""Constant operands. Converting a Python value takes Arrow longer than most kernels take on a few hundred rows."""

from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc


@lru_cache(maxsize=1024, typed=True)
def make_scalar(value: float | str | None, data_type: pa.DataType) -> pa.Scalar:
    """Return a cached scalar. `value` cannot be -0.0, which is the same key as 0.0."""
    return pa.scalar(value, data_type)


def fill_nulls(values: pa.Array, value: float | str) -> pa.Array:
    """Return `values` with each null replaced by `value`."""
    return pc.coalesce(values, make_scalar(value, values.type)) if values.null_count else values
