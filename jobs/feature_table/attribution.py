"""Determines which attribution windows are closed, from the click table's watermark and daily row counts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from jobs.ingestion.records import TableSnapshot
from schemas.spec import Spec
from schemas.timing import MICROSECONDS_PER_DAY, parse_duration

_BASELINE_DAY_COUNT = 7
# A day's clicks are missing if it has under this fraction of the expected count, and that count rules out chance.
_MIN_CLICK_FRACTION = 0.1
_MIN_EXPECTED_CLICKS = 15


@dataclass(frozen=True)
class ClickCoverage:
    """The click table has every click from before the time `end`, except on `missing_days`."""

    end: int
    missing_days: list[int]

    def restrict_to_day(self, day: int, window: int) -> tuple[int, list[int]]:
        """Return `end` and `missing_days`, clipped to the range that affects the labels of `day`."""
        day_start = day * MICROSECONDS_PER_DAY
        first_window_end, last_window_end = day_start + window, day_start + MICROSECONDS_PER_DAY + window
        missing_days = [
            missing for missing in self.missing_days if day_start <= missing * MICROSECONDS_PER_DAY < last_window_end
        ]
        return min(max(self.end, first_window_end), last_window_end), missing_days


def get_attribution_window(spec: Spec) -> int:
    """Return the window's length in time units, or 0 without a click table."""
    return parse_duration(spec.impressions.clicks.window) if spec.impressions.clicks else 0


def get_attribution_days(spec: Spec) -> int:
    """Return the number of days after an impression's day that can contain its click."""
    return math.ceil(get_attribution_window(spec) / spec.schedule.day_length)


def find_click_coverage(spec: Spec, tables: Mapping[str, TableSnapshot], last_day: int) -> ClickCoverage:
    """Return the coverage of the click table up to the end of `last_day`."""
    end = (last_day + 1) * spec.schedule.day_length
    if not spec.impressions.clicks:
        return ClickCoverage(end, [])
    impressions, clicks = tables[spec.impressions.table].days, tables[spec.impressions.clicks.table]
    watermark = clicks.record.watermark
    if watermark is None:
        return ClickCoverage(min(impressions, default=0) * MICROSECONDS_PER_DAY, [])
    end = min(end, watermark)
    days = [day for day in impressions if day * MICROSECONDS_PER_DAY < end]
    click_counts = {day: clicks.days[day].row_count if day in clicks.days else 0 for day in days}
    click_rates = {day: click_counts[day] / impressions[day].row_count for day in days if click_counts[day]}
    # The baseline starts with the first days that have clicks, so that it also covers the days before them.
    baseline_rates = list(click_rates.values())[:_BASELINE_DAY_COUNT]
    missing_days = []
    for day in days:
        expected_count = median(baseline_rates[-_BASELINE_DAY_COUNT:] or [0]) * impressions[day].row_count
        is_complete = (day + 1) * MICROSECONDS_PER_DAY <= watermark
        has_too_few_clicks = click_counts[day] < _MIN_CLICK_FRACTION * expected_count
        if is_complete and expected_count >= _MIN_EXPECTED_CLICKS and has_too_few_clicks:
            missing_days.append(day)
        if day in click_rates:
            baseline_rates.append(click_rates[day])
    return ClickCoverage(end, missing_days)
