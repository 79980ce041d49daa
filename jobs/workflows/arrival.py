"""The workflow of `arrived`: a cheap test of whether a day's files exist."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta

from ctr_models.common import files
from jobs.ingestion.discovery import find_raw_files
from schemas.errors import UserError
from schemas.spec import Spec


@dataclass(frozen=True)
class ArrivalResult:
    """True if the day has arrived. The field names are the `--json` keys."""

    arrived: bool
    reason: str | None  # Names the missing input.

    def __bool__(self) -> bool:
        return self.arrived


def check_arrival(
    spec: Spec, data: str, day: date, marker: str | None, ignored_tables: Collection[str] = ()
) -> ArrivalResult:
    """Test for the file `marker` under `data` or, without one, for the day's files of each table."""
    reason = _find_missing_input(spec, data, day, marker, ignored_tables)
    return ArrivalResult(reason is None, reason)


def _find_missing_input(
    spec: Spec, data: str, day: date, marker: str | None, ignored_tables: Collection[str]
) -> str | None:
    """Return a message that names the missing input, or None if `day` has arrived."""
    if not spec.schedule.has_timestamps:
        raise UserError("A log without impressions.time has no dates to wait for.")
    data, day_end = files.normalize_location(data), datetime.combine(day + timedelta(days=1), time(), UTC)
    if datetime.now(UTC) < day_end:
        return f"{day} has not ended in UTC."
    if marker is not None:
        location = f"{data}/{marker.replace('{day}', day.isoformat())}"
        return None if files.exists(location) else f"There is no {location}."
    for name, table in spec.tables.items():
        if name in ignored_tables:
            continue
        raw_files = find_raw_files(data, table.path)
        # A file dated the previous day shows that the table is delivered daily. It never counts for `day`.
        candidates = [file for file in reversed(raw_files) if not _contains_date(file.name, day - timedelta(days=1))]
        is_daily = name == spec.impressions.table or len(candidates) < len(raw_files)
        has_dated_file = any(_contains_date(file.name, day) for file in raw_files)
        if (
            is_daily
            and not has_dated_file
            and not any(files.get_modification_time(file.location) >= day_end for file in candidates)
        ):
            return f"No file {table.path} in {data} is named for {day} or was written after it."
    return None


def _contains_date(path: str, day: date) -> bool:
    """Match `day` written as 2015-05-01, 20150501, 2015/05/01 or year=2015/month=5/day=1."""
    separator = r"[-_./](?:[a-z]+=)?0?"
    return bool(re.search(rf"(?<!\d)({day:%Y%m%d}|{day.year}{separator}{day.month}{separator}{day.day}(?!\d))", path))
