"""Impression and click counts by key, as of any cutoff.

Events are pre-aggregated into tiles: partial aggregates that can be merged in any order. The state of a feature is a
set of tiles, merged as far as later lookups allow. A tile has these columns, whose names are stored in `_state/`:

    key                                the hash of the feature's key
    group                              the hash of `prior_by`, if the feature has it
    day                                the day of the rows that the tile came from
    period                             the earliest cutoff that includes the tile
    impressions, clicks                the counts
    faded_impressions, faded_clicks    with a half-life: the counts, decayed to `period`
    first, last                        with recency: the times at which the key first and last occurred
"""

from dataclasses import dataclass

import numpy as np

from ctr_models.common.ragged import broadcast_group_starts, mark_group_starts
from jobs.feature_table.aggregations.arrays import Arrays, encode_sort_key, sort_into_groups, take_rows
from schemas.features import CountingFeature
from schemas.spec import Spec
from schemas.timing import PublicationSchedule, parse_duration
lazy from jobs.kernels.search import find_as_of

_COUNT_COLUMNS = ("impressions", "clicks")
_DECAYED_COLUMNS = {"impressions": "faded_impressions", "clicks": "faded_clicks"}
_REDUCERS = {"first": np.minimum, "last": np.maximum, "period": np.maximum, "day": np.maximum}
# The identity elements of min and max, for a tile that has delayed outcomes but no occurrence of its key.
_RECENCY_IDENTITIES = {"first": np.iinfo(np.int64).max, "last": np.iinfo(np.int64).min}


@dataclass(frozen=True)
class CountAggregator:
    """Creates and merges the tiles of one feature."""

    schedule: PublicationSchedule
    half_life: int | None = None
    has_recency: bool = False
    expiry_days: int | None = None  # A key's totals are reset after this many days without events.

    @classmethod
    def from_spec(cls, spec: Spec, feature: CountingFeature) -> CountAggregator:
        half_life = parse_duration(feature.half_life) if feature.half_life else None
        return cls(spec.get_schedule(feature.refresh), half_life, feature.recency, spec.expiry_days)

    def get_decay_factor(self, age: np.ndarray) -> np.ndarray:
        assert self.half_life
        return np.exp2(-age / self.half_life)

    def make_tiles(
        self, keys: Arrays, times: np.ndarray, impressions: np.ndarray, clicks: np.ndarray, updates_recency: bool
    ) -> Arrays:
        """Return one tile for each event. `keys` has the columns key, day and, optionally, group."""
        periods = self.schedule.get_publication_time(times)
        counts: Arrays = {"impressions": impressions.astype(np.int64), "clicks": clicks.astype(np.int64)}
        tiles = keys | counts | {"period": periods}
        if self.half_life:
            decay = self.get_decay_factor(periods - times)
            tiles |= {decayed_name: counts[name] * decay for name, decayed_name in _DECAYED_COLUMNS.items()}
        if self.has_recency:
            for name, identity in _RECENCY_IDENTITIES.items():
                tiles[name] = times if updates_recency else np.full(len(times), identity)
        return tiles

    def merge_tiles(self, tiles: Arrays, *group_columns: np.ndarray) -> Arrays:
        """Merge the tiles that are equal in `group_columns`. The result is sorted by those columns."""
        tiles, is_start = sort_into_groups(tiles, *group_columns)
        if is_start.all():
            return tiles
        starts = np.flatnonzero(is_start)
        merged: Arrays = {name: tiles[name][starts] for name in ("key", "group") if name in tiles}
        merged |= {name: np.add.reduceat(tiles[name], starts) for name in _COUNT_COLUMNS}
        merged |= {name: ufunc.reduceat(tiles[name], starts) for name, ufunc in _REDUCERS.items() if name in tiles}
        if self.half_life:
            decay = self.get_decay_factor(merged["period"][np.cumsum(is_start) - 1] - tiles["period"])
            merged |= {name: np.add.reduceat(tiles[name] * decay, starts) for name in _DECAYED_COLUMNS.values()}
        return {name: merged[name] for name in tiles}

    def merge_by_period(self, tiles: Arrays) -> Arrays:
        """Merge into one tile for each key, day and period, which changes the result of no lookup."""
        return self.merge_tiles(tiles, tiles["key"], tiles["day"], tiles["period"] // self.schedule.refresh_interval)

    def merge_by_day(self, tiles: Arrays) -> Arrays:
        """Merge for lookups on later days. Tiles that are unpublished at the end of their day stay separate."""
        periods = np.maximum(tiles["period"], self.schedule.get_day_cutoff(tiles["day"] + 1))
        return self.merge_tiles(tiles, tiles["key"], tiles["day"], periods // self.schedule.refresh_interval)


@dataclass(frozen=True)
class CountIndex:
    """Serves lookups from `totals`: tiles that each include the earlier ones of their key, sorted by key and period."""

    aggregator: CountAggregator
    totals: Arrays

    def lookup_as_of(self, requests: Arrays) -> tuple[np.ndarray, Arrays]:
        """Look up the totals as of each request's `cutoff`. `requests` has the columns key, cutoff and day.

        Returns the indices of the requests whose key has unexpired history, and their totals: impressions and clicks
        (decayed to the cutoff, with a half-life) and, with recency, first and last.
        """
        totals, aggregator = self.totals, self.aggregator
        tile_indices = find_as_of(totals["key"], totals["period"], requests["key"], requests["cutoff"])
        (request_indices,) = (tile_indices >= 0).nonzero()
        tile_indices = tile_indices[request_indices]
        if aggregator.expiry_days:
            first_visible_days = aggregator.schedule.get_first_visible_day(totals["period"][tile_indices])
            is_active = requests["day"][request_indices] - first_visible_days < aggregator.expiry_days
            request_indices, tile_indices = request_indices[is_active], tile_indices[is_active]

        if aggregator.half_life:
            decay = aggregator.get_decay_factor(requests["cutoff"][request_indices] - totals["period"][tile_indices])
            results = {name: totals[decayed][tile_indices] * decay for name, decayed in _DECAYED_COLUMNS.items()}
        else:
            results = {name: totals[name][tile_indices] for name in _COUNT_COLUMNS}
        if aggregator.has_recency:
            results |= {name: totals[name][tile_indices] for name in _RECENCY_IDENTITIES}
        return request_indices, results


class CumulativeCounts:
    """The cumulative totals of each key after each of its periods, sorted by key and period."""

    def __init__(self, aggregator: CountAggregator, tiles: Arrays) -> None:
        self._aggregator = aggregator
        schedule = aggregator.schedule
        self._tiles = aggregator.merge_tiles(tiles, tiles["key"], tiles["period"] // schedule.refresh_interval)
        self._first_visible_days = schedule.get_first_visible_day(self._tiles["period"])
        self._is_key_start = mark_group_starts(self._tiles["key"])
        is_reset = self._is_key_start.copy()
        if aggregator.expiry_days:
            is_reset[1:] |= np.diff(self._first_visible_days) > aggregator.expiry_days
        self._totals = self._tiles | self._accumulate_tiles(broadcast_group_starts(is_reset))

    @property
    def index(self) -> CountIndex:
        unused = ("day", "group", *(_COUNT_COLUMNS if self._aggregator.half_life else ()))
        return CountIndex(self._aggregator, {name: self._totals[name] for name in self._totals if name not in unused})

    def compute_histogram_deltas(self, days: np.ndarray) -> Arrays:
        """Return how the histogram of keys by (group, impressions, clicks) changes at the start of each of `days`.

        The result has those columns, day, and the signed change `key_count`.
        """
        start_indices = np.searchsorted(days, self._first_visible_days)
        end_indices = np.searchsorted(days, self._compute_end_days())
        is_counted = (start_indices < end_indices) & (self._totals["impressions"] > 0)
        added, removed = np.flatnonzero(is_counted), np.flatnonzero(is_counted & (end_indices < len(days)))
        bins = {name: self._totals[name] for name in ("group", *_COUNT_COLUMNS) if name in self._totals}
        deltas = take_rows(bins, np.concatenate([added, removed]))
        deltas["day"] = days[np.concatenate([start_indices[added], end_indices[removed]])]
        sort_key = encode_sort_key(*deltas.values())
        _, first_indices, bin_indices = np.unique(sort_key, return_index=True, return_inverse=True)
        signs = np.repeat([1, -1], [len(added), len(removed)])
        key_counts = np.bincount(bin_indices, signs, len(first_indices)).astype(np.int64)
        return take_rows(deltas, first_indices) | {"key_count": key_counts}

    def make_snapshot(self, day: int) -> Arrays:
        """Return the minimal set of tiles from which lookups after `day` get the same results."""
        is_unpublished = self._first_visible_days > day + 1
        indices = np.flatnonzero(is_unpublished | (self._compute_end_days() > day + 1))
        snapshot = {
            name: np.where(is_unpublished[indices], values[indices], self._totals[name][indices])
            for name, values in self._tiles.items()
        }
        return snapshot | {"day": np.full(len(indices), day)}

    def _accumulate_tiles(self, segment_starts: np.ndarray) -> Arrays:
        """Compute segmented prefix aggregates. `segment_starts` is the index at which each tile's segment starts."""
        aggregator, totals = self._aggregator, {}
        for name in _COUNT_COLUMNS:
            prefix_sums = np.cumsum(self._tiles[name])
            totals[name] = prefix_sums - (prefix_sums - self._tiles[name])[segment_starts]
        if not (aggregator.half_life or aggregator.has_recency):
            return totals
        scanned_names = (*_DECAYED_COLUMNS.values(), *_RECENCY_IDENTITIES)
        totals |= {name: self._tiles[name].copy() for name in scanned_names if name in self._tiles}
        # A Hillis-Steele scan: each round doubles the number of preceding tiles that a tile includes.
        periods, positions = self._tiles["period"], np.arange(len(segment_starts)) - segment_starts
        stride, indices = 1, np.flatnonzero(positions)
        while len(indices):
            preceding = indices - stride
            if aggregator.half_life:
                decay = aggregator.get_decay_factor(periods[indices] - periods[preceding])
                for name in _DECAYED_COLUMNS.values():
                    totals[name][indices] += totals[name][preceding] * decay
            if aggregator.has_recency:
                for name in _RECENCY_IDENTITIES:
                    totals[name][indices] = _REDUCERS[name](totals[name][indices], totals[name][preceding])
            stride *= 2
            indices = indices[positions[indices] >= stride]
        return totals

    def _compute_end_days(self) -> np.ndarray:
        """Return the first day at whose start each row of totals is superseded or expired."""
        is_key_end, next_visible_days = np.roll(self._is_key_start, -1), np.roll(self._first_visible_days, -1)
        end_days = np.where(is_key_end, np.iinfo(np.int64).max, next_visible_days)
        expiry_days = self._aggregator.expiry_days
        return np.minimum(end_days, self._first_visible_days + expiry_days) if expiry_days else end_days
