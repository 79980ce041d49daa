"""Determines how recent a feature table's history is, from the watermarks of its input tables."""

from collections.abc import Collection, Mapping, Sequence

from schemas.spec import Spec
from schemas.timing import MICROSECONDS_PER_DAY, PublicationSchedule, format_timestamp
lazy from jobs.feature_table.catalog import BuildRecord
lazy from jobs.ingestion.history.watermarks import get_history_end
lazy from jobs.ingestion.records import TableSnapshot


def find_history_end(spec: Spec, tables: Mapping[str, TableSnapshot], last_day: int) -> int | None:
    """Return the time before which the days up to `last_day` have all impressions and clicks, if the log has times."""
    if not spec.schedule.has_timestamps:
        return None
    table_ends = [
        get_history_end(tables[config.table]) for config in (spec.impressions, spec.impressions.clicks) if config
    ]
    return min([(last_day + 1) * MICROSECONDS_PER_DAY, *(end for end in table_ends if end is not None)])


class HistoryFreshness:
    """The history that retrieval can use, from the feature table `record` and the ingested `tables`.

    Args:
        columns: Those that the model reads, by default all. Only their history is replayed and checked.

    Attributes:
        schedules: Those of `columns`, or `history.refresh` if none reads history.
        first_open_day: The first day that may be incomplete in the feature table's state.
        readable_days: The logged days that retrieval may replay, in ascending order.
    """

    def __init__(
        self,
        spec: Spec,
        record: BuildRecord,
        tables: Mapping[str, TableSnapshot],
        columns: Collection[str] | None = None,
    ) -> None:
        self._spec, self._tables = spec, tables
        self.schedules = spec.find_schedules(columns) or [spec.schedule]
        self._built_history_end = record.history_end or find_history_end(spec, tables, record.last_day)
        self.first_open_day = record.last_day + 1
        if self._built_history_end is not None:
            self.first_open_day = min(self.first_open_day, self._built_history_end // MICROSECONDS_PER_DAY)
        # If history is published within a day, the current day is read from the ingested tables.
        self._is_intraday = spec.schedule.has_timestamps and any(
            schedule.refresh_interval % MICROSECONDS_PER_DAY for schedule in self.schedules
        )
        self._last_readable_day = min(record.last_day, self.first_open_day) + 1
        open_days = [self.first_open_day, self._last_readable_day] if self._is_intraday else []
        self.readable_days = sorted({*record.days, *open_days})

    @property
    def history_end(self) -> int | None:
        """The latest cutoff whose history is complete, or None if the log has no times."""
        if self._built_history_end is None or not self._is_intraday:
            return self._built_history_end
        impressions_end = get_history_end(self._tables[self._spec.impressions.table]) or self._built_history_end
        readable_end = (self._last_readable_day + 1) * MICROSECONDS_PER_DAY
        return min(readable_end, *(schedule.get_publication_time(impressions_end - 1) for schedule in self.schedules))


def describe_staleness(schedules: Sequence[PublicationSchedule], history_end: int | None, row_time: int) -> str | None:
    """Return a message if `history_end` is before a cutoff of a row at `row_time`, and None otherwise."""
    required_end = max((schedule.get_cutoff(row_time) for schedule in schedules), default=None)
    if history_end is None or required_end is None or required_end <= history_end:
        return None
    return (
        f"The history is stale: it ends at {format_timestamp(history_end)}, and with the spec's `refresh` these "
        f"rows need it up to {format_timestamp(required_end)}."
    )
