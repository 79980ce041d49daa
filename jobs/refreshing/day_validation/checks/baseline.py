"""The baseline of a check: the trusted days that it compares a day with."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from schemas.timing import from_epoch_day

DAYS_PER_WEEK = 7
_MAX_NEGLIGIBLE_ROW_COUNT = 100
_MAX_NEGLIGIBLE_FRACTION = 0.05


@dataclass(frozen=True)
class BaselineDay[T]:
    """A statistic of one trusted day. A baseline lists these, with the day nearest to the checked one last."""

    day: int
    value: T
    accepted: bool = False  # The day failed a check, and `--accept` overrode the failure.


def is_weekend(day: int) -> bool:
    return from_epoch_day(day).weekday() >= 5


def get_recent_days[T](baseline: Sequence[BaselineDay[T]]) -> list[BaselineDay[T]]:
    """Return the last seven entries of `baseline`, omitting accepted days other than the nearest entry.

    After a permanent change, the later days represent the new level. A one-time anomaly must fail if it recurs.
    """
    passed_days = [entry for entry in baseline[:-1] if not entry.accepted]
    return [*passed_days, *baseline[-1:]][-DAYS_PER_WEEK:]


def find_negligible_days(row_counts: Mapping[int, int], checked_days: Collection[int] = ()) -> set[int]:
    """Return the days that contain only a few misdated rows, or only late rows from before the log starts.

    `checked_days` have passed the volume check or were accepted, so they are never negligible.
    """
    top_counts = sorted(row_counts.values())[-2:]
    negligible_days, has_started = set(), False
    for day, row_count in sorted(row_counts.items()):
        is_tiny = row_count <= min(_MAX_NEGLIGIBLE_ROW_COUNT, _MAX_NEGLIGIBLE_FRACTION * top_counts[-1])
        # The second largest count is robust to one spike.
        is_before_start = not has_started and row_count <= _MAX_NEGLIGIBLE_FRACTION * top_counts[0]
        if (is_tiny or is_before_start) and day not in checked_days:
            negligible_days.add(day)
        else:
            has_started = True
    return negligible_days
