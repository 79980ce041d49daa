"""Features that depend on a single row: categories, crosses, numbers, tags, words and vectors."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.columns import ArrowColumn, flatten_lists, to_int64
from jobs.feature_table.inputs.graph import ColumnNode, add_failure, apply_kernel
from jobs.feature_table.inputs.sources import TIME_NODE, SourceResolver
from jobs.kernels.casts import cast_values, keep_where
from jobs.kernels.ids import hash_composite_key, hash_ids
from jobs.kernels.tags import hash_tags, parse_tag_weights
from jobs.kernels.text import compute_overlap, hash_words
from jobs.kernels.types import format_type
from jobs.kernels.vectors import cast_to_vectors
from schemas.errors import UserError
from schemas.features import (
    CalendarFeature,
    CategoryFeature,
    CrossFeature,
    FeatureConfig,
    NumberFeature,
    OverlapFeature,
    TagsFeature,
    TextFeature,
    VectorFeature,
)
from schemas.manifest import get_weights_column
from schemas.timing import MICROSECONDS_PER_DAY

_EPOCH_WEEKDAY = 3  # Monday is 0.


def make_row_feature(resolver: SourceResolver, name: str, feature: FeatureConfig) -> dict[str, ColumnNode]:
    """Return the feature's columns by name, or none if it depends on other rows."""
    spec_key = f"features.{name}"

    def make_words(source: str) -> ColumnNode:
        return apply_kernel(hash_words, resolver.resolve_source(source, spec_key))

    match feature:
        case CategoryFeature():
            return {name: make_key_hash(resolver, [feature.category], spec_key, required_count=1)}
        case CrossFeature():
            return {name: make_key_hash(resolver, feature.cross, spec_key, required_count=0)}
        case CalendarFeature():
            return {name: apply_kernel(hash_ids, apply_kernel(_get_calendar_field, TIME_NODE, name=feature.calendar))}
        case NumberFeature():
            return {name: make_number(resolver, feature.number, spec_key)}
        case TagsFeature():
            return dict(zip((name, get_weights_column(name)), _make_tags(resolver, feature, spec_key), strict=False))
        case TextFeature():
            return {name: apply_kernel(_truncate_lists, make_words(feature.text), max_length=feature.max_length)}
        case OverlapFeature():
            return {name: apply_kernel(compute_overlap, *map(make_words, feature.overlap))}
        case VectorFeature():
            return {name: _make_vector(resolver, feature.vector, spec_key)}
    return {}


def make_key_hash(resolver: SourceResolver, sources: Sequence[str], spec_key: str, required_count: int) -> ColumnNode:
    """Hash the joined `sources`. A null among the first `required_count` gives null; a later one counts as empty."""
    nodes = [resolver.resolve_scalar(source, spec_key) for source in sources]
    if len(nodes) == required_count == 1:
        return apply_kernel(hash_ids, *nodes)
    return apply_kernel(_hash_key, *nodes, required_count=required_count)


def _hash_key(*columns: ArrowColumn, required_count: int) -> pa.Array:
    return hash_composite_key(columns, required_count)


def _get_calendar_field(times: ArrowColumn, name: str) -> np.ndarray:
    if name == "hour":
        return to_int64(times) // (MICROSECONDS_PER_DAY // 24) % 24
    return (to_int64(times) // MICROSECONDS_PER_DAY + _EPOCH_WEEKDAY) % 7


def make_number(resolver: SourceResolver, source: str, spec_key: str) -> ColumnNode:
    node = resolver.resolve_source(source, spec_key)
    if node.data_type == pa.string() or pa.types.is_nested(node.data_type):
        raise UserError(
            f"{spec_key}: '{source}' has type {format_type(node.data_type)}, but a number is required. "
            "Declare the column as a double."
        )
    return apply_kernel(_cast_to_number, node)


def _cast_to_number(values: ArrowColumn) -> ArrowColumn:
    numbers = cast_values(values, pa.float64())
    return keep_where(pc.invert(pc.is_nan(numbers)), numbers)


def _make_vector(resolver: SourceResolver, source: str, spec_key: str) -> ColumnNode:
    node = resolver.resolve_source(source, spec_key)
    element_type = node.data_type.value_type if pa.types.is_list(node.data_type) else pa.null()
    if not any(is_type(element_type) for is_type in (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)):
        raise UserError(
            f"{spec_key}: '{source}' has type {format_type(node.data_type)}, but a list of numbers is required. "
            "Declare the column as an array<double>."
        )
    return apply_kernel(cast_to_vectors, node, spec_key=spec_key)


def _make_tags(resolver: SourceResolver, feature: TagsFeature, spec_key: str) -> list[ColumnNode]:
    """Return the hashes and, if the feature has them, the weights."""
    tags = resolver.resolve_source(feature.tags, spec_key)
    options = {"separator": feature.separator, "max_length": feature.max_length}
    hashes = apply_kernel(hash_tags, tags, **options)
    if feature.weights is None:
        return [hashes]
    parsed = apply_kernel(_parse_weights, tags, resolver.resolve_source(feature.weights, spec_key), **options)
    weights, failure = (apply_kernel(pc.struct_field, parsed, indices=index) for index in range(2))
    return [hashes, add_failure(weights, spec_key, failure)]


def _parse_weights(tags: ArrowColumn, weights: ArrowColumn, separator: str, max_length: int) -> pa.Array:
    return pc.make_struct(*parse_tag_weights(tags, weights, separator, max_length))


def _truncate_lists(lists: ArrowColumn, max_length: int) -> ArrowColumn:
    has_longer_list = flatten_lists(lists)[1].max(initial=0) > max_length
    return pc.list_slice(lists, 0, max_length) if has_longer_list else lists
