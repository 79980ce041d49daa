"""Words of texts. A word is a lowercase run of letters, digits and marks, or one character of an unspaced script."""

import numpy as np
import pyarrow as pa

from ctr_models.common.buffers import (
    get_string_buffers,
    make_contiguous,
    view_numbers,
    wrap_lists,
    wrap_numbers,
    wrap_strings,
)
from ctr_models.common.columns import ArrowColumn, get_null_mask
from ctr_models.common.hashing import hash_strings
from ctr_models.common.ragged import compute_offsets, expand_ranges
from jobs.kernels.casts import cast_values
from jobs.kernels.character_classes import build_class_table
from jobs.kernels.ids import to_id_strings
from jobs.kernels.lists import drop_null_elements, is_list_type, unwrap_lists
from jobs.kernels.strings import MIN_ENCODED_COUNT, lower_strings, map_distinct
lazy from ctr_models.common import xxh64
lazy from jobs.kernels import loops


def hash_words(values: ArrowColumn) -> pa.Array:
    """Return the hashes of each text's words as list<int64>. The non-null elements of a list are words already."""
    values = make_contiguous(values)
    if not is_list_type(values.type):
        return map_distinct(_hash_texts, cast_values(values, pa.string()), MIN_ENCODED_COUNT)
    words, offsets = unwrap_lists(to_id_strings(values))
    words, offsets = drop_null_elements(words, offsets)
    return wrap_lists(hash_strings(lower_strings(words)), offsets, nulls_from=values)


def extract_words(values: ArrowColumn) -> pa.Array:
    """Return the strings that `hash_words` hashes, as one flat array."""
    values = make_contiguous(values)
    if is_list_type(values.type):
        return lower_strings(to_id_strings(values).flatten().drop_null())
    data, offsets = get_string_buffers(lower_strings(cast_values(values.drop_null(), pa.string())))
    starts, ends, _ = loops.find_words(data, offsets, build_class_table())
    return wrap_strings(data[expand_ranges(starts, ends - starts)], compute_offsets(ends - starts))


def compute_overlap(query_hashes: ArrowColumn, document_hashes: ArrowColumn) -> pa.Array:
    """Return the fraction of each query's distinct words that occur in its document, as float64.

    Both arguments are results of `hash_words`. The result is null if either list is null or the query is empty.
    """
    queries, documents = make_contiguous(query_hashes), make_contiguous(document_hashes)
    fractions = loops.compute_shared_fractions(*_get_hash_buffers(queries), *_get_hash_buffers(documents))
    is_undefined = np.isnan(fractions) | get_null_mask(documents)
    return pa.array(fractions, mask=is_undefined)


def _get_hash_buffers(word_hashes: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    hashes, offsets = unwrap_lists(word_hashes)
    return view_numbers(hashes, np.int64), offsets


def _hash_texts(texts: pa.Array) -> pa.Array:
    data, offsets = get_string_buffers(lower_strings(texts))
    starts, ends, word_offsets = loops.find_words(data, offsets, build_class_table())
    hashes = xxh64.make_seeds(len(starts))
    xxh64.update_with_bytes(hashes, data, starts, ends)
    return wrap_lists(wrap_numbers(hashes.view(np.int64)), word_offsets, nulls_from=texts)
