"""Conversion of Arrow columns to NumPy arrays."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.ragged import compute_offsets, compute_positions

type ArrowColumn = pa.Array | pa.ChunkedArray


def to_int64(column: ArrowColumn, null_value: int = 0) -> np.ndarray:
    """Nulls become `null_value`, where `to_numpy` would convert the column to lossy floats."""
    if not pa.types.is_signed_integer(column.type):
        column = column.cast(pa.int64())
    if not column.null_count:
        return _make_read_only(column.to_numpy().astype(np.int64, copy=False))
    if isinstance(column, pa.ChunkedArray):
        return _make_read_only(np.concatenate([to_int64(chunk, null_value) for chunk in column.chunks]))
    width = column.type.byte_width
    integers = np.frombuffer(column.buffers()[1], f"i{width}", len(column), column.offset * width).astype(np.int64)
    integers[get_null_mask(column)] = null_value
    return _make_read_only(integers)


def to_float64(column: ArrowColumn) -> np.ndarray:
    """Nulls become NaN."""
    if column.type != pa.float64():
        column = column.cast(pa.float64(), safe=False)
    return _make_read_only(column.to_numpy(zero_copy_only=False))


def _make_read_only(values: np.ndarray) -> np.ndarray:
    """Arrow returns a read-only view or a writable copy, depending on the data. Numba would compile for each."""
    values.setflags(write=False)
    return values


def get_null_mask(column: ArrowColumn) -> np.ndarray:
    # The `null_count` and the bitmap of a dictionary array omit the nulls in its dictionary.
    if not pa.types.is_dictionary(column.type):
        if not column.null_count:
            return np.zeros(len(column), bool)
        if isinstance(column, pa.Array) and not column.offset and (bitmap := column.buffers()[0]):
            return np.unpackbits(~np.frombuffer(bitmap, np.uint8), count=len(column), bitorder="little").view(bool)
    return column.is_null().to_numpy(zero_copy_only=False)


def flatten_lists(column: ArrowColumn) -> tuple[ArrowColumn, np.ndarray]:
    """Return the concatenated elements of a list column, and each list's length. A null list has length 0.

    The elements of a map are structs of a key and a value.
    """
    if type(column) is pa.ListArray and len(column):
        offsets = np.frombuffer(column.buffers()[1], np.int32, len(column) + 1, 4 * column.offset)
        lengths = np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)
        # Arrow allows a null list to span elements.
        if not (column.null_count and lengths[get_null_mask(column)].any()):
            return column.values[offsets.item(0) : offsets.item(-1)], _make_read_only(lengths)
    if pa.types.is_null(column.type):
        column = column.cast(pa.list_(pa.int64()))
    elif pa.types.is_map(column.type):
        column = column.cast(pa.list_(pa.struct([column.type.key_field, column.type.item_field])))
    return pc.list_flatten(column), to_int64(pc.list_value_length(column))


def flatten_aligned(column: ArrowColumn, lengths: np.ndarray) -> np.ndarray:
    """Flatten lists of numbers to float64, truncating each list or padding it with NaN to match `lengths`."""
    values, actual_lengths = flatten_lists(column)
    if np.array_equal(actual_lengths, lengths):
        return to_float64(values)
    positions = compute_positions(lengths)
    starts = np.repeat(compute_offsets(actual_lengths)[:-1], lengths)
    indices = np.where(positions < np.repeat(actual_lengths, lengths), starts + positions, -1)
    return np.append(to_float64(values), np.nan)[indices]
