"""Casting a raw column to its declared type.

Arrow's own cast is tried first, because it is exact and fast. Otherwise the values are parsed as strings. An invalid
or ambiguous value becomes null, and its index is reported.
"""

import unicodedata
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import get_string_buffers
from ctr_models.common.ragged import compute_offsets
from jobs.ingestion.casting.timestamps import TIMESTAMP_TYPE, cast_to_timestamps, get_time_format_hint
from schemas.tables import TableConfig

# The maximum size of a string value. It also bounds how far a quoted field can extend across a split boundary.
MAX_FIELD_BYTES = 256 * 1024
# These mean null, in any letter case, except in a string column.
NULL_WORDS = ["null", "na", "n/a", "#n/a", "nan", "nat", "none", "\\n"]
TRUE_WORDS, FALSE_WORDS = ["true", "t", "yes", "y"], ["false", "f", "no", "n"]

# The Arrow type of each column type of a spec, such as `long` or `array<string>`.
ARROW_TYPES = {
    "int": pa.int32(), "long": pa.int64(), "double": pa.float64(),
    "string": pa.string(), "boolean": pa.bool_(), "timestamp": TIMESTAMP_TYPE,
}  # fmt: skip
ARROW_TYPES |= {f"array<{name}>": pa.list_(element_type) for name, element_type in ARROW_TYPES.items()}
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
_NUMBER = r"^-?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_GROUPED_NUMBER_BY_DECIMAL_MARK = {
    ".": r"^-?[1-9]\d{0,2}([, '\x{a0}\x{202f}]\d{3})+(\.\d*)?$",
    ",": r"^-?[1-9]\d{0,2}([. '\x{a0}\x{202f}]\d{3})+(,\d*)?$",
}
# In 1,234 or 1.234, the punctuation may be a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER = r"^-?[1-9]\d{0,2}[.,]\d{3}$"
_IMPLIES_DECIMAL_COMMA = r"^-?[\d. \x{a0}\x{202f}]*,\d+(e[+-]?\d+)?$|^-?[1-9]\d{0,2}(\.\d{3}){2,}$"
_IMPLIES_DECIMAL_POINT = r"^-?[\d, ']*\.\d+(e[+-]?\d+)?$|^-?[1-9]\d{0,2}(,\d{3}){2,}$"
# The first values with a `.` show whether it is a decimal mark. They are searched in the first rows before all others.
_SAMPLE_SIZE, _SAMPLE_SEARCH_ROWS = 100, 4_096
_SMALL_INTEGER = r"^-?\d{1,3}$"
_MAX_EXACT_INTEGER = 2.0**53  # In a float64.
_COMBINING_CHARACTER = r"[\pM\x{1161}-\x{11c2}]"  # Combining marks, and Hangul vowel and final jamo.


@dataclass(frozen=True)
class CastResult:
    values: pa.Array
    unreadable_indices: np.ndarray
    """The rows whose raw value is not null but could not be cast."""


def cast_column(raw_values: pa.Array, type_name: str, table: TableConfig, column_name: str) -> CastResult:
    """Cast `raw_values` to the spec type `type_name`, with the parsing options that `table` sets for `column_name`."""
    if pa.types.is_dictionary(raw_values.type):
        raw_values = raw_values.dictionary_decode()
    if pa.types.is_null(raw_values.type):
        return CastResult(pa.nulls(len(raw_values), ARROW_TYPES[type_name]), np.empty(0, np.int64))
    if type_name.startswith("array"):
        return _cast_lists(raw_values, type_name, table, column_name)
    if pa.types.is_nested(raw_values.type):
        return _reject_all_values(raw_values, ARROW_TYPES[type_name])
    if raw_values.type in _STRING_TYPES:
        raw_values = _clean_strings(raw_values, table)
    values = _cast_scalars(raw_values, type_name, table, column_name)
    if values.null_count == raw_values.null_count:
        return CastResult(values, np.empty(0, np.int64))
    failed_indices = pc.indices_nonzero(pc.and_(values.is_null(), raw_values.is_valid()))
    is_null_word = pc.is_in(pc.utf8_lower(raw_values.take(failed_indices).cast(pa.string())), pa.array(NULL_WORDS))
    return CastResult(values, failed_indices.filter(pc.invert(is_null_word)).to_numpy())


def describe_cast_failure(value: object, type_name: str, column_name: str) -> str:
    """Explain why `value` could not be cast, and name the setting that would fix it, if there is one."""
    if "string" in type_name and len(str(value).encode()) > MAX_FIELD_BYTES:
        limit = f"{MAX_FIELD_BYTES // 1024} KiB"
        return f"'{column_name}' has a value longer than the limit of {limit}: check for an unclosed quote"
    text = str(value)[:80]
    prefix = f"'{column_name}' has the value '{text}'"
    if type_name == "timestamp":
        return f"{prefix}, {get_time_format_hint(text)}"
    if type_name != "boolean" and pc.match_substring_regex(text, _AMBIGUOUS_NUMBER).as_py():
        type_hint = "" if "double" in type_name else ", or the column's type to double"
        return f"{prefix}, which is ambiguous: set the table's `decimal` to '.' or ','{type_hint}"
    return f"{prefix}, which is not of type {type_name}"


def _reject_all_values(raw_values: pa.Array, arrow_type: pa.DataType) -> CastResult:
    return CastResult(pa.nulls(len(raw_values), arrow_type), pc.indices_nonzero(raw_values.is_valid()).to_numpy())


def _clean_strings(raw_values: pa.Array, table: TableConfig) -> pa.Array:
    """Trim whitespace, and replace empty strings and the table's `null_values` with null."""
    strings = _cast_exactly(raw_values, pa.string())
    if may_contain_whitespace(strings):
        strings = pc.utf8_trim_whitespace(strings)
    if table.null_values:
        is_present = pc.invert(pc.is_in(strings, pa.array([None, "", *table.null_values])))
    elif strings.null_count or not _get_byte_lengths(strings).all():
        is_present = pc.binary_length(strings).cast(pa.bool_()).fill_null(False)
    else:
        return strings
    if not is_present.false_count:
        return strings
    if strings.offset:
        return pc.if_else(is_present, strings, None)
    # Replacing the validity bitmap avoids copying the strings.
    return pa.Array.from_buffers(pa.string(), len(strings), [is_present.buffers()[1], *strings.buffers()[1:]])


def _cast_exactly(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Arrow's cast has a fixed cost that matters for a request, also if the type is already `data_type`."""
    return values if values.type == data_type else values.cast(data_type)


def _get_byte_lengths(strings: pa.Array) -> np.ndarray:
    _, offsets = get_string_buffers(strings)
    return offsets[1:] - offsets[:-1]


def may_contain_whitespace(strings: pa.Array) -> bool:
    """Return False if all bytes are ASCII characters above the space, which is much faster to test than to trim."""
    data, _ = get_string_buffers(strings)
    # The bytes of other characters are negative as int8.
    return bool(data.view(np.int8).min(initial=127) <= ord(" "))


def _cast_scalars(raw_values: pa.Array, type_name: str, table: TableConfig, column_name: str) -> pa.Array:
    if type_name == "timestamp":
        return cast_to_timestamps(raw_values, table.get_time_format(column_name), table.time_zone)
    if raw_values.type == ARROW_TYPES[type_name] and type_name != "string":
        return raw_values
    if pa.types.is_floating(raw_values.type) and type_name != "double":
        raw_values = _format_floats(raw_values)
    if type_name == "string":
        return _normalize_strings(_cast_exactly(raw_values, pa.string()))
    if _can_cast_directly(raw_values, type_name, table.decimal):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return raw_values.cast(ARROW_TYPES[type_name], safe=type_name != "double")
    strings = raw_values.cast(pa.string())
    if type_name == "double":
        strings = _normalize_numeric_strings(strings, table.decimal)
        return pc.if_else(pc.match_substring_regex(strings, _NUMBER), strings, None).cast(pa.float64())
    integers = _parse_integers(strings, table.decimal, 2**31 if type_name == "int" else 2**63)
    if type_name == "boolean":
        return pc.if_else(pc.is_in(integers, pa.array([0, 1])), integers, None).cast(pa.bool_())
    return integers.cast(ARROW_TYPES[type_name])


def _format_floats(floats: pa.Array) -> pa.Array:
    """Format 7.0 as "7" and NaN as null, because pandas writes an integer column with nulls as floats."""
    is_integral = pc.and_(pc.equal(floats, pc.floor(floats)), pc.less_equal(pc.abs(floats), _MAX_EXACT_INTEGER))
    strings = pc.if_else(pc.is_nan(floats), None, floats).cast(pa.string())
    return pc.coalesce(pc.if_else(is_integral, floats, None).cast(pa.int64()).cast(pa.string()), strings)


def _can_cast_directly(raw_values: pa.Array, type_name: str, decimal_mark: str | None) -> bool:
    """Return whether Arrow's cast is safe. It reads any nonzero number as true, and any `.` as a decimal mark."""
    if raw_values.type != pa.string():
        return type_name != "boolean" or raw_values.type == pa.bool_()
    if type_name != "double" or decimal_mark:
        return decimal_mark != ","
    for candidates in (raw_values[:_SAMPLE_SEARCH_ROWS], raw_values):
        sample = candidates.filter(pc.match_substring(candidates, "."))[:_SAMPLE_SIZE]
        if len(sample) == _SAMPLE_SIZE:
            break
    return not len(sample) or pc.match_substring_regex(sample, _AMBIGUOUS_NUMBER).false_count > 0


def _normalize_strings(strings: pa.Array) -> pa.Array:
    """Replace oversized strings with null, and apply Unicode NFC so that equivalent strings are equal."""
    data, _ = get_string_buffers(strings)
    if len(data) > MAX_FIELD_BYTES and _get_byte_lengths(strings).max() > MAX_FIELD_BYTES:
        strings = pc.if_else(pc.greater(pc.binary_length(strings), MAX_FIELD_BYTES), None, strings)
    # In UTF-8, combining characters start with a byte from 0xCC. 0xD0 and 0xD1 start only Cyrillic letters.
    if data.max(initial=0) < 0xCC or not ((data >= 0xCC) & (data & 0xFE != 0xD0)).any():
        return strings
    is_decomposed = pc.match_substring_regex(strings, _COMBINING_CHARACTER)
    if not is_decomposed.true_count:
        return strings
    composed = [unicodedata.normalize("NFC", value) for value in strings.filter(is_decomposed).to_pylist()]
    return pc.replace_with_mask(strings, is_decomposed, pa.array(composed))


def _normalize_numeric_strings(strings: pa.Array, decimal_mark: str | None) -> pa.Array:
    """Rewrite numbers with `.` as the decimal mark and without thousands separators.

    If `decimal_mark` is None, it is inferred from the unambiguous values. Values that stay ambiguous become null.
    """
    strings = pc.utf8_ltrim(pc.replace_substring(pc.utf8_lower(strings), "−", "-"), "+")
    is_ambiguous = pc.match_substring_regex(strings, _AMBIGUOUS_NUMBER)
    if decimal_mark is None:
        unambiguous = strings.filter(pc.invert(is_ambiguous))
        comma_count, point_count, small_integer_count = (
            pc.match_substring_regex(unambiguous, pattern).true_count
            for pattern in (_IMPLIES_DECIMAL_COMMA, _IMPLIES_DECIMAL_POINT, _SMALL_INTEGER)
        )
        if bool(comma_count) == bool(point_count):
            # In a column that also has 950, 1.400 may mean 1400. Without such values, it has three decimal digits.
            if not (comma_count or small_integer_count):
                is_ambiguous = pc.and_(is_ambiguous, pc.match_substring(strings, ","))
            strings = pc.if_else(is_ambiguous, None, strings)
        decimal_mark = "," if comma_count else "."
    is_grouped = pc.match_substring_regex(strings, _GROUPED_NUMBER_BY_DECIMAL_MARK[decimal_mark])
    strings = pc.if_else(is_grouped, pc.replace_substring_regex(strings, rf"[^\d{decimal_mark}-]", ""), strings)
    return pc.replace_substring(strings, ",", ".") if decimal_mark == "," else strings


def _parse_integers(strings: pa.Array, decimal_mark: str | None, limit: int) -> pa.Array:
    """Parse integers in `[-limit, limit)`, and boolean words as 0 and 1."""
    is_ambiguous = pc.match_substring_regex(strings, _AMBIGUOUS_NUMBER)
    if decimal_mark is None and is_ambiguous.true_count > pc.ends_with(strings.filter(is_ambiguous), "000").true_count:
        # In a column that also has 1.200, 7.000 may mean 7000.
        strings = pc.if_else(is_ambiguous, None, strings)
    strings = pc.replace_substring_regex(_normalize_numeric_strings(strings, decimal_mark), r"\.0*$", "")
    # The range is checked on decimals, because a float would round a 64-bit id.
    decimals = pc.if_else(pc.match_substring_regex(strings, r"^-?\d{1,38}$"), strings, None).cast(pa.decimal128(38))
    bound = pa.scalar(str(limit)).cast(decimals.type)
    is_in_range = pc.and_(pc.less(decimals, bound), pc.greater_equal(decimals, pc.negate(bound)))
    integers = pc.if_else(is_in_range, decimals, None).cast(pa.int64())
    word_indices = pc.index_in(strings, pa.array(FALSE_WORDS + TRUE_WORDS))
    return pc.coalesce(integers, pc.greater_equal(word_indices, len(FALSE_WORDS)).cast(pa.int64()))


def _cast_lists(raw_values: pa.Array, type_name: str, table: TableConfig, column_name: str) -> CastResult:
    """Cast a column of lists. A row is unreadable if any of its elements is."""
    if not pa.types.is_nested(raw_values.type):
        raw_values = _split_lists(_clean_strings(raw_values, table), table.list_separator)
    if not hasattr(raw_values, "value_lengths") or pa.types.is_map(raw_values.type):
        return _reject_all_values(raw_values, ARROW_TYPES[type_name])
    offsets = compute_offsets(pc.list_value_length(raw_values).fill_null(0).to_numpy()).astype(np.int32)
    elements = cast_column(raw_values.flatten(), type_name.removeprefix("array<").removesuffix(">"), table, column_name)
    row_indices = np.searchsorted(offsets, elements.unreadable_indices.astype(np.int64), side="right") - 1
    lists = pa.ListArray.from_arrays(offsets, elements.values, mask=raw_values.is_null())
    return CastResult(lists, np.unique(row_indices))


def _split_lists(strings: pa.Array, separator: str) -> pa.Array:
    """Split strings such as `a,b` at `separator`, and parse Python or JSON list literals such as `['a', 'b']`."""
    is_literal = pc.match_substring_regex(strings, r"(?s)^\[.*\]$")
    if not is_literal.true_count:
        return pc.split_pattern(strings, separator)
    # Remove the brackets and quotes, and replace each comma outside quotes with the ASCII unit separator.
    element_pattern = r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*))\s*,"""
    comma_terminated = pc.binary_join_element_wise(pc.utf8_slice_codeunits(strings, 1, -1), "", ",")
    delimited = pc.replace_substring_regex(comma_terminated, element_pattern, "\\1\\2\\3\x1f")
    literals = pc.split_pattern(pc.utf8_slice_codeunits(delimited, 0, -1), "\x1f")
    lists = pc.if_else(is_literal, literals, pc.split_pattern(strings, separator))
    return pc.if_else(pc.match_substring_regex(strings, r"^\[\s*\]$"), pa.scalar([], lists.type), lists)
