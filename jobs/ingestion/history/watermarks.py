"""A table's watermark: the time before which the table is complete. All times are in epoch microseconds."""

import time
from collections.abc import Iterable, Mapping
from statistics import median

import numpy as np

from ctr_models.common import files
from jobs.ingestion.records import DaySummary, IngestedFile, TableSnapshot
from schemas.timing import MICROSECONDS_PER_DAY, MICROSECONDS_PER_SECOND

_MICROSECONDS_PER_HOUR = 3_600 * MICROSECONDS_PER_SECOND
_RECENT_DAY_COUNT = 7
# A day is active if it has at least this fraction of the recent days' median row count.
_MIN_TRAFFIC_FRACTION = 0.05
# A gap between rows of up to this many times the mean gap does not interrupt the traffic.
_MAX_GAP_FACTOR = 10
# Traffic at night is far below the day's mean, so a gap of five minutes is always tolerated at the end of a day.
_MIN_DAY_END_TOLERANCE = 300 * MICROSECONDS_PER_SECOND


def get_current_time() -> int:
    return time.time_ns() // 1_000


def read_sorted_times(table_path: str, data_files: Iterable[IngestedFile]) -> np.ndarray:
    """Return the sorted `_at` values of the rows in `data_files`."""
    columns = [files.open_parquet(f"{table_path}/{file.path}").read(["_at"])["_at"].to_numpy() for file in data_files]
    return np.sort(np.concatenate(columns))


def compute_watermark(snapshot: TableSnapshot) -> int | None:
    """Return the end of the table's continuous traffic, ignoring isolated later rows. None if it has no rows."""
    if (last_day := _find_last_active_day(snapshot.days)) is None:
        return None
    times = read_sorted_times(snapshot.path, (file for file in snapshot.files if file.day == last_day))
    mean_gap = (times[-1] - times[0]) / len(times)
    tail = times[-max(4, len(times) // 1_000) :]
    long_gap_indices = np.flatnonzero(np.diff(tail) > max(_MICROSECONDS_PER_HOUR, _MAX_GAP_FACTOR * mean_gap))
    end_time = int(tail[long_gap_indices[0]] if len(long_gap_indices) else tail[-1]) + 1
    return min(_round_to_day_end(snapshot.days, end_time, 0, _MICROSECONDS_PER_HOUR), get_current_time())


def get_history_end(snapshot: TableSnapshot) -> int | None:
    """Return the watermark for staleness checks, which is rounded up to midnight with a wider tolerance."""
    if (watermark := snapshot.record.watermark) is None:
        return None
    return _round_to_day_end(snapshot.days, watermark, _MICROSECONDS_PER_HOUR, MICROSECONDS_PER_DAY)


def _find_last_active_day(days: Mapping[int, DaySummary]) -> int | None:
    active_day, previous_day, recent_counts = None, None, list[int]()
    for day, summary in days.items():
        expected_count = median(recent_counts[-_RECENT_DAY_COUNT:] or [0])
        if active_day is not None:
            expected_count *= min(1, (summary.max_time - days[active_day].max_time) / MICROSECONDS_PER_DAY)
        if summary.row_count >= _MIN_TRAFFIC_FRACTION * expected_count:
            active_day = day
        # Consecutive inactive days enter the median, so a lasting drop in traffic soon becomes the baseline.
        if active_day == day or previous_day == day - 1:
            previous_day = day
            recent_counts.append(summary.row_count)
    return active_day


def _round_to_day_end(days: Mapping[int, DaySummary], end_time: int, min_tolerance: int, max_tolerance: int) -> int:
    """Return the next midnight if traffic typically stops near the time of day of `end_time`, and else `end_time`."""
    day = (end_time - 1) // MICROSECONDS_PER_DAY
    if day not in days:
        return end_time
    summary, day_start = days[day], day * MICROSECONDS_PER_DAY
    # The time of day of each earlier day's last row.
    end_offsets = [days[earlier].max_time - earlier * MICROSECONDS_PER_DAY for earlier in days if earlier < day]
    has_only_dates = summary.max_time == day_start and summary.row_count > 1 and not end_offsets
    default_offset = 0 if has_only_dates else MICROSECONDS_PER_DAY
    typical_end_time = day_start + median(end_offsets[-_RECENT_DAY_COUNT:] or [default_offset])
    max_gap = _MAX_GAP_FACTOR * (summary.max_time - summary.min_time) / summary.row_count
    tolerance = min(max(_MIN_DAY_END_TOLERANCE, max_gap, min_tolerance), max_tolerance)
    return day_start + MICROSECONDS_PER_DAY if end_time >= typical_end_time - tolerance else end_time
