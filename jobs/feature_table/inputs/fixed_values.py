"""Checks `serve_as` against the types of derived columns and expressions, which the spec does not declare."""

from collections.abc import Mapping

import pyarrow as pa

from jobs.feature_table.inputs.sources import SourceResolver
from jobs.kernels.types import format_type, is_numeric
from schemas.errors import UserError
from schemas.features import FixableFeature
from schemas.spec import Spec


def check_fixed_value_types(spec: Spec, types: Mapping[tuple[str, str], pa.DataType]) -> None:
    """Raise UserError for a value that would hash unlike any logged one, such as 1 for a boolean."""
    for name, feature in spec.features.items():
        if isinstance(feature, FixableFeature) and feature.serve_as is not None:
            (source,) = feature.sources
            source_type = SourceResolver(spec, types).resolve_source(source, f"features.{name}").data_type
            expected = _describe_literal(source_type)
            if _describe_literal(pa.scalar(feature.serve_as).type) != expected:
                raise UserError(
                    f"features.{name}.serve_as: {feature.serve_as!r} is not a value of '{source}', which has type "
                    f"{format_type(source_type)}. Use {expected}."
                )


def _describe_literal(data_type: pa.DataType) -> str:
    if data_type == pa.bool_():
        return "true or false"
    return "a number" if is_numeric(data_type) else "a string in quotes"
