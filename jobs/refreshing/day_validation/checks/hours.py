"""Detects a range of hours that is nearly empty on one day but not in the baseline."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from jobs.refreshing.day_validation.checks.baseline import DAYS_PER_WEEK, BaselineDay, get_recent_days, is_weekend
from jobs.storage.quarantine import CheckFailure, FailureReason

Baseline = Sequence[BaselineDay[list[int]]]

# An hour with at most this fraction of its expected rows is empty. Late or misdated rows account for a few.
_EMPTY_FRACTION = 0.1
# The minimum fraction of the day's rows that is expected in a gap.
_MIN_GAP_FRACTION = 0.015
# The minimum expected number of independent bursts of rows in a gap, which is then empty with probability e^-12.
_MIN_BURST_COUNT = 12
_DEFAULT_BURST_SIZE = 10
# The median of a chi-squared variable with one degree of freedom.
_CHI_SQUARED_MEDIAN = 0.455


def check_hours(table: str, day: int, hour_counts: Sequence[int], baseline: Baseline) -> CheckFailure | None:
    """`hour_counts` and the baseline's values are row counts by UTC hour."""
    counts = np.array(hour_counts)
    baseline = [entry for entry in baseline if sum(entry.value)]
    if not baseline or not counts.sum():
        return None
    recent_days = get_recent_days(baseline)
    same_type_days = [entry for entry in recent_days if is_weekend(entry.day) == is_weekend(day)]
    profile = np.median([_normalize(entry.value) for entry in same_type_days or recent_days], axis=0)
    min_row_count = max(
        _MIN_BURST_COUNT * _estimate_burst_size(recent_days, counts.sum()), _MIN_GAP_FRACTION * counts.sum()
    )
    # Opening hours may differ between weekdays and weekends, which is unknown until the baseline has both.
    ignore_edges = not same_type_days and bool((profile == 0).any())
    gap = _find_gap(counts, profile, min_row_count, ignore_edges)
    if not gap:
        return None

    # Daylight saving time moves the profile by an hour.
    alternatives = [np.roll(profile, shift) for shift in (-1, 1)] if (profile == 0).any() else []
    alternatives += [_normalize(entry.value) for entry in baseline if abs(day - entry.day) == DAYS_PER_WEEK]
    if any(entry.accepted for entry in baseline[-DAYS_PER_WEEK:]):
        alternatives.append(_normalize(baseline[-1].value))
    # The day passes if any alternative profile explains the gap.
    if not all(_find_gap(counts, alternative, min_row_count, ignore_edges) for alternative in alternatives):
        return None
    message = (
        f"hours are missing: table '{table}' has {counts[gap].sum():,} rows from {gap[0]:02}:00 to "
        f"{gap[-1] + 1:02}:00 UTC, expected about {profile[gap].sum() * counts.sum():,.0f}"
    )
    return CheckFailure(reason=FailureReason.MISSING_HOURS, message=message, subject=table, value=len(gap))


def _normalize(counts: Sequence[int]) -> np.ndarray:
    return np.array(counts) / sum(counts)


def _estimate_burst_size(baseline: Baseline, row_count: int) -> float:
    """Estimate the variance-to-mean ratio of an hour's count, which pages and sessions raise above 1."""
    if len(baseline) < 2:
        return _DEFAULT_BURST_SIZE
    counts = np.array([entry.value for entry in baseline])
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    residuals = (counts - expected)[expected > 0] ** 2 / expected[expected > 0]
    dispersion = float(np.median(residuals)) / _CHI_SQUARED_MEDIAN * len(baseline) / (len(baseline) - 1)
    # In a large log the dispersion is variation of the daily profile, which shrinks with the day's row count.
    scale = min(1, row_count / np.median(counts.sum(axis=1)))
    return max(dispersion * scale, min(dispersion, _DEFAULT_BURST_SIZE), 2)


def _find_gap(counts: np.ndarray, profile: np.ndarray, min_row_count: float, ignore_edges: bool) -> list[int]:
    """Return the run of empty hours with the most expected rows, or [] if those are below `min_row_count`."""
    expected = profile * counts.sum()
    is_empty = counts <= _EMPTY_FRACTION * expected
    gaps = [list(hours) for empty, hours in groupby(range(len(counts)), is_empty.__getitem__) if empty]
    gaps = [gap for gap in gaps if not (ignore_edges and (gap[0] == 0 or gap[-1] == len(counts) - 1))]
    gap = max(gaps, key=lambda hours: expected[hours].sum(), default=[])
    return gap if expected[gap].sum() >= min_row_count else []
