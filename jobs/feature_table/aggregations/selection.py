"""Selects the classes that compute an aggregate feature."""

from jobs.feature_table.aggregations.arrays import Arrays
from jobs.feature_table.aggregations.counters import CountAggregator, CountIndex, CumulativeCounts
from jobs.feature_table.aggregations.value_totals import CumulativeValues, ValueIndex
from jobs.feature_table.aggregations.values import ValueAggregator
from jobs.feature_table.aggregations.windows import WindowedValues, WindowIndex
from schemas.features import AggregateFeature, CountingFeature
from schemas.spec import Spec

type Aggregator = CountAggregator | ValueAggregator
type AggregateIndex = CountIndex | ValueIndex | WindowIndex


def make_aggregator(spec: Spec, feature: AggregateFeature) -> Aggregator:
    if isinstance(feature, CountingFeature) and not feature.window:
        return CountAggregator.from_spec(spec, feature)
    return ValueAggregator.from_spec(spec, feature)


def merge_history(aggregator: Aggregator, tiles: Arrays) -> CumulativeCounts | CumulativeValues | WindowedValues:
    """Merge all `tiles` of a partition into what its index and its snapshots are made from."""
    if isinstance(aggregator, CountAggregator):
        return CumulativeCounts(aggregator, tiles)
    return (WindowedValues if aggregator.windows else CumulativeValues)(aggregator, tiles)


def open_index(aggregator: Aggregator, totals: Arrays) -> AggregateIndex:
    """`totals` is that attribute of an index, or the concatenation of several for ascending ranges of keys."""
    if isinstance(aggregator, CountAggregator):
        return CountIndex(aggregator, totals)
    return (WindowIndex if aggregator.windows else ValueIndex)(aggregator, totals)
