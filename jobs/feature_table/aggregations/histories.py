"""Each user's last N history entries, as of any cutoff.

An entry has these columns, whose names are stored in `_state/`. Any other column is payload.

    user         the user's hash
    known        the time at which the entry became available, such as the time of the click
    day, time    those of the impression or event that the entry came from
    tie          orders entries with equal `known` and `time`
"""

from collections.abc import Sequence

import numpy as np

from ctr_models.common.ragged import broadcast_group_ends, compute_positions, mark_group_starts
from jobs.feature_table.aggregations.arrays import Arrays, encode_sort_key, take_rows
from jobs.kernels.sorting import compute_sort_order
from schemas.spec import Spec
from schemas.timing import PublicationSchedule, parse_duration
lazy from jobs.kernels.search import count_preceding


def sort_entries(entries: Arrays) -> Arrays:
    """Sort by user and availability."""
    sort_key = encode_sort_key(entries["user"], entries["known"], entries["time"], entries["tie"])
    return take_rows(entries, compute_sort_order(sort_key))


class LastNIndex:
    """`entries` in the order of `sort_entries`. A lookup returns at most `max_length`, none older than `expiry`.

    `pending_numbers` are the outcomes that become available only `attribution_window` after an entry's time.
    """

    def __init__(
        self,
        entries: Arrays,
        max_length: int,
        schedule: PublicationSchedule,
        expiry: int | None,
        pending_numbers: Sequence[str] = (),
        attribution_window: int = 0,
    ) -> None:
        self.entries, self.pending_numbers, self._attribution_window = entries, pending_numbers, attribution_window
        self._max_length, self._schedule, self._expiry = max_length, schedule, expiry

    @classmethod
    def from_spec(cls, spec: Spec, context_name: str, entries: Arrays) -> LastNIndex:
        expiry = parse_duration(spec.history.expiry) if spec.history.expiry else None
        # A click enters the history before its attribution window closes.
        clicks = spec.impressions.clicks if context_name == "clicked" else None
        pending_numbers, window = (spec.context_outcomes, parse_duration(clicks.window)) if clicks else ([], 0)
        return cls(entries, spec.context_lengths[context_name], spec.schedule, expiry, pending_numbers, window)

    def lookup_as_of(self, users: np.ndarray, cutoffs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find each user's entries before the matching cutoff, newest first.

        Returns the length of each list, and the concatenated lists as indices into `entries`.
        """
        expired_times = cutoffs - self._expiry - 1 if self._expiry else np.full(len(users), np.iinfo(np.int64).min)
        starts = count_preceding(self.entries["user"], self.entries["known"], users, expired_times)
        ends = count_preceding(self.entries["user"], self.entries["known"], users, cutoffs - 1)
        lengths = np.minimum(ends - starts, self._max_length)
        return lengths, np.repeat(ends - 1, lengths) - compute_positions(lengths)

    def mark_pending(self, indices: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
        """Return whether the attribution window of each entry at `indices` is still open at the matching cutoff."""
        return self.entries["time"][indices] + self._attribution_window >= cutoffs

    def make_daily_deltas(self, first_day: int) -> Arrays:
        """Return the entries that each day from `first_day` on adds to the state."""
        indices = np.flatnonzero(self.entries["day"] >= first_day)
        indices = indices[compute_sort_order(self.entries["day"][indices])]
        return self._select_visible_after(indices, self.entries["day"][indices])

    def make_snapshot(self, day: int) -> Arrays:
        """Return the minimal state from which lookups after `day` get the same results."""
        entry_count = len(self.entries["day"])
        return self._select_visible_after(np.arange(entry_count), np.full(entry_count, day))

    def _select_visible_after(self, indices: np.ndarray, days: np.ndarray) -> Arrays:
        """Select the entries that a lookup after their day can return. `indices` are grouped by user and `days`."""
        available_at, cutoffs = self.entries["known"][indices], self._schedule.get_day_cutoff(days + 1)
        is_unpublished = available_at >= cutoffs
        group_ends = broadcast_group_ends(mark_group_starts(self.entries["user"][indices], days, is_unpublished))
        newer_entry_counts = group_ends - 1 - np.arange(len(indices))
        is_visible = is_unpublished | (newer_entry_counts < self._max_length)
        if self._expiry:
            is_visible &= available_at >= cutoffs - self._expiry
        return take_rows(self.entries, indices[is_visible]) | {"day": days[is_visible]}
