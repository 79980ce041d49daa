"""Checks on a day's row counts, allowing for a weekly pattern and a trend."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import geometric_mean, median

from jobs.refreshing.day_validation.checks.baseline import DAYS_PER_WEEK, BaselineDay, is_weekend
from jobs.storage.quarantine import CheckFailure, FailureReason
from schemas.operations import RefreshConfig

Baseline = Sequence[BaselineDay[int]]

# The numbers of nearest days from which the level and the trend are estimated.
_LEVEL_DAY_COUNT = 3
_TREND_DAY_COUNT = 6
# Bounds of the daily growth factor that is extrapolated, and of the days that it is extrapolated over.
_MIN_GROWTH, _MAX_GROWTH, _MAX_HORIZON = 0.9, 1.15, 3
# The weekend's fraction of weekday traffic that is assumed possible until a weekend has been observed.
_UNKNOWN_WEEKEND_FACTOR = 0.5
# Counts or ratios within this factor of each other are at the same level.
_SAME_LEVEL_FACTOR = 1.3
# The significance threshold in Poisson standard deviations. Rows arrive in pages, so counts are overdispersed.
_MIN_DEVIATIONS = 6
_MIN_CLICK_FRACTION = 0.25
_MIN_EXPECTED_CLICK_COUNT = 10
_MIN_ROW_COUNT_WITHOUT_BASELINE = 200


def check_volume(day: int, row_count: int, baseline: Baseline, config: RefreshConfig) -> CheckFailure | None:
    if not baseline or _matches_earlier_level(day, row_count, baseline):
        return None
    low, high = _forecast_range(day, baseline)
    if row_count < config.least_volume * low and low - row_count > _MIN_DEVIATIONS * math.sqrt(low):
        message = f"its volume is too low: {row_count:,} rows, expected at least {config.least_volume * low:,.0f}"
        return CheckFailure(reason=FailureReason.LOW_VOLUME, message=message, value=row_count)
    # A single baseline day may be the incomplete first day of the log.
    is_high = len(baseline) > 1 and row_count > config.most_volume * high
    if is_high and row_count - high > _MIN_DEVIATIONS * math.sqrt(row_count):
        message = f"its volume is too high: {row_count:,} rows, expected at most {config.most_volume * high:,.0f}"
        return CheckFailure(reason=FailureReason.HIGH_VOLUME, message=message, value=row_count)
    return None


def check_click_volume(
    table: str, click_count: int, row_count: int, baseline_ratios: Sequence[float]
) -> CheckFailure | None:
    """`baseline_ratios` lists the click table's rows per impression on trusted days, nearest last."""
    if baseline_ratios:
        expected = row_count * min(median(baseline_ratios), baseline_ratios[-1])
        if expected < _MIN_EXPECTED_CLICK_COUNT or click_count >= _MIN_CLICK_FRACTION * expected:
            return None
        comparison = f"expected about {expected:,.0f}"
    elif click_count or row_count < _MIN_ROW_COUNT_WITHOUT_BASELINE:
        return None
    else:
        comparison = f"which has {row_count:,} impressions"
    message = f"its clicks are missing: table '{table}' has {click_count or 'no'} rows for that day, {comparison}"
    return CheckFailure(reason=FailureReason.MISSING_CLICKS, message=message, subject=table, value=click_count)


def _matches_earlier_level(day: int, row_count: int, baseline: Baseline) -> bool:
    """Whether the count matches the level before a recently accepted day, whose change was then temporary."""
    for index in range(max(1, len(baseline) - DAYS_PER_WEEK), len(baseline)):
        if baseline[index].accepted:
            level = _forecast_level(day, baseline[:index])[0]
            if level / _SAME_LEVEL_FACTOR <= row_count <= level * _SAME_LEVEL_FACTOR:
                return True
    return False


def _forecast_range(day: int, baseline: Baseline) -> tuple[float, float]:
    """Return the lowest and the highest plausible forecast of the day's row count."""
    low, high = _forecast_level(day, baseline)
    if all(is_weekend(entry.day) != is_weekend(day) for entry in baseline):
        return (low * _UNKNOWN_WEEKEND_FACTOR, high) if is_weekend(day) else (low, high / _UNKNOWN_WEEKEND_FACTOR)
    if any(entry.accepted and is_weekend(entry.day) for entry in baseline[-_LEVEL_DAY_COUNT:]):
        # A change that began on a weekend may be a new level rather than a weekly pattern.
        low, high = min(low, baseline[-1].value), max(high, baseline[-1].value)

    counts = {entry.day: entry.value for entry in baseline}
    forecasts, is_regular = [], not any(entry.accepted for entry in baseline[-_LEVEL_DAY_COUNT:])
    for lag in (DAYS_PER_WEEK, 2 * DAYS_PER_WEEK):
        recent_days = [entry for entry in baseline[-_LEVEL_DAY_COUNT:] if entry.day - lag in counts]
        ratios = [entry.value / counts[entry.day - lag] for entry in recent_days]
        if day - lag in counts and (ratios or lag == DAYS_PER_WEEK):
            # The lower bound keeps a level change within the lag from being applied twice.
            forecasts.append(max(counts[day - lag] * median(ratios or [1]), min(counts[day - lag], low)))
        is_regular &= len(ratios) == _LEVEL_DAY_COUNT and max(ratios) <= _SAME_LEVEL_FACTOR * min(ratios)
    # With two regular weeks, the same day of those weeks is a better predictor than the preceding days.
    lows = forecasts if is_regular and len(forecasts) == 2 else [low, *forecasts]
    return min(lows), max([high, *forecasts])


def _forecast_level(day: int, baseline: Baseline) -> tuple[float, float]:
    """Extrapolate the nearest days, adjusted for weekends. Return the median and the nearest forecast, sorted."""
    weekend_factor = _estimate_weekend_factor(baseline)
    levels = [
        (entry.day, entry.value / (weekend_factor if is_weekend(entry.day) else 1))
        for entry in baseline[-_TREND_DAY_COUNT:]
    ]
    growth_factors = [(after / before) ** (1 / abs(end - start)) for (start, before), (end, after) in pairwise(levels)]
    max_growth = _MAX_GROWTH if len(growth_factors) >= _LEVEL_DAY_COUNT else 1
    growth = min(max(median(growth_factors or [1]), _MIN_GROWTH), max_growth)

    nearest_day = baseline[-1].day
    horizon = min(abs(day - nearest_day), _MAX_HORIZON)
    forecasts = [
        level * growth ** (horizon + min(abs(nearest_day - level_day), _MAX_HORIZON))
        for level_day, level in levels[-_LEVEL_DAY_COUNT:]
    ]
    is_new_level = any(entry.accepted for entry in baseline[-2:])
    low, high = sorted([forecasts[-1], forecasts[-1] if is_new_level else median(forecasts)])
    factor = weekend_factor if is_weekend(day) else 1
    return low * factor, high * factor


def _estimate_weekend_factor(baseline: Baseline) -> float:
    """Return the median ratio of a weekend day's count to the counts of the weekdays on either side."""
    weekdays = [entry for entry in baseline if not is_weekend(entry.day)]
    accepted_days = [entry.day for entry in baseline if entry.accepted]
    ratios = []
    for entry in (entry for entry in baseline if weekdays and is_weekend(entry.day)):
        before = [weekday for weekday in weekdays if weekday.day < entry.day]
        after = [weekday for weekday in weekdays if weekday.day > entry.day]
        neighbours = before[-1:] + after[:1]
        # An accepted day between two days may have changed the level.
        same_level = [
            weekday
            for weekday in neighbours
            if not any(min(weekday.day, entry.day) < day <= max(weekday.day, entry.day) for day in accepted_days)
        ]
        ratios.append(entry.value / geometric_mean(weekday.value for weekday in same_level or neighbours))
    return median(ratios or [1])
