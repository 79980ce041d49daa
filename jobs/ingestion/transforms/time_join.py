"""Updating the times of a main table's stored rows when its time table changes."""

from collections.abc import Sequence

import pyarrow as pa

from jobs.engines.joins import left_join
from jobs.ingestion.records import NO_TIME, IngestionRecord, SourceFileRecord, TableSnapshot
from jobs.ingestion.transforms.columns import TIME_COLUMNS, count_rows_by_key
from jobs.ingestion.transforms.normalization import assign_times
from jobs.ingestion.transforms.pages import get_row_days
from jobs.ingestion.transforms.snapshots import read_ingested_table
from jobs.ingestion.transforms.staging import StagingArea
from jobs.kernels.hashing import hash_key_columns


def get_time_digests(time_table: TableSnapshot | None) -> dict[int, str]:
    return {day: summary.digest for day, summary in time_table.days.items()} if time_table else {}


def find_changed_days(record: IngestionRecord, time_table: TableSnapshot | None) -> set[int]:
    """Return the days of `time_table` that have changed since the main table's `record` was written."""
    return {day for day, _ in record.time_digests.items() ^ get_time_digests(time_table).items()}


def update_joined_times(
    staging: StagingArea,
    time_table: TableSnapshot | None,
    changed_days: set[int],
    old_sources: Sequence[SourceFileRecord],
    new_sources: Sequence[SourceFileRecord],
) -> set[int]:
    """Repeat the time join for the rows whose time may have changed or arrived.

    `new_sources` were joined with only the `changed_days` of `time_table`, so that the cost of a daily ingestion does
    not grow with the history. Their unmatched rows are looked up in the other days here.

    Returns:
        The days of `time_table` that were joined again.
    """
    if time_table is None:
        return set()
    table_plan = staging.table_plan
    matches = _find_late_join_matches(staging, old_sources, time_table, changed_days)
    matches += _find_late_join_matches(staging, new_sources, time_table, time_table.days.keys() - changed_days)
    summaries = [summary for source in old_sources for summary in source.days]
    stale_days = {summary.day for summary in summaries if get_row_days(summary, table_plan) & changed_days}
    stale_sources = [source for source in old_sources if source.stored_days & stale_days]
    matched_sources = [source for source, _ in matches]
    sources = list({source.id: source for source in [*stale_sources, *matched_sources]}.values())
    if not sources:
        return set()
    time_days = changed_days | stale_days | {day + 1 for day in stale_days} | {day for _, day in matches}
    rows = staging.read_rows(sources, stale_days).union(staging.read_rejected_rows(sources))
    rows = rows.map(lambda table: table.drop_columns(TIME_COLUMNS))
    for source in sources:
        source.drop_rows(stale_days)
        source.drop_rejected_rows()
    staging.write_rows(assign_times(rows, table_plan, time_table, time_days), sources)
    return time_days


def _find_late_join_matches(
    staging: StagingArea, sources: Sequence[SourceFileRecord], time_table: TableSnapshot, days: set[int]
) -> list[tuple[SourceFileRecord, int]]:
    """Return each (source, day) where a `NO_TIME` row of the source has a match in `time_table` on one of `days`."""
    time_join = staging.table_plan.time_join
    untimed_sources = [source for source in sources if NO_TIME in source.set_aside]
    if not (untimed_sources and days & time_table.days.keys() and time_join):
        return []
    key = time_join.table_plan.unique_key

    def hash_time_keys(rows: pa.Table) -> pa.Table:
        return pa.table({"key": hash_key_columns(rows.select(key).columns), "_day": rows["_day"]})

    time_keys = read_ingested_table(time_table, days, [*key, "_day"]).map(hash_time_keys)
    rows = left_join(staging.read_untimed_keys(untimed_sources), time_keys, ["key"], ["key"], ["_day"])
    matches = count_rows_by_key(rows, ["_source", "_day"])
    return [(untimed_sources[index], day) for index, day in matches if day is not None]
