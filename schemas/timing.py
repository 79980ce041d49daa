"""Timestamps, durations and the schedule on which history is published.

Timestamps and durations are integers in time units. A time unit is one microsecond, counted from the Unix epoch. In a
log without timestamps it is one row, counted from the first row.
"""

import re
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

MICROSECONDS_PER_SECOND = 1_000_000
MICROSECONDS_PER_DAY = 86_400 * MICROSECONDS_PER_SECOND
# A page continues after midnight if its next row follows within this time.
MAX_PAGE_GAP = 3 * 3_600 * MICROSECONDS_PER_SECOND
_EPOCH = date(1970, 1, 1)
_TIME_UNITS_BY_SUFFIX = {
    "s": MICROSECONDS_PER_SECOND,
    "m": 60 * MICROSECONDS_PER_SECOND,
    "h": 3_600 * MICROSECONDS_PER_SECOND,
    "d": MICROSECONDS_PER_DAY,
    "rows": 1,
}


def parse_duration(duration: str) -> int:
    """Convert a duration such as `15m` or `1000rows` to time units. Raises ValueError if it is malformed."""
    if duration == "0":
        return 0
    if not (match := re.fullmatch(r"(\d+) ?(s|m|h|d|rows)", duration)):
        raise ValueError(f"'{duration}' is not a duration. Use a value such as 30s, 15m, 1h, 1d or 1000rows.")
    return int(match[1]) * _TIME_UNITS_BY_SUFFIX[match[2]]


def _validate_duration(duration: Any) -> str:
    parse_duration(str(duration))
    return str(duration)


Duration = Annotated[str, BeforeValidator(_validate_duration, json_schema_input_type=str | Literal[0])]
# A single duration is accepted as a one-element list.
DurationList = Annotated[
    list[Duration],
    BeforeValidator(
        lambda value: value if isinstance(value, list) else [value], json_schema_input_type=str | list[str]
    ),
]


def to_epoch_day(day: date) -> int:
    """Return the number of days from 1970-01-01 to `day`."""
    return (day - _EPOCH).days


def from_epoch_day(epoch_day: int) -> date:
    return _EPOCH + timedelta(days=epoch_day)


def format_timestamp(timestamp: int) -> str:
    """Format epoch microseconds as `YYYY-MM-DD HH:MM:SS` in UTC."""
    return (datetime(1970, 1, 1) + timedelta(microseconds=timestamp)).isoformat(" ", "seconds")


def is_in_attribution_window(click_time: Any, impression_time: Any, window: Any) -> Any:
    """Test `impression_time <= click_time <= impression_time + window` on NumPy arrays or pandas Series."""
    return (click_time >= impression_time) & (click_time <= impression_time + window)


@dataclass(frozen=True)
class PublicationSchedule:
    """When events become visible to features.

    Each multiple of `refresh_interval` is a cutoff, which is published `lag` time units later. A row sees the events
    strictly before the latest published cutoff. The `get_` methods accept an int or a NumPy array.
    """

    has_timestamps: bool
    refresh_interval: int
    lag: int = 0
    block_length: int | None = None  # `history.refresh`, which a feature's `refresh_interval` may differ from.

    @property
    def day_length(self) -> int:
        """The time units in one day partition. Without timestamps, a day is one block of rows."""
        return MICROSECONDS_PER_DAY if self.has_timestamps else self.block_length or self.refresh_interval

    def get_cutoff(self, time: Any) -> Any:
        """Return the latest cutoff that is published at `time`."""
        return (time - self.lag) // self.refresh_interval * self.refresh_interval

    def get_publication_time(self, event_time: Any) -> Any:
        """Return the earliest cutoff that includes an event at `event_time`."""
        return (event_time // self.refresh_interval + 1) * self.refresh_interval

    def get_day_cutoff(self, day: Any) -> Any:
        """Return the cutoff at the start of `day`. Every row from that day on sees the events before it."""
        return self.get_cutoff(day * self.day_length)

    def get_first_visible_day(self, cutoff: Any) -> Any:
        """Return the first day at whose start `cutoff` is already published."""
        return -(-(cutoff + self.lag) // self.day_length)

    def format_day(self, day: int) -> str:
        """Format `day` as an ISO date, or as its index in a log without timestamps."""
        return from_epoch_day(day).isoformat() if self.has_timestamps else str(day)
