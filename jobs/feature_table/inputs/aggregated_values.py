"""The values that logged impressions and events add to `sum`, `mean`, `min` and `max` features."""

import pyarrow.compute as pc

from jobs.feature_table.columns import get_value_column
from jobs.feature_table.inputs.graph import ColumnNode, apply_kernel, restrict_failures
from jobs.feature_table.inputs.row_features import make_number
from jobs.feature_table.inputs.sources import SourceResolver
from jobs.kernels.casts import keep_where
from schemas.event_scopes import reads_event_columns
from schemas.features import ValueAggregateFeature
from schemas.label_guard import find_outcome_aggregates
from schemas.spec import Spec


def make_impression_values(resolver: SourceResolver, label: ColumnNode) -> dict[str, ColumnNode]:
    """Return the value columns. A value that reads an outcome is null, and cannot fail, where `label` is null."""
    columns = make_value_columns(resolver, _select_features(resolver.spec, None))
    is_labelled = apply_kernel(pc.is_valid, label)
    for name in map(get_value_column, find_outcome_aggregates(resolver.spec)):
        columns[name] = apply_kernel(keep_where, is_labelled, restrict_failures(columns[name], is_labelled))
    return columns


def select_event_features(spec: Spec, event_name: str, reads_own_columns: bool) -> dict[str, ValueAggregateFeature]:
    """Select the features whose value is computed from the event table, or those that use the joined tables."""
    features = _select_features(spec, event_name).items()
    return {name: feature for name, feature in features if reads_event_columns(spec, feature) == reads_own_columns}


def make_value_columns(resolver: SourceResolver, features: dict[str, ValueAggregateFeature]) -> dict[str, ColumnNode]:
    return {
        get_value_column(name): make_number(resolver, feature.value_source, f"features.{name}")
        for name, feature in features.items()
    }


def _select_features(spec: Spec, event_name: str | None) -> dict[str, ValueAggregateFeature]:
    return {
        name: feature
        for name, feature in spec.features.items()
        if isinstance(feature, ValueAggregateFeature) and feature.of == event_name
    }
