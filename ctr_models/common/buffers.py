"""Zero-copy conversion between the buffers of Arrow arrays and NumPy arrays."""

from functools import cache

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ctr_models.common.columns import ArrowColumn

_STRING_TYPES = (pa.string(), pa.binary())
_get_arrow_type = cache(pa.from_numpy_dtype)


def make_contiguous(column: ArrowColumn) -> pa.Array:
    """Return `column` as one array without dictionary encoding. A single chunk is not copied."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def view_numbers(values: pa.Array, dtype: npt.DTypeLike) -> np.ndarray:
    """View fixed-width `values` as `dtype`, which must have the same width. The value of a null is undefined."""
    if not len(values):
        return np.empty(0, dtype)
    return np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * values.type.byte_width)


def get_string_buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes of a string or binary array, and the N + 1 offsets into them, which start at 0."""
    if not len(strings):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    offset_width = 4
    if strings.type not in _STRING_TYPES:
        strings, offset_width = strings.cast(pa.large_binary()), 8
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, f"i{offset_width}", len(strings) + 1, strings.offset * offset_width)
    start, end = offsets.item(0), offsets.item(-1)
    data = np.frombuffer(data_buffer or b"", np.uint8, end - start, start)
    return data, np.subtract(offsets, start, dtype=np.int64) if start else offsets.astype(np.int64)


def wrap_numbers(numbers: np.ndarray, nulls_from: pa.Array | None = None) -> pa.Array:
    """Wrap contiguous `numbers` as an Arrow array that is null where `nulls_from` is."""
    buffers = [_get_validity(nulls_from), pa.py_buffer(numbers)]
    return pa.Array.from_buffers(_get_arrow_type(numbers.dtype), len(numbers), buffers)


def wrap_lists(elements: pa.Array, offsets: np.ndarray, nulls_from: pa.Array) -> pa.Array:
    """Split `elements` at the N + 1 `offsets` into lists that are null where `nulls_from` is."""
    buffers = [_get_validity(nulls_from), _wrap_offsets(offsets)]
    return pa.Array.from_buffers(pa.list_(elements.type), len(offsets) - 1, buffers, children=[elements])


def wrap_strings(data: np.ndarray, offsets: np.ndarray, nulls_from: pa.Array | None = None) -> pa.Array:
    """Split the UTF-8 bytes `data` at the N + 1 `offsets` into strings that are null where `nulls_from` is."""
    buffers = [_get_validity(nulls_from), _wrap_offsets(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def _wrap_offsets(offsets: np.ndarray) -> pa.Buffer:
    if offsets.item(-1) >= 2**31:
        raise pa.ArrowInvalid(f"The offset {offsets[-1]} exceeds 32 bits. Process fewer rows at a time.")
    return pa.py_buffer(offsets.astype(np.int32))


def _get_validity(values: pa.Array | None) -> pa.Buffer | None:
    """Return the validity bitmap of `values` at offset 0, or None if there are no nulls."""
    if values is None or not values.null_count:
        return None
    if not values.offset and (bitmap := values.buffers()[0]) is not None:
        return bitmap
    is_valid = values.is_valid()
    return (pa.concat_arrays([is_valid]) if is_valid.offset else is_valid).buffers()[1]
