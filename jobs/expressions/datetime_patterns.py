"""Calendar fields, and parsing and formatting with the numeric subset of Spark's datetime patterns."""

import re
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobs.expressions.java_regex import escape_character
from jobs.expressions.nodes import require
from jobs.kernels.casts import MICROSECONDS_PER_DAY, MICROSECONDS_PER_SECOND, keep_where, map_numpy
from jobs.kernels.types import TIMESTAMP

_TOKEN = re.compile(r"(yyyy|MM?|dd?|HH?|mm?|ss?|S{1,6})|'([A-Za-z ]+)'(?!')|([-/:., _])")
_MAX_YEAR = 290_000


def _to_months(days: np.ndarray) -> np.ndarray:
    return days.astype("M8[D]").astype("M8[M]").astype(np.int64)


def _to_days(months: np.ndarray) -> np.ndarray:
    return months.astype("M8[M]").astype("M8[D]").astype(np.int64)


# Each pattern letter's field, from the days since 1970 or from the microseconds since 1970.
DATE_FIELDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "y": lambda days: _to_months(days) // 12 + 1970,
    "M": lambda days: _to_months(days) % 12 + 1,
    "d": lambda days: days - _to_days(_to_months(days)) + 1,
    "D": lambda days: days - _to_days(_to_months(days) // 12 * 12) + 1,
}
TIME_FIELDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "H": lambda microseconds: microseconds // (3600 * MICROSECONDS_PER_SECOND) % 24,
    "m": lambda microseconds: microseconds // (60 * MICROSECONDS_PER_SECOND) % 60,
    "s": lambda microseconds: microseconds // MICROSECONDS_PER_SECOND % 60,
    "S": lambda microseconds: microseconds % MICROSECONDS_PER_SECOND,
}


def _tokenize_pattern(pattern: str) -> list[tuple[str, str]]:
    """Return a (field, literal) pair for each token. One of the two is empty."""
    matches = list(_TOKEN.finditer(pattern))
    letters = [match[1][0] for match in matches if match[1]]
    is_supported = letters and len(set(letters)) == len(letters) and "".join(match[0] for match in matches) == pattern
    require(is_supported, "the pattern can have only yyyy, MM, dd, HH, mm, ss, SSS and separators")
    return [(match[1] or "", match[2] or match[3] or "") for match in matches]


def create_formatter(pattern: str) -> Callable[[pa.Array], pa.Array]:
    tokens = _tokenize_pattern(pattern)

    def format_timestamps(timestamps: pa.Array) -> pa.Array:
        parts = (_format_field(field, timestamps) if field else literal for field, literal in tokens)
        return pc.binary_join_element_wise(*parts, "")

    return format_timestamps


def _format_field(field: str, timestamps: pa.Array) -> pa.Array:
    letter = field[0]
    if letter in DATE_FIELDS:
        numbers = map_numpy(lambda microseconds: DATE_FIELDS[letter](microseconds // MICROSECONDS_PER_DAY), timestamps)
    else:
        divisor = 10 ** (6 - len(field)) if letter == "S" else 1
        numbers = map_numpy(lambda microseconds: TIME_FIELDS[letter](microseconds) // divisor, timestamps)
    digits = pc.ascii_lpad(pc.abs(numbers).cast(pa.string()), len(field), "0")
    if letter != "y":
        return digits
    signs = pc.if_else(pc.less(numbers, 0), "-", pc.if_else(pc.greater(numbers, 9999), "+", ""))
    return pc.binary_join_element_wise(signs, digits, "")


def create_parser(pattern: str) -> Callable[[pa.Array], pa.Array]:
    """Return a kernel that parses strings with `pattern`, and gives null for those that are invalid."""
    tokens = _tokenize_pattern(pattern)
    letters = {field[0] for field, _ in tokens if field}
    time_letters = letters & TIME_FIELDS.keys()
    require(time_letters == set("HmsS"[: len(time_letters)]), "the pattern cannot omit a larger unit of time")
    for (field, _), (next_field, _) in pairwise(tokens):
        is_fixed_width = len(field) > 1 and len(next_field) == 2 and "S" not in field + next_field
        require(not field or not next_field or is_fixed_width, "a field of variable width needs a separator")
    regex = r"\A" + "".join(_translate_token(field, literal) for field, literal in tokens) + r"\z"

    def parse_strings(strings: pa.Array) -> pa.Array:
        matches = pc.extract_regex(strings, regex)

        def get_field(letter: str, default: int = 0) -> np.ndarray:
            if letter not in letters:
                return np.full(len(strings), default)
            digits = pc.struct_field(matches, letter)
            digits = pc.ascii_rpad(digits, 6, "0") if letter == "S" else pc.ascii_ltrim(digits, "+")
            return digits.cast(pa.float64()).fill_null(default).to_numpy().clip(-(10**6), 10**6).astype(np.int64)

        year, month, day = get_field("y", 1970), get_field("M", 1), get_field("d", 1)
        hour, minute, second = map(get_field, "Hms")
        months = (year - 1970) * 12 + month - 1
        days = _to_days(months) + day - 1
        is_valid = (abs(year) < _MAX_YEAR) & (month >= 1) & (month <= 12) & (_to_months(days) == months)
        is_valid &= (hour < 24) & (minute < 60) & (second < 60)
        microseconds = (days * 86_400 + hour * 3600 + minute * 60 + second) * MICROSECONDS_PER_SECOND + get_field("S")
        return keep_where(matches.is_valid(), pa.array(microseconds, TIMESTAMP, mask=~is_valid))

    return parse_strings


def _translate_token(field: str, literal: str) -> str:
    """Return the RE2 syntax of what Java's strict, case-insensitive parser accepts for a token."""
    if literal:
        return f"(?i:{''.join(map(escape_character, literal))})"
    if field == "yyyy":
        return r"(?P<y>\d{4}|\+\d{5,19}|-(?:0{3,18}[1-9]|0{2,17}[1-9]\d|0{1,16}[1-9]\d\d|0*[1-9]\d{3,18}))"
    width = f"1,{len(field)}" if field[0] == "S" else {1: "1,19", 2: "2"}[len(field)]
    return rf"(?P<{field[0]}>\d{{{width}}})"
