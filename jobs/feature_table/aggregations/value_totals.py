"""Aggregates of values over all of a key's history. The classes mirror `CountIndex` and `CumulativeCounts`."""

from dataclasses import dataclass

import numpy as np

from ctr_models.common.ragged import mark_group_starts
from jobs.feature_table.aggregations.arrays import Arrays, take_rows
from jobs.feature_table.aggregations.values import ValueAggregator
from schemas.timing import PublicationSchedule
lazy from jobs.kernels.search import find_as_of


@dataclass(frozen=True)
class ValueIndex:
    """Serves lookups from `totals`: tiles that each include the earlier ones of their key, sorted by key and time."""

    aggregator: ValueAggregator
    totals: Arrays

    def lookup_as_of(self, requests: Arrays) -> tuple[np.ndarray, Arrays]:
        """Return the indices of the requests (key, cutoff, day) whose key has unexpired history, and their values."""
        totals, aggregator = self.totals, self.aggregator
        tile_indices = find_as_of(totals["key"], totals["time"], requests["key"], requests["cutoff"] - 1)
        (request_indices,) = (tile_indices >= 0).nonzero()
        tile_indices = tile_indices[request_indices]
        if aggregator.expiry_days:
            first_visible_days = _get_first_visible_days(aggregator.schedule, totals["time"][tile_indices])
            is_active = requests["day"][request_indices] - first_visible_days < aggregator.expiry_days
            request_indices, tile_indices = request_indices[is_active], tile_indices[is_active]
        values = totals["value"][tile_indices]
        # In a mean, the decay to the cutoff cancels.
        if aggregator.half_life and aggregator.function == "sum":
            decay = np.exp2((totals["time"][tile_indices] - requests["cutoff"][request_indices]) / aggregator.half_life)
            np.multiply(values, decay, out=values, where=np.isfinite(values))
        return request_indices, aggregator.make_results("", values, totals["count"][tile_indices])


class CumulativeValues:
    """The cumulative aggregate of each key after each of its periods, sorted by key and time."""

    def __init__(self, aggregator: ValueAggregator, tiles: Arrays) -> None:
        self._aggregator = aggregator
        self._tiles = aggregator.merge_tiles(tiles, tiles["key"], aggregator.get_interval_indices(tiles["time"]))
        self._first_visible_days = _get_first_visible_days(aggregator.schedule, self._tiles["time"])
        is_reset = mark_group_starts(self._tiles["key"])
        if aggregator.expiry_days:
            is_reset[1:] |= np.diff(self._first_visible_days) > aggregator.expiry_days
        self._totals = aggregator.accumulate_tiles(self._tiles, is_reset)

    @property
    def index(self) -> ValueIndex:
        return ValueIndex(self._aggregator, {name: self._totals[name] for name in ("key", "time", "value", "count")})

    def make_snapshot(self, day: int) -> Arrays:
        """Return the minimal set of tiles from which lookups after `day` get the same results."""
        is_unpublished = self._first_visible_days > day + 1
        is_current = np.roll(mark_group_starts(self._tiles["key"], is_unpublished), -1)
        if expiry_days := self._aggregator.expiry_days:
            is_current &= self._first_visible_days + expiry_days > day + 1
        indices = np.flatnonzero(is_unpublished | is_current)
        tiles, totals = take_rows(self._tiles, indices), take_rows(self._totals, indices)
        snapshot = {name: np.where(is_unpublished[indices], tiles[name], totals[name]) for name in tiles}
        return snapshot | {"day": np.full(len(indices), day)}


def _get_first_visible_days(schedule: PublicationSchedule, times: np.ndarray) -> np.ndarray:
    return schedule.get_first_visible_day(schedule.get_publication_time(times))
