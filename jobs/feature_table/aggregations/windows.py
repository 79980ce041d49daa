"""Aggregates over the windows [cutoff - length, cutoff). The classes mirror `CountIndex` and `CumulativeCounts`."""

import numpy as np

from ctr_models.common.ragged import find_group_starts
from jobs.feature_table.aggregations.arrays import Arrays, concatenate_rows, encode_sort_key, take_rows
from jobs.feature_table.aggregations.values import AGGREGATE_COLUMNS, ValueAggregator
from jobs.kernels.sorting import compute_sort_order, rank_densely
lazy from jobs.kernels.range_aggregates import aggregate_windows, build_jumps

_JUMP_COLUMNS = tuple(f"jump_{name}" for name in AGGREGATE_COLUMNS)


class WindowIndex:
    """Serves lookups from `totals`: tiles that are sorted by key and time, with the results of `build_jumps`."""

    def __init__(self, aggregator: ValueAggregator, totals: Arrays) -> None:
        self.aggregator, self.totals = aggregator, totals
        self._operation, self._lengths = aggregator.operation, np.array(list(aggregator.windows.values()))
        self._columns = [totals[name] for name in ("key", "time", "span", *AGGREGATE_COLUMNS, *_JUMP_COLUMNS)]

    def lookup_as_of(self, requests: Arrays) -> tuple[np.ndarray, Arrays]:
        """Return the indices of the requests (key, cutoff) with an event in a window, and each window's results."""
        indices, values, counts = aggregate_windows(
            self._operation, self._lengths, requests["key"], requests["cutoff"], *self._columns
        )
        results: Arrays = {}
        for suffix, window_values, window_counts in zip(self.aggregator.windows, values, counts, strict=True):
            results |= self.aggregator.make_results(suffix, window_values, window_counts)
        return indices, results


class WindowedValues:
    """The tiles of each key, sorted by key and time."""

    def __init__(self, aggregator: ValueAggregator, tiles: Arrays) -> None:
        self._aggregator, self._longest_window = aggregator, max(aggregator.windows.values())
        self._tiles = aggregator.merge_tiles(tiles, tiles["key"], aggregator.get_interval_indices(tiles["time"]))

    @property
    def index(self) -> WindowIndex:
        totals = {name: self._tiles[name] for name in ("key", "time", *AGGREGATE_COLUMNS)}
        spans, jumps = build_jumps(self._aggregator.operation, *(totals[name] for name in ("key", *AGGREGATE_COLUMNS)))
        return WindowIndex(self._aggregator, totals | {"span": spans} | dict(zip(_JUMP_COLUMNS, jumps, strict=True)))

    def compute_histogram_deltas(self, days: np.ndarray) -> Arrays:
        """As in `CumulativeCounts`, of the keys' totals in the longest window."""
        time_order, cutoffs = compute_sort_order(self._tiles["time"]), self._aggregator.schedule.get_day_cutoff(days)
        starts, ends = np.searchsorted(self._tiles["time"][time_order], [cutoffs - self._longest_window, cutoffs])
        deltas = []
        for day_index, (start, end) in enumerate(zip(starts, ends, strict=True)):
            bins, key_counts = self._compute_histogram(np.sort(time_order[start:end]))
            # The next day replaces this histogram.
            for day, sign in zip(days[day_index : day_index + 2], (1, -1), strict=False):
                deltas.append(bins | {"day": np.full(len(key_counts), day), "key_count": sign * key_counts})
        return concatenate_rows(deltas)

    def make_snapshot(self, day: int) -> Arrays:
        """Return the tiles that a window of a lookup after `day` can contain."""
        start_time = self._aggregator.schedule.get_day_cutoff(day + 1) - self._longest_window
        indices = np.flatnonzero(self._tiles["time"] >= start_time)
        return take_rows(self._tiles, indices) | {"day": np.full(len(indices), day)}

    def _compute_histogram(self, indices: np.ndarray) -> tuple[Arrays, np.ndarray]:
        """Return the distinct (group, impressions, clicks) of the keys at the sorted `indices`, and their counts."""
        tiles, starts = self._tiles, find_group_starts(self._tiles["key"][indices])
        bins = {"group": tiles["group"][indices[starts]]} if "group" in tiles else {}
        for name, column in (("impressions", "count"), ("clicks", "value")):
            bins[name] = np.add.reduceat(tiles[column][indices], starts).astype(np.int64)
        ranks, first_indices = rank_densely(encode_sort_key(*bins.values()))
        return take_rows(bins, first_indices), np.bincount(ranks)
