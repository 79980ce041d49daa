"""Rows as JSON objects, in the format of Spark's `to_json` and `from_json`.

Rows are restored from their text, so it keeps microseconds. Times are in UTC.
"""

import base64
import json
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.buffers import make_contiguous, view_numbers, wrap_lists, wrap_numbers
from ctr_models.common.columns import ArrowColumn
from ctr_models.common.ragged import compute_offsets
from jobs.kernels.casts import MICROSECONDS_PER_DAY, cast_values
from jobs.kernels.lists import is_list_type, unwrap_lists

# Limits the number of Python objects that exist at once.
_PARSE_BATCH_SIZE = 8192
_ESCAPES = {code: rf"\u{code:04X}" for code in range(0x20)} | {
    ord(character): json.dumps(character)[1:-1] for character in '\b\t\n\f\r"\\'
}
# Numbers stay strings until their type is known, because decimals and floats would not survive a double.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)


def format_json_rows(table: pa.Table) -> pa.Array:
    """Return each row as a JSON object without its null fields."""
    return _format_objects(table.column_names, table.columns, table.num_rows)


def parse_json_rows(texts: ArrowColumn, schema: pa.Schema) -> pa.Table:
    """Invert `format_json_rows`. An absent field is null, as is every field of a null or malformed text."""
    batches = []
    for start in range(0, len(texts), _PARSE_BATCH_SIZE):
        rows = [_decode_text(text) for text in texts.slice(start, _PARSE_BATCH_SIZE).to_pylist()]
        batches.append(pa.record_batch(_build_fields(rows, list(schema)), schema))
    return pa.Table.from_batches(batches, schema)


def _concatenate(*parts: pa.Array | str) -> pa.Array:
    """Concatenate strings row by row. A null part gives null."""
    return pc.binary_join_element_wise(*parts, "")


def _format_objects(names: Sequence[str], columns: Sequence[ArrowColumn], row_count: int) -> pa.Array:
    members = [
        _concatenate(f',"{name.translate(_ESCAPES)}":', _format_values(make_contiguous(column)))
        for name, column in zip(names, columns, strict=True)
    ]
    joined = pc.binary_join_element_wise(pa.nulls(row_count, pa.string()), *members, "", null_handling="replace")
    # The brace replaces the first member's comma.
    return _concatenate(pc.binary_replace_slice(joined, 0, 1, "{"), "}")


def _format_values(values: pa.Array) -> pa.Array:
    """Return the JSON text of each value, or null for a null."""
    data_type = values.type
    if pa.types.is_struct(data_type):
        return pc.if_else(values.is_valid(), _format_objects(data_type.names, values.flatten(), len(values)), None)
    if pa.types.is_map(data_type):
        entries, offsets = unwrap_lists(values)
        keys, items = map(make_contiguous, entries.flatten())
        members = _concatenate(_quote_strings(_format_keys(keys)), ":", _format_values(items).fill_null("null"))
        return _concatenate("{", pc.binary_join(wrap_lists(members, offsets, values), ","), "}")
    if is_list_type(data_type):
        elements, offsets = unwrap_lists(values)
        texts = _format_values(make_contiguous(elements)).fill_null("null")
        return _concatenate("[", pc.binary_join(wrap_lists(texts, offsets, values), ","), "]")
    texts = _format_scalars(values)
    if pa.types.is_floating(data_type):
        return pc.if_else(pc.is_finite(values), texts, _concatenate('"', texts, '"'))
    if pa.types.is_integer(data_type) or pa.types.is_decimal(data_type) or pa.types.is_boolean(data_type):
        return texts
    return _quote_strings(texts)


def _format_scalars(values: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(values.type):
        return _format_timestamps(values)
    if _is_binary_type(values.type):
        return pa.array([value and base64.b64encode(value) for value in values.to_pylist()], pa.string())
    return cast_values(values, pa.string())


def _format_keys(keys: pa.Array) -> pa.Array:
    """Format the keys of maps. Spark writes a date as its number of days, and a timestamp as its microseconds."""
    if pa.types.is_temporal(keys.type):
        return keys.view(_get_integer_type(keys.type)).cast(pa.string())
    return _format_values(keys) if pa.types.is_nested(keys.type) else _format_scalars(keys)


def _format_timestamps(values: pa.Array) -> pa.Array:
    microseconds = view_numbers(values.cast(pa.timestamp("us", values.type.tz), safe=False), np.int64)
    days, times_of_day = np.divmod(microseconds, MICROSECONDS_PER_DAY)
    dates = cast_values(wrap_numbers(days.astype(np.int32), nulls_from=values).view(pa.date32()), pa.string())
    times = wrap_numbers(times_of_day).view(pa.time64("us")).cast(pa.string())
    if values.type.tz:
        return _concatenate(dates, "T", times, "Z")
    # Without a time zone, Spark writes only milliseconds. Further digits are kept here unless they are zero.
    return _concatenate(dates, "T", pc.replace_substring_regex(times, "000$", ""))


def _quote_strings(strings: pa.Array) -> pa.Array:
    needs_escapes = pc.match_substring_regex(strings, r'[\x00-\x1f"\\]').fill_null(False)
    if needs_escapes.true_count:
        escaped = [string.translate(_ESCAPES) for string in strings.filter(needs_escapes).to_pylist()]
        strings = pc.replace_with_mask(strings, needs_escapes, pa.array(escaped, pa.string()))
    return _concatenate('"', strings, '"')


def _decode_text(text: str | None) -> Any:
    try:
        return text and _DECODER.raw_decode(text.lstrip())[0]
    except json.JSONDecodeError:
        return None


def _build_fields(objects: list[Any], fields: Sequence[pa.Field]) -> list[pa.Array]:
    objects = [item if isinstance(item, dict) else {} for item in objects]
    return [_build_array(list(map(dict.get, objects, repeat(field.name))), field.type) for field in fields]


def _build_array(values: list[Any], data_type: pa.DataType) -> pa.Array:
    """Convert decoded JSON `values` to `data_type`. A value that does not convert becomes null."""
    if not pa.types.is_nested(data_type):
        return _build_scalars(values, data_type)
    container_type = list if is_list_type(data_type) else dict
    is_null = pa.array([not isinstance(value, container_type) for value in values], pa.bool_())
    if pa.types.is_struct(data_type):
        return pa.StructArray.from_arrays(_build_fields(values, data_type.fields), type=data_type, mask=is_null)
    containers: list[Any] = [value if isinstance(value, container_type) else container_type() for value in values]
    offsets = wrap_numbers(compute_offsets(np.fromiter(map(len, containers), np.int64))).cast(pa.int32())
    if pa.types.is_map(data_type):
        keys = _build_keys([key for entries in containers for key in entries], data_type.key_type)
        items = _build_array([item for entries in containers for item in entries.values()], data_type.item_type)
        return pa.MapArray.from_arrays(offsets, keys, items, data_type, mask=is_null)
    elements = _build_array([element for container in containers for element in container], data_type.value_type)
    return pa.ListArray.from_arrays(offsets, elements, mask=is_null).cast(data_type)


def _build_keys(keys: list[str], data_type: pa.DataType) -> pa.Array:
    if pa.types.is_temporal(data_type):
        return _build_scalars(keys, _get_integer_type(data_type)).view(data_type)
    return _build_array([_decode_text(key) for key in keys] if pa.types.is_nested(data_type) else keys, data_type)


def _build_scalars(values: list[Any], data_type: pa.DataType) -> pa.Array:
    if pa.types.is_null(data_type):
        return pa.nulls(len(values))
    if _is_binary_type(data_type):
        return pa.array([base64.b64decode(value) if isinstance(value, str) else None for value in values], data_type)
    try:
        strings = pa.array(values, pa.string())
    except pa.ArrowTypeError:
        boolean_texts = ("false", "true")
        texts = (boolean_texts[value] if isinstance(value, bool) else value for value in values)
        strings = pa.array([text if isinstance(text, str) else None for text in texts], pa.string())
    return cast_values(strings, data_type)


def _is_binary_type(data_type: pa.DataType) -> bool:
    return (
        pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type) or pa.types.is_fixed_size_binary(data_type)
    )


def _get_integer_type(temporal_type: pa.DataType) -> pa.DataType:
    return pa.int32() if temporal_type.bit_width == 32 else pa.int64()
