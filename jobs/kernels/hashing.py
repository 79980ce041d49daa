"""Row hashes that equal Spark's `xxhash64`: the hash of each value is the seed of the next, and nulls are skipped."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctr_models.common.buffers import get_string_buffers, make_contiguous, view_numbers, wrap_numbers
from ctr_models.common.columns import ArrowColumn, get_null_mask
from jobs.kernels.casts import cast_values
from jobs.kernels.lists import drop_null_elements, unwrap_lists
lazy from ctr_models.common import xxh64

_MAX_LONG_DECIMAL_PRECISION = 18


def hash_typed(columns: Sequence[ArrowColumn]) -> np.ndarray:
    """Return Spark's `xxhash64(*columns)` as int64. Raises TypeError for a type that Spark lacks."""
    hashes = xxh64.make_seeds(len(columns[0]))
    for column in columns:
        _update_hashes(hashes, make_contiguous(column))
    return hashes.view(np.int64)


def hash_columns(columns: Sequence[ArrowColumn]) -> np.ndarray:
    """Hash each of `columns` followed by its null flag, so that (null, 1) and (1, null) differ."""
    hashes = xxh64.make_seeds(len(columns[0]))
    for column in map(make_contiguous, columns):
        _update_hashes(hashes, column)
        xxh64.update_with_integers(hashes, get_null_mask(column).astype(np.uint32))
    return hashes.view(np.int64)


def hash_key_columns(columns: Sequence[ArrowColumn]) -> np.ndarray:
    """Hash `columns` as strings, so that equal keys of different types have equal hashes."""
    return hash_columns([cast_values(make_contiguous(column), pa.string()) for column in columns])


def _update_hashes(hashes: np.ndarray, values: pa.Array) -> None:
    """Replace each of `hashes` with the hash of its value under that seed, unless the value is null."""
    if len(values) != len(hashes):  # The kernels do not check bounds.
        raise ValueError(f"Cannot hash a column of {len(values)} rows with one of {len(hashes)} rows.")
    if values.null_count == len(values):
        return
    if not values.null_count:
        _update_all_hashes(hashes, values)
        return
    (null_rows,) = get_null_mask(values).nonzero()
    seeds = hashes[null_rows]
    _update_all_hashes(hashes, values)
    hashes[null_rows] = seeds


def _update_all_hashes(hashes: np.ndarray, values: pa.Array) -> None:
    """Like `_update_hashes`, but the hash of a null is undefined."""
    data_type = values.type
    if pa.types.is_primitive(data_type):
        xxh64.update_with_integers(hashes, _to_bits(values))
    elif pa.types.is_decimal(data_type):
        _update_with_decimals(hashes, values)
    elif pa.types.is_struct(data_type):
        for field_values in values.flatten():
            _update_hashes(hashes, make_contiguous(field_values))
    elif pa.types.is_map(data_type):
        entry_type = pa.struct([data_type.key_field, data_type.item_field])
        _update_with_lists(hashes, values.cast(pa.list_(entry_type)))
    elif pa.types.is_nested(data_type):
        _update_with_lists(hashes, values)
    else:
        data, offsets = get_string_buffers(values)
        xxh64.update_with_bytes(hashes, data, offsets[:-1], offsets[1:])


def _to_bits(values: pa.Array) -> np.ndarray:
    """Return the Java int or long that Spark hashes for each of the fixed-width `values`, as uint32 or uint64."""
    data_type = values.type
    if pa.types.is_unsigned_integer(data_type) or pa.types.is_float16(data_type):
        raise TypeError(f"Cannot hash values of type {data_type}, which is not a Spark type.")
    if pa.types.is_floating(data_type):
        with np.errstate(invalid="ignore"):  # Raised by a signaling NaN.
            numbers = view_numbers(values, f"f{data_type.byte_width}") + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        numbers[np.isnan(numbers)] = np.nan  # Every NaN has the same hash.
        return numbers.view(f"u{data_type.byte_width}")
    if data_type.bit_width < 32:
        values = values.cast(pa.int32())
    elif pa.types.is_timestamp(data_type):
        values = values.cast(pa.timestamp("us", data_type.tz), safe=False)
    return view_numbers(values, f"u{values.type.byte_width}")


def _update_with_decimals(hashes: np.ndarray, values: pa.Array) -> None:
    """Hash the unscaled value: as a long if the precision allows, otherwise as `BigInteger.toByteArray`."""
    values = values.cast(pa.decimal128(values.type.precision, values.type.scale))
    little_endian = view_numbers(values, "V16").view(np.uint8).reshape(-1, 16)
    if values.type.precision <= _MAX_LONG_DECIMAL_PRECISION:
        xxh64.update_with_integers(hashes, little_endian.view(np.uint64)[:, 0].copy())
        return
    big_endian = np.ascontiguousarray(little_endian[:, ::-1]).view(np.int8)
    # A leading byte is omitted if it only extends the sign of the next byte.
    is_significant = np.ones(big_endian.shape, bool)
    is_significant[:, :-1] = big_endian[:, :-1] != big_endian[:, 1:] >> 7
    row_starts = np.arange(len(values)) * 16
    data = big_endian.view(np.uint8).ravel()
    xxh64.update_with_bytes(hashes, data, row_starts + is_significant.argmax(axis=1), row_starts + 16)


def _update_with_lists(hashes: np.ndarray, lists: pa.Array) -> None:
    """Hash the first element of every list, then the second, and so on."""
    elements, offsets = unwrap_lists(lists)
    elements, offsets = drop_null_elements(make_contiguous(elements), offsets)
    if len(elements) and pa.types.is_primitive(elements.type):
        xxh64.update_with_integer_lists(hashes, _to_bits(elements), offsets)
        return
    rows, lengths = np.arange(len(lists)), np.diff(offsets)
    for position in range(lengths.max()):
        rows = rows[lengths[rows] > position]
        selected = hashes[rows]
        _update_hashes(selected, elements.take(wrap_numbers(offsets[rows] + position)))
        hashes[rows] = selected
