"""Decides which days to build, how to batch them, and how many partitions a batch needs."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from jobs.engines import relation
from jobs.feature_table.attribution import (
    ClickCoverage,
    find_click_coverage,
    get_attribution_days,
    get_attribution_window,
)
from jobs.feature_table.catalog import BuildRecord, DayBuildRecord
from jobs.ingestion.records import TableSnapshot
from schemas.base import compute_config_hash
from schemas.errors import UserError
from schemas.spec import Spec

MAX_DAYS = 20_000
# This many rows of state cost as much as one input row.
_STATE_ROWS_PER_INPUT_ROW = 10
_PARTITIONS_PER_BATCH = 64
# A vector of 768 dimensions takes about as much memory as this many rows without one.
_ROWS_PER_VECTOR = 8


def plan_days(
    spec: Spec, tables: Mapping[str, TableSnapshot], last_day: int | None, unlabelled_days: Collection[int]
) -> dict[int, DayBuildRecord]:
    """Return a record with the current input fingerprint for each day up to `last_day` that has rows.

    Snapshots are not assigned yet. Raises UserError if there are more than `MAX_DAYS` days.
    """
    impressions = spec.impressions
    fact_tables = [config.table for config in (impressions, impressions.clicks, *spec.events.values()) if config]
    days = sorted({day for name in fact_tables for day in tables[name].days if last_day is None or day <= last_day})
    if len(days) > MAX_DAYS:
        hint = "Check its timestamps." if spec.schedule.has_timestamps else "Increase history.refresh."
        raise UserError(f"The log spans {len(days):,} days or blocks of rows, and the limit is {MAX_DAYS:,}. {hint}")

    # Fingerprints are stored, so a change to the structure of these inputs makes every existing table stale.
    inputs_by_day: dict[int, list[object]] = defaultdict(list)
    for name in sorted({*spec.tables_by_alias.values(), *fact_tables}):
        for day, summary in tables[name].days.items():
            # A dimension row that becomes valid on a day without rows first affects the next day with rows.
            if (index := bisect_left(days, day)) < len(days):
                inputs_by_day[days[index]].append((name, day, summary.digest))
    if impressions.clicks and days:
        clicks, window = tables[impressions.clicks.table].days, get_attribution_window(spec)
        coverage = find_click_coverage(spec, tables, days[-1])
        full_coverage = ClickCoverage((days[-1] + 1) * spec.schedule.day_length, [])
        for day in days:
            later_days = range(day + 1, min(day + get_attribution_days(spec), days[-1]) + 1)
            inputs_by_day[day].append([clicks[later].digest if later in clicks else None for later in later_days])
            day_coverage = coverage.restrict_to_day(day, window)
            if day_coverage != full_coverage.restrict_to_day(day, window):
                inputs_by_day[day].append(day_coverage)

    main_days = tables[impressions.table].days
    return {
        day: DayBuildRecord(
            fingerprint=compute_config_hash([inputs_by_day[day], day in unlabelled_days]),
            delivery=main_days[day].digest if day in main_days else "",
            versions={},
        )
        for day in days
    }


def find_first_stale_day(
    built_days: Mapping[int, DayBuildRecord], planned_days: Mapping[int, DayBuildRecord]
) -> int | None:
    """Return the first day that was added or removed, or whose fingerprint has changed."""
    built = {(day, record.fingerprint) for day, record in built_days.items()}
    planned = {(day, record.fingerprint) for day, record in planned_days.items()}
    return min((day for day, _ in built ^ planned), default=None)


def find_first_damaged_day(record: BuildRecord, existing_paths: Collection[str]) -> int | None:
    """Return the day from which a rebuild restores every file of `record` that is not in `existing_paths`."""
    days = [file.day for file in record.files if file.path not in existing_paths]
    days += [
        file.last_day if file.snapshot else file.first_day for file in record.state if file.path not in existing_paths
    ]
    days += [min(record.days) for file in record.items if file.path not in existing_paths]
    return min(days, default=None)


def count_input_rows(spec: Spec, tables: Mapping[str, TableSnapshot], days: Sequence[int]) -> int:
    """Count the impressions and events of `days`."""
    names = [spec.impressions.table, *(events.table for events in spec.events.values())]
    return sum(tables[name].days[day].row_count for name in names for day in days if day in tables[name].days)


def plan_day_batches(
    spec: Spec, tables: Mapping[str, TableSnapshot], days: Mapping[int, DayBuildRecord], core_count: int
) -> Iterator[list[int]]:
    """Split `days` into consecutive batches that share their dimension snapshots and have a bounded row count."""

    def get_snapshots(day: int) -> tuple[dict[str, int], dict[str, str]]:
        return days[day].versions, days[day].snapshot_tables

    max_row_count = relation.MAX_PARTITION_ROWS * max(_PARTITIONS_PER_BATCH, 2 * core_count)
    batch: list[int] = []
    batch_row_count = 0
    for day in sorted(days):
        row_count = count_input_rows(spec, tables, [day])
        if batch and (get_snapshots(day) != get_snapshots(batch[0]) or batch_row_count + row_count > max_row_count):
            yield batch
            batch, batch_row_count = [], 0
        batch.append(day)
        batch_row_count += row_count
    if batch:
        yield batch


def get_row_cost(spec: Spec) -> int:
    """Return how many rows one row counts as when partitions are sized."""
    return 1 + _ROWS_PER_VECTOR * sum(column.kind == "vector" for column in spec.columns)


def choose_partition_count(row_count: int, state_row_count: int, core_count: int) -> int:
    return relation.choose_partition_count(row_count + state_row_count // _STATE_ROWS_PER_INPUT_ROW, core_count)
