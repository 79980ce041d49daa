"""Sums, means, minima and maxima by key, and counts over windows, as of any cutoff.

A tile merges the events of a key that no cutoff and no start of a window separates. It has these columns, whose names
are stored in `_state/`:

    key, group, day        as in `counters`
    time                   the time at which its latest event became available
    value, error, count    a partial aggregate of `range_aggregates`; with a half-life, decayed to `time`

For `feedback`, the value is the clicks and the count is the impressions.
"""

from dataclasses import dataclass

import numpy as np

from jobs.feature_table.aggregations.arrays import Arrays, sort_into_groups, take_rows
from schemas.features import AggregateFeature, ValueAggregateFeature
from schemas.spec import Spec
from schemas.timing import PublicationSchedule, parse_duration
lazy from jobs.kernels.range_aggregates import OPERATIONS, scan_groups

AGGREGATE_COLUMNS = ("value", "error", "count")


@dataclass(frozen=True)
class ValueAggregator:
    """Creates and merges the tiles of one feature."""

    schedule: PublicationSchedule
    function: str | None  # sum, mean, min or max. None counts impressions and clicks.
    windows: dict[str, int]  # The length for each column suffix, in ascending order. Empty for all history.
    half_life: int = 0
    expiry_days: int | None = None  # As in `CountAggregator`. Windows ignore it.

    @classmethod
    def from_spec(cls, spec: Spec, feature: AggregateFeature) -> ValueAggregator:
        return cls(
            schedule=spec.get_schedule(feature.refresh),
            function=feature.function if isinstance(feature, ValueAggregateFeature) else None,
            windows=dict(sorted(feature.window_lengths.items(), key=lambda window: window[1])),
            half_life=parse_duration(feature.half_life or "0"),
            expiry_days=spec.expiry_days,
        )

    @property
    def operation(self) -> int:
        return OPERATIONS[self.function if self.function in ("min", "max") else "sum"]

    def make_tiles(self, keys: Arrays, times: np.ndarray, values: np.ndarray, *group_columns: np.ndarray) -> Arrays:
        """Pre-aggregate events. `keys` has key, day and, optionally, group; `group_columns` determine all of them."""
        tiles = keys | {"time": times, "value": values, "error": np.zeros(len(times)), "count": np.ones(len(times))}
        return self.merge_tiles(tiles, *group_columns, self.get_interval_indices(times))

    def get_interval_indices(self, times: np.ndarray) -> np.ndarray:
        """Number the intervals between consecutive boundaries, which are the cutoffs and the starts of the windows."""
        interval = self.schedule.refresh_interval
        offsets = {window % interval for window in self.windows.values()} - {0}
        return sum(((times + offset) // interval for offset in offsets), times // interval)

    def merge_tiles(self, tiles: Arrays, *group_columns: np.ndarray) -> Arrays:
        """Merge the tiles that are equal in `group_columns`. The result is sorted by those columns."""
        tiles, is_start = sort_into_groups(tiles, *group_columns)
        if is_start.all():
            return tiles
        merged = take_rows(self.accumulate_tiles(tiles, is_start), np.flatnonzero(np.roll(is_start, -1)))
        return merged | {"time": np.maximum.reduceat(tiles["time"], np.flatnonzero(is_start))}

    def accumulate_tiles(self, tiles: Arrays, is_start: np.ndarray) -> Arrays:
        """Return tiles that each include the earlier ones of their group."""
        columns = (tiles[name] for name in ("time", *AGGREGATE_COLUMNS))
        totals = scan_groups(self.operation, self.half_life, is_start, *columns)
        return tiles | dict(zip(AGGREGATE_COLUMNS, totals, strict=True))

    def merge_by_day(self, tiles: Arrays) -> Arrays:
        """Keep only what lookups on days after a tile's own can distinguish."""
        cutoffs, times = self.schedule.get_day_cutoff(tiles["day"] + 1), tiles["time"]
        if self.windows:
            tiles = take_rows(tiles, np.flatnonzero(times >= cutoffs - max(self.windows.values())))
            times = tiles["time"]
        else:
            times = np.maximum(times, cutoffs - 1)
        return self.merge_tiles(tiles, tiles["key"], tiles["day"], self.get_interval_indices(times))

    def make_results(self, suffix: str, values: np.ndarray, counts: np.ndarray) -> Arrays:
        """Return the response columns of the window `suffix`. Only a sum has a value if the count is 0."""
        if not self.function:
            return {f"impressions{suffix}": counts, f"clicks{suffix}": values}
        if self.function != "sum":
            divisors = counts if self.function == "mean" else 1.0
            values = np.divide(values, divisors, out=np.full(len(values), np.nan), where=counts > 0)
        return {f"value{suffix}": values}
