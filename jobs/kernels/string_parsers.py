"""Spark's lenient parsers for a CAST from a string. Arrow parses the common formats, and Python the other values."""

import re
import time
import zoneinfo
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime
from decimal import ROUND_HALF_UP, Context, Decimal, InvalidOperation
from functools import cache, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import get_string_buffers
from jobs.kernels.strings import map_python, replace_selected
from jobs.kernels.types import TIMESTAMP, TIMESTAMP_NTZ

DECIMAL_CONTEXT = Context(prec=400, rounding=ROUND_HALF_UP)
_JAVA_WHITESPACE = "".join(map(chr, range(0x21)))
_SPARK_WHITESPACE = _JAVA_WHITESPACE + "\x7f"
_BOOLEANS = dict.fromkeys(["t", "true", "y", "yes", "1"], True) | dict.fromkeys(["f", "false", "n", "no", "0"], False)
_DAYS_PER_400_YEARS, _EPOCH_ORDINAL = 146_097, date(1970, 1, 1).toordinal()

_NUMBER_PATTERN = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_INTEGER = re.compile(r"([+-]?)(?=.)0*(\d{0,19})(\.\d*)?", re.ASCII)
_FLOAT = re.compile(rf"({_NUMBER_PATTERN})[fFdD]?|([+-]?(?:NaN|(?i:inf|infinity))|(?i:nan))", re.ASCII)
_HEX_FLOAT = re.compile(r"([+-]?0x(?:[\da-f]+\.?[\da-f]*|\.[\da-f]+)p[+-]?\d+)[fd]?", re.ASCII | re.IGNORECASE)
_DATE = re.compile(r"([+-]?\d{4,7})(?:-(\d\d?)(?:-(\d\d?)(?:[ T].*)?)?)?", re.ASCII | re.DOTALL)
_TIME_PATTERN = r"(\d\d?)(?::(\d\d?)(?::(\d\d?)(?:\.(\d*))?+(\D.*)?)?)?"
_TIME = re.compile(_TIME_PATTERN, re.ASCII | re.DOTALL)
_TIMESTAMP = re.compile(rf"([+-]?\d{{4,6}})(?:-(\d\d?)(?:-(\d\d?)(?:[ T]{_TIME_PATTERN})?)?)?", re.ASCII | re.DOTALL)
_ZONE_OFFSET = re.compile(r"(?:UTC|GMT|UT)?([+-])(?:(\d)|(\d\d)(?:(:?)([0-5]\d)(?:\4([0-5]\d))?)?)", re.ASCII)
_ISO_DATE_PATTERN = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_ISO_TIMESTAMP_PATTERN = _ISO_DATE_PATTERN + r"[ T]([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?"
_ISO_ZONE_PATTERN = r"(Z|[+-](0\d|1[0-7]):[0-5]\d)"
# java.time.ZoneId.SHORT_IDS, and the names of UTC.
_ZONE_ALIASES = dict(
    pair.split("=")
    for pair in """
    Z=+00 UT=+00 UTC=+00 GMT=+00 ACT=Australia/Darwin AET=Australia/Sydney AGT=America/Argentina/Buenos_Aires
    ART=Africa/Cairo AST=America/Anchorage BET=America/Sao_Paulo BST=Asia/Dhaka CAT=Africa/Harare CNT=America/St_Johns
    CST=America/Chicago CTT=Asia/Shanghai EAT=Africa/Addis_Ababa ECT=Europe/Paris IET=America/Indiana/Indianapolis
    IST=Asia/Kolkata JST=Asia/Tokyo MIT=Pacific/Apia NET=Asia/Yerevan NST=Pacific/Auckland PLT=Asia/Karachi
    PNT=America/Phoenix PRT=America/Puerto_Rico PST=America/Los_Angeles SST=Pacific/Guadalcanal VST=Asia/Ho_Chi_Minh
    EST=America/Panama MST=America/Phoenix HST=Pacific/Honolulu
    """.split()  # noqa: SIM905
)
_get_zone_names = cache(zoneinfo.available_timezones)


def parse_strings(strings: pa.Array, target_type: pa.DataType, is_strict: bool) -> pa.Array:
    """Parse `strings`, with null for an invalid value. With `is_strict`, an integer cannot have a fraction."""
    if pa.types.is_integer(target_type):
        # Unlike Spark, Arrow accepts hexadecimal integers.
        if get_string_buffers(strings)[0].max(initial=0) <= ord("9"):
            with suppress(pa.ArrowInvalid):
                return strings.cast(target_type)
        parse_integer = partial(_parse_integer, bit_width=target_type.bit_width, is_strict=is_strict)
        max_digits = len(str(2 ** (target_type.bit_width - 1))) - 1
        return _parse_by_format(strings, rf"-?\d{{1,{max_digits}}}", parse_integer, target_type)
    if pa.types.is_floating(target_type):
        with suppress(pa.ArrowInvalid):
            numbers = strings.cast(target_type)
            if not pc.is_nan(numbers).true_count:  # Arrow accepts more spellings of NaN.
                return numbers
        is_plain = pc.match_substring_regex(strings, f"^{_NUMBER_PATTERN}$")
        normalize = partial(map_python, _normalize_float, result_type=pa.string())
        return replace_selected(strings, pc.invert(is_plain), normalize, strings).cast(target_type)
    if pa.types.is_decimal(target_type):
        integer_digits = target_type.precision - target_type.scale
        pattern = rf"-?(0|[1-9]\d{{0,{integer_digits - 1}}})" if integer_digits else "-?0"
        pattern += rf"(\.\d{{1,{target_type.scale}}})?" if target_type.scale else ""
        return _parse_by_format(strings, pattern, partial(_parse_decimal, target_type=target_type), target_type)
    if target_type == pa.bool_():
        return map_python(lambda text: _BOOLEANS.get(text.strip(_SPARK_WHITESPACE).lower()), strings, target_type)
    if target_type == pa.date32():
        return _parse_by_format(strings, _ISO_DATE_PATTERN, _parse_date, target_type)
    if target_type == TIMESTAMP and pc.match_substring_regex(strings[:100], _ISO_ZONE_PATTERN + "$").true_count:
        return _parse_by_format(strings, _ISO_TIMESTAMP_PATTERN + _ISO_ZONE_PATTERN, _parse_timestamp, TIMESTAMP)
    parse_timestamp = partial(_parse_timestamp, has_zone=target_type == TIMESTAMP)
    return _parse_by_format(strings, _ISO_TIMESTAMP_PATTERN, parse_timestamp, TIMESTAMP_NTZ).cast(target_type)


def _parse_by_format(
    strings: pa.Array, arrow_pattern: str, parse_text: Callable[[str], Any], target_type: pa.DataType
) -> pa.Array:
    """Parse the values that match `arrow_pattern` with Arrow, and the others with `parse_text`."""
    parse_other = partial(map_python, parse_text, result_type=target_type)
    is_other = pc.invert(pc.match_substring_regex(strings, f"^{arrow_pattern}$"))
    try:
        parsed = (pc.if_else(is_other, None, strings) if is_other.true_count else strings).cast(target_type)
    except pa.ArrowInvalid:  # A field is out of range, as in February 30.
        return parse_other(strings)
    return replace_selected(parsed, is_other, parse_other, strings)


def _parse_integer(text: str, bit_width: int, is_strict: bool) -> int | None:
    match = _INTEGER.fullmatch(text := text.strip(_SPARK_WHITESPACE))
    if not match or text in ("+", "-") or (is_strict and match[3]):
        return None
    value = int(f"{match[1]}0{match[2]}")
    return value if -(2 ** (bit_width - 1)) <= value < 2 ** (bit_width - 1) else None


def _normalize_float(text: str) -> str | None:
    """Rewrite a number in Java's syntax for Arrow, which rounds directly to the target precision."""
    text = text.strip(_JAVA_WHITESPACE)
    if match := _FLOAT.fullmatch(text):
        return match[1] or repr(float(match[2]))
    if match := _HEX_FLOAT.fullmatch(text):
        try:
            return str(Decimal(float.fromhex(match[1])))
        except OverflowError:
            return "-inf" if text[0] == "-" else "inf"
    return None


def round_decimal(value: Decimal, target_type: pa.DataType) -> Decimal | None:
    """Round `value` half up to the scale of `target_type`, or return None if it exceeds the precision."""
    if not value.is_finite() or (value and value.adjusted() >= 38):
        return None
    rounded = value.quantize(Decimal(1).scaleb(-target_type.scale), context=DECIMAL_CONTEXT)
    return rounded if rounded.copy_abs() < 10 ** (target_type.precision - target_type.scale) else None


def _parse_decimal(text: str, target_type: pa.DataType) -> Decimal | None:
    text = text.strip(_JAVA_WHITESPACE)
    with suppress(InvalidOperation):
        if re.fullmatch(_NUMBER_PATTERN, text) and max(text) <= "\uffff":
            return round_decimal(Decimal(text), target_type)
    return None


def count_epoch_days(year: int, month: int, day: int) -> int:
    """Return the days since 1970 of a date in any year. Raises ValueError if the date does not exist."""
    cycle_count, year_in_cycle = divmod(year - 1, 400)
    return date(year_in_cycle + 1, month, day).toordinal() - _EPOCH_ORDINAL + cycle_count * _DAYS_PER_400_YEARS


def _parse_date(text: str) -> int | None:
    if match := _DATE.fullmatch(text.strip(_SPARK_WHITESPACE)):
        with suppress(ValueError):
            days = count_epoch_days(*map(int, match.groups("1")))
            return days if -(2**31) <= days < 2**31 else None
    return None


def _parse_timestamp(text: str, has_zone: bool = True) -> int | None:
    """Return the microseconds since 1970. A time without a date is on the current date, as in Spark."""
    stripped = text.strip(_SPARK_WHITESPACE)
    if match := _TIMESTAMP.fullmatch(stripped):
        date_fields, time_fields = match.groups("1")[:3], match.groups("")[3:]
    elif has_zone and (text[:1] == "T" or ":" in text) and (match := _TIME.fullmatch(stripped, text[:1] == "T")):
        date_fields, time_fields = (), match.groups("")
    else:
        return None
    hour, minute, second = (int(field or 0) for field in time_fields[:3])
    fraction, zone = time_fields[3], time_fields[4].strip(_JAVA_WHITESPACE) or "Z"
    if hour > 23 or minute > 59 or second > 59:
        return None
    try:
        if date_fields:
            days = count_epoch_days(*map(int, date_fields))
        else:
            now = int(time.time())
            days = (now + _get_zone_offset(zone, now)) // 86_400
        seconds = days * 86_400 + hour * 3600 + minute * 60 + second
        offset = _get_zone_offset(zone, seconds)
    except ValueError:
        return None
    microseconds = (seconds - offset * has_zone) * 10**6 + int(fraction[:6].ljust(6, "0"))
    return microseconds if -(2**63) <= microseconds < 2**63 else None


def _get_zone_offset(zone: str, local_seconds: int) -> int:
    """Return the UTC offset in seconds of `zone` at a local time. Raises ValueError if Java rejects `zone`."""
    zone = re.sub(r"([+-])(\d):", r"\g<1>0\2:", _ZONE_ALIASES.get(zone, zone), count=1)
    zone = re.sub(r"([+-]\d\d):(\d)\Z", r"\1:0\2", zone)
    if match := _ZONE_OFFSET.fullmatch(zone):
        offset = int(match[2] or match[3]) * 3600 + int(match[5] or 0) * 60 + int(match[6] or 0)
        if offset <= 18 * 3600:
            return -offset if match[1] == "-" else offset
    if zone not in _get_zone_names():
        raise ValueError(f"Unknown time zone '{zone}'")
    days, seconds = divmod(local_seconds, 86_400)
    local_time = datetime.fromordinal(min(max(days + _EPOCH_ORDINAL, 1), date.max.toordinal()))
    local_time = local_time.replace(hour=seconds // 3600, minute=seconds // 60 % 60, second=seconds % 60)
    zone_offset = zoneinfo.ZoneInfo(zone).utcoffset(local_time)
    assert zone_offset is not None
    return int(zone_offset.total_seconds())
