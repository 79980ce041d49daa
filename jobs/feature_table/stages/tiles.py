"""Pre-aggregates the impressions or events of one partition into the tiles of an aggregate feature."""

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import get_null_mask, to_float64, to_int64
from jobs.feature_table.aggregations.arrays import Arrays, concatenate_rows
from jobs.feature_table.aggregations.counters import CountAggregator
from jobs.feature_table.aggregations.values import ValueAggregator
from jobs.feature_table.attribution import get_attribution_window
from jobs.feature_table.columns import (
    AVAILABLE_AT,
    EVENT_TIME,
    IS_PREDICTION_ROW,
    OUTCOME,
    get_group_column,
    get_key_column,
    get_request_column,
    get_value_column,
)
from jobs.feature_table.stages.context import BatchContext
from schemas.manifest import DAY_COLUMN, TIME_COLUMN


def make_event_tiles(context: BatchContext, feature_name: str, rows: pa.Table) -> Arrays:
    """For `count`, an event is an impression without a click."""
    aggregator, times = context.make_aggregator(feature_name), to_int64(rows[TIME_COLUMN])
    value_column = get_value_column(feature_name)
    values = to_float64(rows[value_column]) if value_column in rows.column_names else np.zeros(len(rows))
    indices = np.flatnonzero(~get_null_mask(rows[get_key_column(feature_name)]) & ~np.isnan(values))
    keys, times, values = _get_tile_keys(feature_name, rows, indices), times[indices], values[indices]
    if isinstance(aggregator, ValueAggregator):
        return aggregator.make_tiles(keys, times, values, keys["key"], keys["day"])
    return aggregator.merge_by_period(aggregator.make_tiles(keys, times, np.ones(len(indices)), values, True))


def make_impression_tiles(context: BatchContext, feature_name: str, rows: pa.Table) -> Arrays:
    """`rows` has the feature's request column."""
    aggregator = context.make_aggregator(feature_name)
    has_key = rows[IS_PREDICTION_ROW].to_numpy() & ~get_null_mask(rows[get_key_column(feature_name)])
    if isinstance(aggregator, CountAggregator):
        return aggregator.merge_by_period(_make_outcome_tiles(aggregator, feature_name, rows, has_key))
    values = to_float64(rows[get_value_column(feature_name) if aggregator.function else OUTCOME])
    if not aggregator.function:
        times = to_int64(rows[AVAILABLE_AT])
    elif context.spec.impressions.clicks and feature_name in context.outcome_aggregates:
        times = to_int64(rows[TIME_COLUMN]) + get_attribution_window(context.spec)
    else:
        times = to_int64(rows[EVENT_TIME])
    indices = np.flatnonzero(has_key & ~np.isnan(values))
    # A request has one key and day, and its index sorts faster than the key's hash.
    request_indices = to_int64(rows[get_request_column(context.request_owners[feature_name])])[indices]
    keys = _get_tile_keys(feature_name, rows, indices)
    return aggregator.make_tiles(keys, times[indices], values[indices], request_indices)


def _get_tile_keys(feature_name: str, rows: pa.Table, indices: np.ndarray) -> Arrays:
    columns = {"key": get_key_column(feature_name), "day": DAY_COLUMN, "group": get_group_column(feature_name)}
    return {name: to_int64(rows[column])[indices] for name, column in columns.items() if column in rows.column_names}


def _make_outcome_tiles(aggregator: CountAggregator, feature_name: str, rows: pa.Table, has_key: np.ndarray) -> Arrays:
    """An impression updates recency at its timestamp, and the counts when its outcome is available.

    These times usually coincide. A delayed outcome gets a second tile.
    """
    times, available_at, clicks = (to_int64(rows[name]) for name in (EVENT_TIME, AVAILABLE_AT, OUTCOME))
    has_outcome = ~get_null_mask(rows[OUTCOME])
    is_immediate = has_outcome & (available_at == times)
    indices, delayed = np.flatnonzero(has_key), np.flatnonzero(has_key & has_outcome & ~is_immediate)
    impression_tiles = aggregator.make_tiles(
        _get_tile_keys(feature_name, rows, indices),
        times[indices],
        impressions=is_immediate[indices],
        clicks=(clicks * is_immediate)[indices],
        updates_recency=True,
    )
    delayed_tiles = aggregator.make_tiles(
        _get_tile_keys(feature_name, rows, delayed),
        available_at[delayed],
        impressions=np.ones(len(delayed)),
        clicks=clicks[delayed],
        updates_recency=False,
    )
    return concatenate_rows([impression_tiles, delayed_tiles])
