"""Hashes of ids. An id is hashed as a string, so that 7, 7.0 and "7" are equal."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import make_contiguous, view_numbers, wrap_lists, wrap_numbers, wrap_strings
from ctr_models.common.columns import ArrowColumn, get_null_mask
from ctr_models.common.hashing import hash_strings
from jobs.kernels.casts import cast_values, copy_nulls, keep_where, to_numpy
from jobs.kernels.lists import is_list_type, unwrap_lists
from jobs.kernels.scalars import fill_nulls, make_scalar
from jobs.kernels.strings import MIN_ENCODED_COUNT
lazy from jobs.kernels import loops

_KEY_SEPARATOR = "\x1f"
_NULL_AS_EMPTY = pc.JoinOptions(null_handling="replace")
# Spark compares a decimal with a long as decimal(38, 18) at most, which rounds further digits away.
_MAX_COMPARED_SCALE = 18
_MIN_ROWS_PER_RANGE_VALUE = 8


def to_id_strings(values: ArrowColumn) -> pa.Array:
    """Format each scalar, or each element of each list, as the string that is hashed. NaN becomes null."""
    values = make_contiguous(values)
    if not is_list_type(values.type):
        return format_ids(values)
    elements, offsets = unwrap_lists(values)
    return wrap_lists(format_ids(make_contiguous(elements)), offsets, nulls_from=values)


def hash_ids(values: ArrowColumn) -> pa.Array:
    """Return the int64 hash of each scalar's id string. A null or NaN gives null."""
    values = make_contiguous(values)
    if not _is_worth_encoding(values):
        return _hash_joined_ids([values], required_count=1)
    codes, dictionary = _encode_integers(values)
    return hash_strings(format_ids(dictionary)).take(codes)


def hash_composite_key(columns: Sequence[ArrowColumn], required_count: int) -> pa.Array:
    """Hash the id strings of `columns`, joined by the byte 0x1f.

    A null among the first `required_count` columns gives null; a later one counts as the empty string.
    """
    parts = [make_contiguous(column) for column in columns]
    if not all(map(_is_worth_encoding, parts)):
        return _hash_joined_ids(parts, required_count)
    codes, first_dictionary = _encode_integers(parts[0])
    distinct_parts = [first_dictionary]
    for part in parts[1:]:
        part_codes, dictionary = _encode_integers(part)
        pair_codes = view_numbers(codes, np.int32) * np.int64(len(dictionary)) + view_numbers(part_codes, np.int32)
        codes, distinct_pairs = _encode_integers(wrap_numbers(pair_codes))
        prefix_indices, indices = map(wrap_numbers, np.divmod(view_numbers(distinct_pairs, np.int64), len(dictionary)))
        distinct_parts = [*(prefix.take(prefix_indices) for prefix in distinct_parts), dictionary.take(indices)]
    return _hash_joined_ids(distinct_parts, required_count).take(codes)


def _hash_joined_ids(parts: Sequence[pa.Array], required_count: int) -> pa.Array:
    if all(pa.types.is_signed_integer(part.type) for part in parts):
        # One compiled call saves the Arrow strings in between.
        integers = np.concatenate([to_numpy(part) for part in parts], dtype=np.int64)
        is_null = np.concatenate([get_null_mask(part) for part in parts])
        numbers = loops.hash_joined_integers(integers, is_null, len(parts[0]), ord(_KEY_SEPARATOR))
    else:
        parts = [format_ids(part) for part in parts]
        arguments = [*parts, make_scalar(_KEY_SEPARATOR, pa.string())]
        joined = pc.call_function("binary_join_element_wise", arguments, _NULL_AS_EMPTY) if parts[1:] else parts[0]
        numbers = to_numpy(hash_strings(joined if required_count else fill_nulls(joined, "")))
    nullable_parts = [part for part in parts[:required_count] if part.null_count]
    hashes = wrap_numbers(numbers, nulls_from=nullable_parts[0] if nullable_parts else None)
    for part in nullable_parts[1:]:
        hashes = copy_nulls(part, hashes)
    return hashes


def _is_worth_encoding(values: pa.Array) -> bool:
    return pa.types.is_signed_integer(values.type) and len(values) >= MIN_ENCODED_COUNT


def _encode_integers(values: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return non-null int32 codes and a dictionary, such that `dictionary.take(codes)` equals `values`.

    Integers in a narrow range need no hash table: the dictionary is the whole range, followed by a null.
    """
    # The undefined values under nulls can only widen the range.
    integers = view_numbers(values, f"i{values.type.byte_width}")
    minimum = int(integers.min())
    range_size = int(integers.max()) - minimum + 1
    if range_size * _MIN_ROWS_PER_RANGE_VALUE > len(values):
        encoded = values.dictionary_encode(null_encoding="encode")
        return encoded.indices, encoded.dictionary
    # The difference is exact even if the cast to int32 wraps.
    codes = integers.astype(np.int32)
    codes -= np.int64(minimum).astype(np.int32)
    dictionary = wrap_numbers(np.arange(range_size) + minimum)
    if values.null_count:
        codes[get_null_mask(values)] = range_size
        dictionary = pa.concat_arrays([dictionary, pa.nulls(1, pa.int64())])
    return wrap_numbers(codes), dictionary


def format_ids(values: pa.Array) -> pa.Array:
    """Cast `values` to strings, without a fraction where they equal a long."""
    if pa.types.is_signed_integer(values.type):
        data, offsets = loops.format_integers(to_numpy(values).astype(np.int64, copy=False))
        return wrap_strings(data, offsets, nulls_from=values)
    if pa.types.is_floating(values.type):
        integers = cast_values(values, pa.int64())
        numbers = to_numpy(values)
        is_equal = (numbers == to_numpy(integers).astype(numbers.dtype)) | get_null_mask(values)
        is_integer, is_formatted = pa.array(is_equal), pa.array(is_equal | np.isnan(numbers))
    elif pa.types.is_decimal(values.type) and values.type.scale:
        integers = cast_values(values, pa.int64())
        widened = values.cast(pa.decimal256(values.type.precision + 1, values.type.scale))
        rounded = pc.round(widened, _MAX_COMPARED_SCALE, round_mode="half_towards_infinity")
        is_integer = is_formatted = pc.equal(rounded, integers.cast(pa.decimal256(19, 0))).fill_null(False)
    else:
        return cast_values(values, pa.string())
    if not is_integer.false_count:
        return format_ids(integers)
    fractions = cast_values(keep_where(pc.invert(is_formatted), values), pa.string())
    return pc.if_else(is_integer, format_ids(integers), fractions) if is_integer.true_count else fractions
