"""Spark SQL's names for Arrow types, and the StructType JSON that ingestion records store.

Each Spark type has one canonical Arrow type, which is never a large, view or dictionary type.
"""

import json
import re
from typing import Any

import pyarrow as pa

TIMESTAMP, TIMESTAMP_NTZ = pa.timestamp("us", "UTC"), pa.timestamp("us")
ATOMIC_TYPES_BY_NAME = {
    "void": pa.null(),
    "boolean": pa.bool_(),
    "tinyint": pa.int8(),
    "smallint": pa.int16(),
    "int": pa.int32(),
    "bigint": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "string": pa.string(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "timestamp": TIMESTAMP,
    "timestamp_ntz": TIMESTAMP_NTZ,
}
_NAMES_BY_TYPE = {data_type: name for name, data_type in ATOMIC_TYPES_BY_NAME.items()}
_JSON_NAMES = {"tinyint": "byte", "smallint": "short", "int": "integer", "bigint": "long"}
_TYPES_BY_JSON_NAME = {_JSON_NAMES.get(name, name): data_type for name, data_type in ATOMIC_TYPES_BY_NAME.items()}


def is_numeric(data_type: pa.DataType) -> bool:
    return pa.types.is_integer(data_type) or pa.types.is_floating(data_type) or pa.types.is_decimal(data_type)


def format_type(data_type: pa.DataType) -> str:
    """Return Spark's `simpleString` of `data_type`, such as `array<bigint>`."""
    if isinstance(data_type, pa.OpaqueType):
        return data_type.type_name
    if pa.types.is_decimal(data_type):
        return f"decimal({data_type.precision},{data_type.scale})"
    if pa.types.is_map(data_type):
        return f"map<{format_type(data_type.key_type)},{format_type(data_type.item_type)}>"
    if pa.types.is_list(data_type):
        return f"array<{format_type(data_type.value_type)}>"
    if pa.types.is_struct(data_type):
        return f"struct<{','.join(f'{field.name}:{format_type(field.type)}' for field in data_type)}>"
    return _NAMES_BY_TYPE.get(data_type) or str(data_type)


def parse_schema(spark_schema_json: str) -> pa.Schema:
    """Convert Spark's StructType JSON to nullable fields. A type that Arrow lacks becomes a `pa.opaque` type."""
    return pa.schema(_parse_json_type(json.loads(spark_schema_json)))


def format_schema(schema: pa.Schema) -> str:
    """Return Spark's StructType JSON for `schema`, with every field nullable."""
    return json.dumps(_format_json_type(pa.struct(schema)), separators=(",", ":"), sort_keys=True)


def _parse_json_type(description: Any) -> pa.DataType:
    match description:
        case {"type": "struct", "fields": fields}:
            return pa.struct([(field["name"], _parse_json_type(field["type"])) for field in fields])
        case {"type": "array", "elementType": element_type}:
            return pa.list_(_parse_json_type(element_type))
        case {"type": "map", "keyType": key_type, "valueType": value_type}:
            return pa.map_(_parse_json_type(key_type), _parse_json_type(value_type))
    name = str(description)
    if decimal_match := re.fullmatch(r"decimal\((\d+), ?(\d+)\)", name):
        return pa.decimal128(int(decimal_match[1]), int(decimal_match[2]))
    return _TYPES_BY_JSON_NAME[name] if name in _TYPES_BY_JSON_NAME else pa.opaque(pa.null(), name, "spark")


def _format_json_type(data_type: pa.DataType) -> Any:
    if pa.types.is_struct(data_type):
        fields = [
            {"name": field.name, "type": _format_json_type(field.type), "nullable": True, "metadata": {}}
            for field in data_type
        ]
        return {"type": "struct", "fields": fields}
    if pa.types.is_map(data_type):
        key_type, value_type = _format_json_type(data_type.key_type), _format_json_type(data_type.item_type)
        return {"type": "map", "keyType": key_type, "valueType": value_type, "valueContainsNull": True}
    if pa.types.is_list(data_type):
        return {"type": "array", "elementType": _format_json_type(data_type.value_type), "containsNull": True}
    name = format_type(data_type)
    return _JSON_NAMES.get(name, name)
