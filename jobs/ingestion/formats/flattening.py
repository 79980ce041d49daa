"""Flattening of nested Parquet and JSON values into the column names that a spec uses.

The field `id` of a struct `user` becomes the column `user.id`. A list of structs `ads` becomes one list column for
each field, such as `ads.id`.
"""

import json
from typing import Any

import pyarrow as pa

from jobs.ingestion.discovery import RawFile


def flatten_table(file: RawFile, rows: pa.Table) -> pa.Table:
    """Apply the Delta column mapping of `file` to `rows`, and flatten structs and lists of structs."""
    rows = rows.rename_columns([file.logical_names.get(name, name) for name in rows.column_names])
    while any(pa.types.is_struct(column_type) for column_type in rows.schema.types):
        rows = rows.flatten()
    for name, column_type in zip(rows.column_names, rows.schema.types, strict=True):
        is_list = pa.types.is_list(column_type) or pa.types.is_large_list(column_type)
        if is_list and pa.types.is_struct(column_type.value_type):
            lists, rows = rows[name].combine_chunks(), rows.drop_columns(name)
            for field, values in zip(column_type.value_type, lists.values.flatten(), strict=True):
                field_lists = type(lists).from_arrays(lists.offsets.to_numpy(), values, mask=lists.is_null())
                rows = rows.append_column(f"{name}.{field.name}", field_lists)
    return rows


def parse_json_object(line: bytes) -> dict[str, Any] | None:
    """Parse and flatten a JSON object, or return None. Numbers stay strings, so that long ids keep every digit."""
    try:
        value = json.loads(line, parse_int=str, parse_float=str, parse_constant=str)
    except ValueError, RecursionError:
        return None
    return _flatten_json_object(value) if isinstance(value, dict) else None


def _flatten_json_object(json_object: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flattened: dict[str, Any] = {}
    for name, value in json_object.items():
        if isinstance(value, dict):
            flattened |= _flatten_json_object(value, f"{prefix}{name}.")
        elif value and isinstance(value, list) and all(isinstance(element, dict) for element in value):
            elements = [_flatten_json_object(element, f"{prefix}{name}.") for element in value]
            keys = dict.fromkeys(key for element in elements for key in element)
            flattened |= {key: [element.get(key) for element in elements] for key in keys}
        else:
            flattened[prefix + name] = value
    return flattened
