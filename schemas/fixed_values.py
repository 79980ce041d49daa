"""Validates each `serve_as` value, and formats it as a Spark SQL constant of its source's type."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from schemas.features import FixableFeature, FixedValue, NumberFeature

if TYPE_CHECKING:
    from schemas.spec import Spec

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EXPECTED_BY_TYPE = {
    "int": "a 32-bit integer",
    "long": "a 64-bit integer",
    "double": "a number",
    "string": "a string in quotes",
    "boolean": "true or false",
    "timestamp": "a timestamp such as 2024-03-01 12:00:00",
}


def find_fixed_sources(spec: Spec) -> dict[str, str]:
    """Map each source that has `serve_as` to the SQL of its constant. Raises ValueError, naming the spec key."""
    features = {
        name: feature
        for name, feature in spec.features.items()
        if isinstance(feature, FixableFeature) and feature.serve_as is not None
    }
    if not features:
        return {}
    from schemas.substitution import SourceSubstitution

    constants: dict[str, str] = {}
    first_names: dict[object, str] = {}
    for name, feature in features.items():
        (source,) = feature.sources
        try:
            constants[source] = _format_constant(spec, feature)
        except ValueError as error:
            raise ValueError(f"features.{name}.serve_as: {error}") from None
        first_name = first_names.setdefault(SourceSubstitution(spec, {}).normalize(source), name)
        if (first_value := features[first_name].serve_as) != feature.serve_as:
            raise ValueError(
                f"features.{name}.serve_as: {feature.serve_as!r} conflicts with {first_value!r}, which "
                f"features.{first_name} sets for the same source '{source}'. Set it in only one of them."
            )
    return constants


def _format_constant(spec: Spec, feature: FixableFeature) -> str:
    (source,), value = feature.sources, feature.serve_as
    assert value is not None
    declared_type, time_zone = _find_declared_type(spec, source)
    if not declared_type and isinstance(feature, NumberFeature) and isinstance(value, str):
        raise ValueError(f"{value!r} is not a number.")
    match declared_type or _infer_type(value), value:
        case "boolean", bool():
            return f"cast({str(value).lower()} as boolean)"
        case _, bool():
            pass
        case "int", int(number) if -(2**31) <= number < 2**31:
            return f"cast({number} as int)"
        case "long", int(number) if -(2**63) <= number < 2**63:
            return f"cast({number}L as bigint)"
        case "double", int(number) | float(number):
            return f"cast({float(number)!r}D as double)"
        case "string", str(text):
            # Escaping every other character keeps quotes, backslashes and ${variables} literal.
            escaped = (char if char.isalnum() or char == " " else f"\\U{ord(char):08x}" for char in text)
            return f"cast('{''.join(escaped)}' as string)"
        case "timestamp", str(text) if (microseconds := _parse_timestamp(text, time_zone)) is not None:
            return f"timestamp_micros({microseconds}L)"
    column_type = declared_type or _infer_type(value)
    remedy = f"Use {_EXPECTED_BY_TYPE[column_type]}." if column_type in _EXPECTED_BY_TYPE else "Use a scalar column."
    raise ValueError(f"{value!r} is not a value of '{source}', which has type {column_type}. {remedy}")


def _find_declared_type(spec: Spec, source: str) -> tuple[str | None, str]:
    """Return the type of the column `source` and its time zone. An expression or a derived column has no type."""
    if not (column := spec.resolve_column(source)):
        return None, "UTC"
    table, name = spec.tables[spec.tables_by_alias[column[0]]], column[1]
    types: dict[str | None, str] = {table.row_number: "long", table.element_number: "int"}
    types |= {new: table.columns[old].removeprefix("array<").rstrip(">") for new, old in table.explode.items()}
    return None if name in table.derive else table.columns.get(name) or types[name], table.time_zone


def _infer_type(value: FixedValue) -> str:
    if type(value) is int:
        return "int" if -(2**31) <= value < 2**31 else "long"
    return {bool: "boolean", float: "double", str: "string"}[type(value)]


def _parse_timestamp(text: str, time_zone: str) -> int | None:
    """Return the microseconds since the epoch, or None unless `text` is in ISO format."""
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return None
    return (time.replace(tzinfo=time.tzinfo or ZoneInfo(time_zone)) - _EPOCH) // timedelta(microseconds=1)
