"""The rank of each value within its page. Import this module lazily, because it loads Numba."""

import numpy as np

from ctr_models.common.jit import FLOAT64S, INT64S, compile_kernel

_MAX_INT64 = np.iinfo(np.int64).max
# Up to this size, comparing all pairs is faster than sorting.
_MAX_PAIRWISE_SIZE = 256


@compile_kernel((INT64S, FLOAT64S))
def compute_page_ranks(page_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Rank `values` within each page, from 1 for the largest. Ties get their mean rank, and non-finite values NaN.

    The pages are numbered from 0, and a page's rows may be anywhere.
    """
    ranks, ends = np.full(len(values), np.nan), np.zeros(len(values) + 1, np.int64)
    for row, value in enumerate(values):
        ends[page_indices[row] + 1] += np.isfinite(value)
    ends = np.cumsum(ends)
    # A counting sort by page, after which `ends` has the end of each page.
    rows, keys = np.empty(ends[-1], np.int64), np.empty(ends[-1], np.int64)
    for row, value in enumerate(values):
        if np.isfinite(value):
            # Round to 32 mantissa bits, so that sums which differ only in summation order tie.
            bits, position = np.float64(value).view(np.int64), ends[page_indices[row]]
            rows[position], keys[position] = row, ((-(bits & _MAX_INT64) if bits < 0 else bits) + 2**19) >> 20
            ends[page_indices[row]] += 1
    start = 0
    for page in range(len(ends)):
        end = int(ends[page])
        page_keys = keys[start:end] if end - start <= _MAX_PAIRWISE_SIZE else np.sort(keys[start:end])
        for position in range(start, end):
            key, smaller_count, larger_count = keys[position], 0, 0
            if end - start <= _MAX_PAIRWISE_SIZE:
                for index in range(len(page_keys)):
                    smaller_count += page_keys[index] < key
                    larger_count += page_keys[index] > key
            else:
                smaller_count = int(np.searchsorted(page_keys, key))
                larger_count = len(page_keys) - int(np.searchsorted(page_keys, key + 1))
            ranks[rows[position]] = (larger_count + 1 + end - start - smaller_count) / 2
        start = end
    return ranks
