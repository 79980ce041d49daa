"""Timestamp parsing. The machine's time zone is never used, and an ambiguous value is not parsed."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd
lazy from pandas.tseries.api import guess_datetime_format

from ctr_models.common.columns import to_float64
from schemas.tables import MICROSECONDS_BY_EPOCH_FORMAT

TIMESTAMP_TYPE = pa.timestamp("us", "UTC")
_NAIVE_TYPE = pa.timestamp("us")
# From 1990 to 2100, epoch seconds cannot be mistaken for epoch milliseconds, or for a date such as 20150518.
_MIN_EPOCH_SECONDS, _MAX_EPOCH_SECONDS = 631_152_000, 4_102_444_800
# YYYYMMDDHH, with optional minutes and seconds.
_COMPACT_DATETIME = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])([0-5]\d){0,2}$"
_ISO_REWRITES = {
    r"^(\d{4})[/.](\d\d?)[/.](\d\d?)\b": r"\1-\2-\3",
    r"^(\d\d?)\.(\d\d?)\.(\d{4})\b": r"\3-\2-\1",
    r"^((?:19|20)\d\d)(\d\d)(\d\d)$": r"\1-\2-\3",
    r"(:\d\d),(\d)": r"\1.\2",
    r" ?(UTC|GMT|z)$": "Z",
}
_ISO_PREFIX = r"^(\d{4}-\d\d?-\d\d?($|[T ]\d)|\d{8}T\d)"
_UTC_OFFSET_SUFFIX = r"[T ]\d[\d:.]* ?(Z|[+-]\d\d(:?\d\d)?)$"


def cast_to_timestamps(raw_values: pa.Array, time_format: str | None, time_zone: str) -> pa.Array:
    """Cast to UTC timestamps, with null for each value that cannot be parsed.

    Args:
        raw_values: Timestamps, dates, numbers or strings.
        time_format: A strptime pattern or an epoch format such as `epoch_s`. None detects ISO 8601 and epoch times.
        time_zone: The zone of values without a UTC offset.
    """
    if pa.types.is_timestamp(raw_values.type) or pa.types.is_date(raw_values.type):
        return _localize(raw_values, "UTC" if getattr(raw_values.type, "tz", None) else time_zone)
    if time_format in MICROSECONDS_BY_EPOCH_FORMAT:
        return _parse_epoch_times(raw_values, time_format)
    strings = raw_values.cast(pa.string())
    if time_format:
        return _parse_with_format(strings, time_format, "UTC" if "%z" in time_format.lower() else time_zone)
    for timestamp_type in (_NAIVE_TYPE, TIMESTAMP_TYPE):
        try:
            times = strings.cast(timestamp_type)
        except pa.ArrowInvalid:
            continue
        return times if timestamp_type.tz else _localize(times, time_zone)
    epoch_times = _parse_epoch_times(raw_values, None)
    if epoch_times.null_count == strings.null_count:
        return epoch_times
    return pc.coalesce(epoch_times, _parse_iso_times(strings, time_zone))


def get_time_format_hint(text: str) -> str:
    """Return a relative clause that says why `text` was not parsed, and which `time_format` to set."""
    if formats := infer_day_month_formats(text):
        return f"whose day and month are ambiguous: set the table's `time_format` to '{formats[0]}' or '{formats[1]}'"
    if time_format := infer_month_name_format(text):
        return f"which contains a month name: set the table's `time_format` to '{time_format}'"
    return (
        "which is not a recognized time: set the table's `time_format` to a pattern such as '%Y%m%d%H', or to epoch_s"
    )


def infer_day_month_formats(text: str) -> list[str]:
    """Return the day-first and the month-first format of a date such as 03/04/2015, or an empty list."""
    if not re.match(r"\d\d?[/-]\d\d?[/-]\d\d", text):
        return []
    return [_make_numeric_format(text, *directives) for directives in ("dm", "md")]


def infer_month_name_format(text: str) -> str | None:
    """Return the format of a date such as 14 Mar 2024, or None if `text` has no month name."""
    # "May" is also a full month name, so pandas would infer %B, which fails on the other abbreviations.
    time_format = re.search(r"[A-Za-z]{3}.*\d{4}", text) and guess_datetime_format(text.replace("May", "Mar"))
    return time_format if time_format and "%b" in time_format.lower() else None


def _make_numeric_format(text: str, first_directive: str, second_directive: str) -> str:
    """Replace each number in `text` with a strptime directive: the two arguments, then the year, the hour and so on."""
    hour_directive = "I" if re.search(r"(?i)[ap]m$", text) else "H"
    year_directive = "Y" if re.match(r"\d+\D\d+\D\d{4}", text) else "y"
    directives = iter([first_directive, second_directive, year_directive, hour_directive, "M", "S", "f"])
    return re.sub(r"(?i)[ap]m$", "%p", re.sub(r"\d+", lambda _: f"%{next(directives, 'z')}", text))


def _localize(times: pa.Array, time_zone: str) -> pa.Array:
    """Interpret the stored values of `times` as local times in `time_zone`, and return UTC timestamps."""
    times = times.cast(_NAIVE_TYPE, safe=False)
    if time_zone != "UTC":
        times = pc.assume_timezone(times, time_zone, ambiguous="earliest", nonexistent="latest")
    return times.cast(TIMESTAMP_TYPE)


def _parse_epoch_times(raw_values: pa.Array, epoch_format: str | None) -> pa.Array:
    """Parse epoch times. Without `epoch_format`, each value's unit is the one that puts it between 1990 and 2100."""
    if not pa.types.is_integer(raw_values.type):
        raw_values = raw_values.cast(pa.string())
        is_number = pc.match_substring_regex(raw_values, r"^-?\d{1,19}(\.\d*)?(e\+?\d\d?)?$")
        raw_values = pc.if_else(is_number, raw_values, None)
    numbers, microseconds = to_float64(raw_values), np.full(len(raw_values), np.nan)
    # Microseconds per unit. 1e-3 is for nanoseconds.
    all_scales = [*MICROSECONDS_BY_EPOCH_FORMAT.values(), 1e-3]
    min_time = 1e6 * (-_MAX_EPOCH_SECONDS if epoch_format else _MIN_EPOCH_SECONDS)
    for scale in [MICROSECONDS_BY_EPOCH_FORMAT[epoch_format]] if epoch_format else all_scales:
        candidates = np.rint(numbers * scale)
        np.copyto(microseconds, candidates, where=(candidates >= min_time) & (candidates < 1e6 * _MAX_EPOCH_SECONDS))
    is_invalid = np.isnan(microseconds)
    times = pa.array(np.where(is_invalid, 0, microseconds).astype(np.int64), TIMESTAMP_TYPE, mask=is_invalid)
    if epoch_format:
        return times
    if pc.match_substring_regex(raw_values.filter(times.is_valid()).cast(pa.string()), _COMPACT_DATETIME).false_count:
        return times
    # The column is ambiguous: every value could also be a date and an hour, such as 2015051812.
    return pa.nulls(len(times), TIMESTAMP_TYPE)


def _parse_iso_times(strings: pa.Array, time_zone: str) -> pa.Array:
    """Parse ISO 8601, with or without UTC offsets, and the formats that `_ISO_REWRITES` converts to it."""
    for pattern, replacement in _ISO_REWRITES.items():
        strings = pc.replace_substring_regex(strings, pattern, replacement)
    strings = pc.if_else(pc.match_substring_regex(strings, _ISO_PREFIX), strings, None)
    has_offset = pc.match_substring_regex(strings, _UTC_OFFSET_SUFFIX)
    return pc.coalesce(
        _parse_with_format(pc.if_else(has_offset, strings, None), "ISO8601", "UTC"),
        _parse_with_format(pc.if_else(has_offset, None, strings), "ISO8601", time_zone),
    )


def _parse_with_format(strings: pa.Array, time_format: str, time_zone: str) -> pa.Array:
    """Parse `strings` as local times in `time_zone`, which must be UTC if they have UTC offsets."""
    # pandas parses, because Arrow's strptime rolls 30 February over into March. It accepts "now" and "today" in any
    # format, so strings without a digit are removed first.
    strings = pc.if_else(pc.match_substring_regex(strings, r"\d"), strings, None)
    times = pd.to_datetime(strings.to_pandas(), format=time_format, errors="coerce", utc=True)
    return _localize(pa.array(times), time_zone)
