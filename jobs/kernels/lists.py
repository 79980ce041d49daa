"""Elementwise operations on list arrays."""

import numpy as np
import pyarrow as pa

from ctr_models.common.buffers import wrap_lists
from ctr_models.common.columns import flatten_lists
from ctr_models.common.ragged import compute_offsets, expand_ranges
from jobs.kernels.scalars import fill_nulls


def is_list_type(data_type: pa.DataType) -> bool:
    return pa.types.is_list(data_type) or pa.types.is_large_list(data_type) or pa.types.is_fixed_size_list(data_type)


def unwrap_lists(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the elements of the non-null `lists` and the N + 1 offsets into them, which `wrap_lists` takes."""
    elements, lengths = flatten_lists(lists)
    return elements, compute_offsets(lengths)


def filter_elements(elements: pa.Array, offsets: np.ndarray, is_kept: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the elements where `is_kept` is true, and the offsets of the lists in them."""
    return elements.filter(is_kept), np.searchsorted(_find_true(is_kept), offsets)


def drop_null_elements(elements: pa.Array, offsets: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    return filter_elements(elements, offsets, elements.is_valid()) if elements.null_count else (elements, offsets)


def find_first_true(flags: pa.Array, offsets: np.ndarray) -> np.ndarray:
    """Return the index within each list of its first true flag, or -1."""
    true_indices = np.concatenate([_find_true(flags), [len(flags)]])
    first_indices = true_indices[np.searchsorted(true_indices, offsets[:-1])]
    return np.where(first_indices < offsets[1:], first_indices - offsets[:-1], -1)


def get_elements(lists: pa.Array, indices: np.ndarray) -> pa.Array:
    """Return the element of each list at its entry of `indices`, or null if that is out of range."""
    elements, offsets = unwrap_lists(lists)
    positions = offsets[:-1] + indices
    return elements.take(pa.array(positions, mask=(indices < 0) | (positions >= offsets[1:])))


def slice_lists(lists: pa.Array, starts: np.ndarray | int, stops: np.ndarray | int) -> pa.Array:
    """Return the elements of each list whose index is at least its start and less than its stop."""
    elements, offsets = unwrap_lists(lists)
    starts = np.clip(starts, 0, np.diff(offsets))
    lengths = np.clip(stops, starts, np.diff(offsets)) - starts
    return wrap_lists(elements.take(expand_ranges(offsets[:-1] + starts, lengths)), compute_offsets(lengths), lists)


def _find_true(flags: pa.Array) -> np.ndarray:
    return fill_nulls(flags, False).to_numpy(zero_copy_only=False).nonzero()[0]
