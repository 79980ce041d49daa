"""Features that compare a row with the other rows of its page.

Rows are sorted by page and position, and `page_indices` numbers the pages consecutively from 0.
"""

import numpy as np

from ctr_models.common.ragged import broadcast_group_starts, expand_ranges, mark_group_starts


def compute_page_sizes(page_indices: np.ndarray) -> np.ndarray:
    """Return the size of each row's page."""
    return np.bincount(page_indices)[page_indices]


def find_neighbours(
    page_indices: np.ndarray, row_indices: np.ndarray, max_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Find the first `max_length` other rows on the page of each of `row_indices`.

    Returns the length of each list, and the concatenated lists of row indices.
    """
    lengths = np.minimum(compute_page_sizes(page_indices)[row_indices] - 1, max_length)
    page_starts = broadcast_group_starts(mark_group_starts(page_indices))
    neighbour_indices = expand_ranges(page_starts[row_indices], lengths)
    # Skip the row itself.
    return lengths, neighbour_indices + (neighbour_indices >= np.repeat(row_indices, lengths))


def compute_page_ratios(page_indices: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Divide each value by the mean of its page's finite values. Non-finite ratios become NaN.

    Ratios are rounded to 32 mantissa bits. Otherwise equal values would get a ratio that differs from 1 by an error
    that depends on the order of the rows, and that an encoder would amplify.
    """
    is_finite = np.isfinite(values)
    with np.errstate(all="ignore"):
        page_means = np.bincount(page_indices, np.where(is_finite, values, 0)) / np.bincount(page_indices, is_finite)
        ratios = values / page_means[page_indices]
    rounded = ((ratios.view(np.int64) + 2**19) & -(2**20)).view(np.float64)
    return np.where(np.isfinite(ratios), rounded, np.nan)
