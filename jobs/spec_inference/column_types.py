"""Infers a sampled column's type and reader options by trying ingestion's casts on it."""

import re
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jobs.ingestion.casting.timestamps import infer_day_month_formats, infer_month_name_format
from jobs.ingestion.casting.values import FALSE_WORDS, NULL_WORDS, TRUE_WORDS, CastResult, cast_column
from jobs.spec_inference.naming import is_id_name, is_time_name
from schemas.tables import TableConfig

MAX_UNREADABLE_FRACTION = 0.005  # The fraction of a column's values that may fail to cast to its inferred type.
_PROBE_ROW_COUNT = 500
_TIME_FORMAT_BY_DIGIT_COUNT = {8: "%y%m%d%H", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_TYPE_BY_ARROW_PREDICATE = {
    pa.types.is_boolean: "boolean",
    pa.types.is_timestamp: "timestamp",
    pa.types.is_date: "timestamp",
    pa.types.is_integer: "long",
}


@dataclass(frozen=True)
class InferredType:
    column_type: str
    reader_options: dict[str, Any] = field(default_factory=dict)
    """The `time_format`, `decimal` or `list_separator` that the column requires."""
    ambiguous_time_formats: tuple[str, ...] = ()
    """Time formats that all parse the column, which then remains a string."""

    def cast_values(self, raw_values: pa.Array) -> CastResult:
        table = TableConfig(path="", columns={"value": "string"}, **self.reader_options)
        return cast_column(raw_values, self.column_type, table, "value")

    def can_cast(self, raw_values: pa.Array) -> bool:
        # A small probe rejects most wrong types cheaply.
        probe = raw_values[:_PROBE_ROW_COUNT]
        if 2 * len(self.cast_values(probe).unreadable_indices) > len(probe):
            return False
        result = self.cast_values(raw_values)
        has_values = result.values.null_count < len(raw_values)
        return has_values and len(result.unreadable_indices) <= MAX_UNREADABLE_FRACTION * len(raw_values)


def infer_column_type(name: str, raw_values: pa.Array, time_format: str | None = None) -> InferredType | None:
    """Return the column's type, or None if a spec cannot declare it. `time_format` is tried first for timestamps."""
    arrow_type = raw_values.type
    if pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type):
        return None if pa.types.is_nested(arrow_type.value_type) else _infer_array_type(name, raw_values.flatten())
    if pa.types.is_nested(arrow_type) or pa.types.is_binary(arrow_type):
        return None
    for is_type, column_type in _TYPE_BY_ARROW_PREDICATE.items():
        # An integer column with a time-like name may contain epoch timestamps.
        if is_type(arrow_type) and not (column_type == "long" and is_time_name(name)):
            return InferredType(column_type)
    strings = InferredType("string").cast_values(raw_values).values.drop_null()
    strings = strings.filter(pc.invert(pc.is_in(pc.utf8_lower(strings), pa.array(NULL_WORDS))))
    if not len(strings):
        return InferredType("string")
    return _infer_timestamp(name, strings, time_format) or _infer_number(name, strings) or _infer_list(name, strings)


def _get_match_fraction(strings: pa.Array, pattern: str) -> float:
    return pc.match_substring_regex(strings, pattern).true_count / len(strings)


def _make_timestamp_type(time_format: str | None) -> InferredType:
    return InferredType("timestamp", {"time_format": time_format} if time_format else {})


def _infer_timestamp(name: str, strings: pa.Array, preferred_format: str | None) -> InferredType | None:
    first_value = strings[0].as_py()
    is_numeric = re.fullmatch(r"[\d.]+", first_value) and first_value.count(".") < 2
    if is_numeric and not is_time_name(name):
        return None
    for candidate in map(_make_timestamp_type, (preferred_format, None)):
        if candidate.can_cast(strings):
            return candidate
    digit_format = _TIME_FORMAT_BY_DIGIT_COUNT.get(len(first_value))
    other_format = digit_format if first_value.isdigit() else infer_month_name_format(first_value[:80])
    candidate_formats = filter(None, [*infer_day_month_formats(first_value), other_format])
    valid_formats = [pattern for pattern in candidate_formats if _make_timestamp_type(pattern).can_cast(strings)]
    if len(valid_formats) > 1:
        return InferredType("string", ambiguous_time_formats=tuple(valid_formats))
    return _make_timestamp_type(valid_formats[0]) if valid_formats else None


def _infer_number(name: str, strings: pa.Array) -> InferredType | None:
    """Detect booleans, integers, floats, and numeric ids that must remain strings."""
    if pc.is_in(pc.utf8_lower(strings), pa.array(TRUE_WORDS + FALSE_WORDS)).false_count == 0:
        return InferredType("boolean")
    is_zero_padded = _get_match_fraction(strings, r"^0\d+$") > 0
    if is_zero_padded or (_get_match_fraction(strings, r"^\d{19,}$") and not InferredType("long").can_cast(strings)):
        return InferredType("string")
    has_commas = _get_match_fraction(strings, ",") > 0
    if is_id_name(name) and has_commas:
        return None  # 101,205 is a list of two ids.
    if _get_match_fraction(strings, r"^(?i)[a-z]") < MAX_UNREADABLE_FRACTION and InferredType("long").can_cast(strings):
        return InferredType("long")
    if is_id_name(name) or not any(InferredType("double", {"decimal": mark}).can_cast(strings) for mark in ".,"):
        return None
    # If the decimal mark is ambiguous, as with 1.400 and 950, `decimal` stays unset and ingestion reports it.
    decimal_marks = [mark for mark in ".," if _get_match_fraction(strings, rf"[{mark}](\d\d?|\d{{4,}})$")]
    return InferredType("double", {"decimal": decimal_marks[0]} if has_commas and len(decimal_marks) == 1 else {})


def _infer_list(name: str, strings: pa.Array) -> InferredType:
    """Detect lists that are stored as bracketed or delimited strings. Any other column is a string."""
    if _get_match_fraction(strings, r"(?s)^\[.*\]$") > 1 - MAX_UNREADABLE_FRACTION:
        return _infer_array_type(name, InferredType("array<string>").cast_values(strings).values.flatten())
    for separator in "|;, ":
        # Space-separated words and comma-separated phrases are text, so these separators need stricter elements.
        element = {" ": r"\pL{0,2}\d+([-:][01])?", ",": r"[^\s,]+"}.get(separator, rf"[^{separator}()/]{{1,40}}")
        has_separator = _get_match_fraction(strings, f"[{separator}]") > 0.02
        if has_separator and _get_match_fraction(strings, f"^{element}([{separator}]{element})*$") > 0.98:
            return _infer_array_type(
                name, pc.split_pattern(strings, separator).flatten(), {"list_separator": separator}
            )
    return InferredType("string")


def _infer_array_type(name: str, elements: pa.Array, reader_options: dict[str, str] | None = None) -> InferredType:
    scalar = infer_column_type(name, elements) or InferredType("string")
    element_type = {"long": "long", "boolean": "int", "double": "double"}.get(scalar.column_type, "string")
    return InferredType(f"array<{element_type}>", reader_options or {})
