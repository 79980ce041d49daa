"""The hashes and numbers that the stages need of each impression and event."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.columns import ArrowColumn
from jobs.feature_table.columns import (
    AVAILABLE_AT,
    EVENT_TIME,
    IMPRESSION_CONTENT,
    IMPRESSION_KEY,
    IS_PREDICTION_ROW,
    JOIN_MISS_MASK,
    PARTITION_KEY,
    POSITION,
    get_group_column,
    get_key_column,
)
from jobs.feature_table.identity import get_identity_columns, has_unique_key
from jobs.feature_table.inputs.graph import ColumnNode, add_failure_nodes, apply_kernel, project_rows, walk_nodes
from jobs.feature_table.inputs.joins import make_miss_mask
from jobs.feature_table.inputs.row_features import make_key_hash, make_row_feature
from jobs.feature_table.inputs.sources import DAY_NODE, EVENT_TIME_NODE, TIME_NODE, SourceResolver, make_constant
from jobs.feature_table.lookup_groups import is_read_by_neighbours
from jobs.kernels.hashing import hash_columns, hash_typed
from jobs.kernels.ids import to_id_strings
from jobs.kernels.types import format_type
from schemas.errors import UserError
from schemas.features import AggregateFeature, FeatureConfig, SmoothedCtrFeature
from schemas.manifest import DAY_COLUMN, ITEM_COLUMN, PAGE_COLUMN, TIME_COLUMN, USER_COLUMN, VERSION_COLUMN
from schemas.spec import Spec

type Columns = dict[str, ColumnNode]


@dataclass(frozen=True)
class ImpressionProjection:
    """Computes `columns` of every row, and `prediction_columns` of the rows that satisfy `impressions.predict`."""

    columns: Columns
    prediction_columns: Columns

    @property
    def nodes(self) -> list[ColumnNode]:
        return [*self.columns.values(), *self.prediction_columns.values()]

    def __call__(self, rows: pa.Table) -> pa.Table:
        """Return the prediction rows first. Arrow copies runs of nulls four times as fast as scattered ones."""
        all_columns = self.columns | self.prediction_columns
        is_prediction = project_rows({"": self.columns[IS_PREDICTION_ROW]}, rows)[0]
        if pc.all(is_prediction, min_count=0).as_py():
            return project_rows(all_columns, rows)
        parts = [(all_columns, is_prediction), (self.columns, pc.invert(is_prediction))]
        tables = [project_rows(columns, _select_inputs(columns, rows).filter(mask)) for columns, mask in parts]
        return pa.concat_tables(tables, promote_options="default")


def make_impression_projection(
    resolver: SourceResolver, outcome_columns: Columns, extra_columns: Mapping[str, ColumnNode]
) -> ImpressionProjection:
    """Select the key, the roles, the outcome, the inputs of all features, and `extra_columns`."""
    spec, impressions = resolver.spec, resolver.spec.impressions
    columns = {name: resolver.resolve_source(name, "impressions") for name in [*impressions.key, *impressions.keep]}
    columns |= {EVENT_TIME: EVENT_TIME_NODE, TIME_COLUMN: TIME_NODE, DAY_COLUMN: DAY_NODE, **extra_columns}
    columns[JOIN_MISS_MASK] = make_miss_mask(resolver)
    columns[USER_COLUMN] = _hash_role(resolver, impressions.user, "impressions.user")
    columns[PAGE_COLUMN] = _hash_role(resolver, impressions.page, "impressions.page")
    columns[IS_PREDICTION_ROW], columns[POSITION] = make_constant(True, pa.bool_()), make_constant(0, pa.int8())
    if impressions.predict:
        columns[IS_PREDICTION_ROW] = resolver.resolve_condition(impressions.predict, "impressions.predict")
    if impressions.position:
        columns[POSITION] = _resolve_position(resolver, impressions.position)
    # Without timestamps, a day is a small block of rows. Keeping it in one partition gives one file.
    fallback_key = [columns[name] for name in impressions.key] if spec.schedule.has_timestamps else [DAY_NODE]
    roles = apply_kernel(pc.coalesce, columns[USER_COLUMN], columns[PAGE_COLUMN])
    columns[PARTITION_KEY] = apply_kernel(_fill_with_hash, roles, *fallback_key)
    columns |= make_identity_hashes(spec, resolver.columns[impressions.table].__getitem__)

    prediction_columns = dict(outcome_columns)
    columns[AVAILABLE_AT] = prediction_columns.pop(AVAILABLE_AT)
    for name, feature in spec.features.items():
        target = columns if is_read_by_neighbours(spec, name, feature) else prediction_columns
        target |= _make_feature_columns(resolver, name, feature)
    if spec.context_lengths:
        columns |= _make_item_columns(resolver, columns)
    return ImpressionProjection(columns, prediction_columns)


def make_event_columns(resolver: SourceResolver, event_name: str) -> Columns:
    """Select the user, the keys of the features that aggregate these events and, for a context, the item's fields."""
    spec, is_context = resolver.spec, event_name in resolver.spec.context_lengths
    columns = {TIME_COLUMN: TIME_NODE, DAY_COLUMN: DAY_NODE}
    columns[USER_COLUMN] = _hash_role(resolver, spec.impressions.user, "impressions.user")
    columns[PARTITION_KEY] = apply_kernel(_fill_with_hash, columns[USER_COLUMN], TIME_NODE)
    for name, feature in spec.features.items():
        aggregates_events = isinstance(feature, AggregateFeature) and feature.event_name == event_name
        if aggregates_events or (is_context and name in spec.contexts.fields):
            columns |= _make_feature_columns(resolver, name, feature)
    return columns | _make_item_columns(resolver, columns) if is_context else columns


def make_identity_hashes(spec: Spec, get_column: Callable[[str], ColumnNode]) -> Columns:
    """Return the hashes by which duplicates are found across users and days, or none if the key cannot repeat.

    They read only the main table. `get_column` maps the name of one of its columns to the node.
    """
    if has_unique_key(spec):
        return {}
    return {
        IMPRESSION_KEY: apply_kernel(_hash_values, *map(get_column, spec.impressions.key)),
        IMPRESSION_CONTENT: apply_kernel(_hash_content, DAY_NODE, *map(get_column, get_identity_columns(spec))),
    }


def _select_inputs(columns: Columns, rows: pa.Table) -> pa.Table:
    present_names = set(rows.column_names)
    nodes = walk_nodes(add_failure_nodes(columns.values()), lambda node: node.name in present_names)
    return rows.select([node.name for node in nodes if node.name in present_names])


def _make_feature_columns(resolver: SourceResolver, name: str, feature: FeatureConfig) -> Columns:
    """Return the values of a row-level feature, or the key and group hashes of an aggregate feature."""
    if not isinstance(feature, AggregateFeature):
        return make_row_feature(resolver, name, feature)
    spec_key = f"features.{name}"
    group_sources = feature.prior_by if isinstance(feature, SmoothedCtrFeature) else []
    required_count = len(feature.sources) - len(group_sources)
    columns = {get_key_column(name): make_key_hash(resolver, feature.sources, spec_key, required_count)}
    if group_sources:
        columns[get_group_column(name)] = make_key_hash(resolver, group_sources, spec_key, required_count=0)
    return columns


def _resolve_position(resolver: SourceResolver, source: str) -> ColumnNode:
    """Raises UserError unless the values of `source` can be sorted."""
    node = resolver.resolve_source(source, "impressions.position")
    if pa.types.is_nested(node.data_type) or pa.types.is_null(node.data_type):
        raise UserError(
            f"impressions.position: '{source}' has type {format_type(node.data_type)}, which cannot be sorted. "
            "Use a number, a string or a timestamp."
        )
    return node


def _hash_role(resolver: SourceResolver, source: str | None, spec_key: str) -> ColumnNode:
    return make_key_hash(resolver, [source], spec_key, required_count=1) if source else make_constant(None, pa.int64())


def _make_item_columns(resolver: SourceResolver, columns: Columns) -> Columns:
    """Return the item's id, and its version: the hash of its id and attributes."""
    spec = resolver.spec
    assert spec.impressions.item
    item = apply_kernel(to_id_strings, resolver.resolve_scalar(spec.impressions.item, "impressions.item"))
    version = apply_kernel(_hash_version, item, *(columns[name] for name in spec.item_columns))
    # Existing item files have a required version column, and Arrow concatenates only equal schemas.
    return {ITEM_COLUMN: item, VERSION_COLUMN: replace(version, is_nullable=False)}


def _hash_version(*columns: ArrowColumn) -> np.ndarray:
    return hash_columns(columns)


def _hash_values(*columns: ArrowColumn) -> np.ndarray:
    return hash_typed(columns)


def _hash_content(rows: ArrowColumn, *columns: ArrowColumn) -> np.ndarray:
    """The choice among duplicate rows depends on this value."""
    return hash_typed([pa.array(np.zeros(len(rows), np.int32)), *columns, *(column.is_null() for column in columns)])


def _fill_with_hash(hashes: ArrowColumn, *columns: ArrowColumn) -> ArrowColumn:
    return pc.coalesce(hashes, pa.array(hash_typed(columns))) if hashes.null_count else hashes
