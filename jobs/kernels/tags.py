"""Tags and their weights, from lists or from strings that are split at a separator."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import (
    get_string_buffers,
    make_contiguous,
    view_numbers,
    wrap_lists,
    wrap_numbers,
    wrap_strings,
)
from ctr_models.common.columns import ArrowColumn, get_null_mask, to_int64
from ctr_models.common.hashing import hash_strings
from ctr_models.common.ragged import compute_list_indices, find_group_starts
from jobs.kernels.casts import cast_values
from jobs.kernels.ids import format_ids
from jobs.kernels.lists import is_list_type, unwrap_lists
from jobs.kernels.scalars import fill_nulls
from jobs.kernels.strings import MIN_ENCODED_COUNT, map_distinct
lazy from jobs.kernels import loops


def hash_tags(values: ArrowColumn, separator: str, max_length: int) -> pa.Array:
    """Return the hashes of each row's first `max_length` tags that are neither null nor empty, as list<int64>."""

    def hash_rows(rows: pa.Array) -> pa.Array:
        tags, offsets, nulls_from = _split_values(rows, separator)
        kept_indices, kept_offsets = _select_tags(tags, offsets, max_length)
        hashes = view_numbers(hash_strings(tags), np.int64)[kept_indices]
        return wrap_lists(wrap_numbers(hashes), kept_offsets, nulls_from)

    values = make_contiguous(values)
    return map_distinct(hash_rows, values, MIN_ENCODED_COUNT) if pa.types.is_string(values.type) else hash_rows(values)


def extract_tags(values: ArrowColumn, separator: str) -> pa.Array:
    """Return the strings that `hash_tags` selects from, as one flat array."""
    return _split_values(make_contiguous(values), separator)[0].drop_null()


def parse_tag_weights(
    tags: ArrowColumn, weights: ArrowColumn, separator: str, max_length: int
) -> tuple[pa.Array, pa.Array]:
    """Return a weight for each tag that `hash_tags` keeps, as list<float32>, and each row's error message or null.

    A missing weight is 1. A weight that is a string but not a number is an error, unless the row's tags are null.
    """
    flat_tags, tag_offsets, tag_rows = _split_values(make_contiguous(tags), separator)
    kept_indices, kept_offsets = _select_tags(flat_tags, tag_offsets, max_length)
    weights = make_contiguous(weights)
    texts, weight_offsets, _ = _split_values(weights, separator)
    numbers = cast_values(texts, pa.float32())

    rows = compute_list_indices(kept_offsets[1:] - kept_offsets[:-1])
    weight_indices = kept_indices + (weight_offsets - tag_offsets)[rows]
    weight_indices[weight_indices >= weight_offsets[1:][rows]] = -1
    padded_numbers = np.append(view_numbers(fill_nulls(numbers, 1), np.float32), np.float32(1))
    weight_lists = wrap_lists(wrap_numbers(padded_numbers[weight_indices]), kept_offsets, nulls_from=tag_rows)

    weight_type = weights.type.value_type if is_list_type(weights.type) else weights.type
    if weight_type not in (pa.string(), pa.large_string()) or numbers.null_count == texts.null_count:
        return weight_lists, pa.nulls(len(weights), pa.string())
    errors = _describe_invalid_weights(texts, numbers, np.diff(weight_offsets))
    return weight_lists, pc.if_else(tag_rows.is_valid(), errors, None)


def _split_values(values: pa.Array, separator: str) -> tuple[pa.Array, np.ndarray, pa.Array]:
    """Return the id strings of lists' elements, or of scalars split at `separator` and the whitespace around it.

    Also returns the N + 1 offsets of each row's strings, and an array that is null where a row is.
    """
    if is_list_type(values.type):
        elements, offsets = unwrap_lists(values)
        return format_ids(make_contiguous(elements)), offsets, values
    strings = format_ids(values)
    separator_bytes = np.frombuffer(separator.encode(), np.uint8)
    data, part_offsets, offsets = loops.split_strings(*get_string_buffers(strings), separator_bytes)
    parts = wrap_strings(data, part_offsets)
    if strings.null_count:
        parts, offsets = unwrap_lists(wrap_lists(parts, offsets, nulls_from=strings))
    return parts, offsets, strings


def _select_tags(tags: pa.Array, offsets: np.ndarray, max_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each list's first `max_length` non-empty `tags`, and the N + 1 offsets into the indices."""
    return loops.select_non_empty(get_string_buffers(fill_nulls(tags, ""))[1], offsets, max_length)


def _describe_invalid_weights(texts: pa.Array, numbers: pa.Array, lengths: np.ndarray) -> pa.Array:
    """Return for each list a message with its smallest text that is neither blank nor a number, or null."""
    is_blank = to_int64(pc.binary_length(pc.ascii_trim(texts, " "))) == 0
    invalid_indices = np.flatnonzero(get_null_mask(numbers) & ~is_blank)
    rows = wrap_numbers(compute_list_indices(lengths)[invalid_indices])
    invalid = pa.record_batch({"row": rows, "text": texts.take(wrap_numbers(invalid_indices))})
    invalid = invalid.sort_by([("row", "ascending"), ("text", "ascending")])
    smallest = invalid.take(wrap_numbers(find_group_starts(to_int64(invalid["row"]))))
    messages = pc.binary_join_element_wise("the weight '", smallest["text"], "' is not a number", "")
    return messages.take(pc.index_in(wrap_numbers(np.arange(len(lengths))), smallest["row"]))
