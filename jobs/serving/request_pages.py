"""The pages and times of a request's rows."""

import numpy as np
import pyarrow as pa

from ctr_models.common.buffers import wrap_numbers
from ctr_models.common.columns import get_null_mask, to_int64
from ctr_models.common.ragged import broadcast_group_starts, mark_group_starts
from schemas.timing import MAX_PAGE_GAP, PublicationSchedule


def find_pages(
    schedule: PublicationSchedule, row_count: int, times: pa.Array, *page_key: pa.Array
) -> tuple[pa.Array, pa.Array]:
    """Return each row's page index, and the time of the first row of its page.

    As in ingestion, a page has one page id and user, and continues after midnight only within `MAX_PAGE_GAP`.
    Without timestamps, that gap is one block of rows.

    Args:
        times: In time units. Like the other columns, it has one value if all rows share it.
        page_key: The hashes of the page id and, optionally, of the user. A row with a null page id is a page.
    """
    if len(times) == 1 and not page_key[0].null_count:
        return wrap_numbers(np.zeros(1, np.int64)), times
    if len(times) == 1:
        return wrap_numbers(np.arange(row_count)), times
    keys, row_times = [to_int64(column) for column in page_key], to_int64(times)
    order = np.lexsort([row_times, *keys])
    sorted_times = row_times[order]
    is_start = mark_group_starts(*(key[order] for key in keys)) | get_null_mask(page_key[0])[order]
    max_gap = MAX_PAGE_GAP if schedule.has_timestamps else schedule.day_length
    is_start[1:] |= (np.diff(sorted_times // schedule.day_length) > 0) & (np.diff(sorted_times) > max_gap)
    page_indices, page_times = np.empty_like(order), np.empty_like(row_times)
    page_indices[order], page_times[order] = np.cumsum(is_start) - 1, sorted_times[broadcast_group_starts(is_start)]
    return wrap_numbers(page_indices), wrap_numbers(page_times)
