"""The numeric features of rows with their lookups: aggregates, rates, recency, and values relative to the page.

The ASSEMBLE stage and the Ranker both call this module.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ctr_models.common.columns import ArrowColumn, to_float64, to_int64
from jobs.feature_table.aggregations.arrays import Arrays
from jobs.feature_table.aggregations.pages import compute_page_ratios, compute_page_sizes
from jobs.feature_table.aggregations.priors import DEFAULT_PRIOR, lookup_priors
from jobs.feature_table.columns import get_group_column
from schemas.features import (
    AggregateFeature,
    BaseNumericFeature,
    CountingFeature,
    FeatureConfig,
    PageSizeFeature,
    SmoothedCtrFeature,
    ValueAggregateFeature,
)
from schemas.timing import MICROSECONDS_PER_SECOND
lazy from jobs.feature_table.aggregations.page_ranks import compute_page_ranks


class FeatureLookup(NamedTuple):
    """The history of one aggregate feature."""

    request_indices: np.ndarray
    """Each row's lookup request, or -1 if it has no key."""
    responses: Arrays | None
    """The totals and `request_index` of each request whose key has history."""
    priors: Arrays | None


class RowPositions(NamedTuple):
    """The page, the time and the day of each row."""

    page_indices: np.ndarray
    times: np.ndarray
    days: np.ndarray
    has_timestamps: bool


def compute_numeric_feature(
    name: str,
    feature: FeatureConfig,
    rows: Mapping[str, ArrowColumn],
    positions: RowPositions,
    lookup: FeatureLookup | None,
) -> Arrays:
    """Return the feature's numeric columns, if it has any. Missing values are NaN.

    `rows` has the feature's columns of the input projection. An aggregate feature needs `lookup`.
    """
    if isinstance(feature, PageSizeFeature):
        return {name: compute_page_sizes(positions.page_indices).astype(float)}
    if not isinstance(feature, BaseNumericFeature):
        return {}
    if isinstance(feature, AggregateFeature):
        assert lookup
        columns = _compute_aggregate_feature(name, feature, rows, positions, lookup)
    else:
        columns = {name: to_float64(rows[name])}
    for column_name, values in list(columns.items()) if feature.in_page else ():
        columns[f"{column_name}_rank"] = compute_page_ranks(positions.page_indices, values)
        columns[f"{column_name}_ratio"] = compute_page_ratios(positions.page_indices, values)
    return columns


def _compute_aggregate_feature(
    name: str,
    feature: AggregateFeature,
    rows: Mapping[str, ArrowColumn],
    positions: RowPositions,
    lookup: FeatureLookup,
) -> Arrays:
    request_count = lookup.request_indices.max() + 1

    def gather_responses(column: str, default: float) -> np.ndarray:
        """Return each row's value: `default` if its key has no history, and NaN if it has no key."""
        values = np.empty(request_count + 1)
        values[:-1], values[-1] = default, np.nan  # The request index -1 selects the last value.
        if lookup.responses:
            values[lookup.responses["request_index"]] = lookup.responses[column]
        return values[lookup.request_indices]

    suffixes = feature.window_lengths or [""]
    if isinstance(feature, ValueAggregateFeature):
        default = 0.0 if feature.function == "sum" else np.nan
        return {name + suffix: gather_responses(f"value{suffix}", default) for suffix in suffixes}
    columns = {name + suffix: gather_responses(f"impressions{suffix}", 0.0) for suffix in suffixes}
    if isinstance(feature, SmoothedCtrFeature):
        groups = to_int64(rows[get_group_column(name)]) if feature.prior_by else None
        a, b = lookup_priors(lookup.priors, positions.days, groups) if lookup.priors else DEFAULT_PRIOR
        for suffix in suffixes:
            output, clicks = name + suffix, gather_responses(f"clicks{suffix}", 0.0)
            impressions = columns[output]
            rates = (clicks + a) / (impressions + a + b)
            columns |= {output: rates, f"{output}_impressions": impressions, f"{output}_clicks": clicks}
    if isinstance(feature, CountingFeature) and feature.recency:
        time_unit = MICROSECONDS_PER_SECOND if positions.has_timestamps else 1
        for bound in ("first", "last"):
            event_times = gather_responses(bound, np.nan)
            # A key with only delayed outcomes has the int64 minimum or maximum instead of a time.
            is_valid = np.abs(event_times) < 2.0**62
            columns[f"{name}_since_{bound}"] = np.where(is_valid, (positions.times - event_times) / time_unit, np.nan)
    return columns
