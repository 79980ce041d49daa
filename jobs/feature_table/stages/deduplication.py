"""The DEDUPLICATE stage, partitioned by impression key: find duplicates that belong to another user or day.

Duplicates with the same partition key and day reach one partition of PREPARE, where `sorting` compares their features.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import to_int64
from ctr_models.common.ragged import broadcast_group_starts, mark_group_starts
from jobs.engines.job import ShuffleBlock, scatter_rows
from jobs.feature_table.aggregations.arrays import (
    Arrays,
    concatenate_rows,
    encode_sort_key,
    get_partition_ids,
    take_rows,
)
from jobs.feature_table.columns import EVENT_TIME, IMPRESSION_CONTENT, IMPRESSION_KEY, PARTITION_KEY
from jobs.feature_table.identity import has_surrogate_key
from jobs.feature_table.stages.context import BatchContext
from jobs.feature_table.stages.messages import (
    LOGGED_IMPRESSIONS,
    DayKeyCounts,
    DiscardTopic,
    PreviousKeysTopic,
    Stage,
    StageInput,
    StageOutput,
    Topic,
)
from schemas.manifest import DAY_COLUMN
from schemas.timing import MICROSECONDS_PER_SECOND

# The reasons to discard the rows with a given key, day and partition key.
NOT_DISCARDED = -1
CONFLICT = 0  # An earlier row of the day has the same key and another partition key.
_RETRY = 1  # The previous day has the same key and content, at most `_RETRY_WINDOW` earlier.
_REPEAT = 2  # The same, but longer ago. It applies only on days whose keys do not restart.
_RETRY_WINDOW = 3_600 * MICROSECONDS_PER_SECOND

_KEY_COLUMNS = {
    "key": IMPRESSION_KEY,
    "content": IMPRESSION_CONTENT,
    "day": DAY_COLUMN,
    "time": EVENT_TIME,
    "partition_key": PARTITION_KEY,
}
_DISCARD_KEY = ("key", "day", "partition_key")


def partition_by_key(context: BatchContext, topic: Topic, rows: pa.Table) -> Iterator[ShuffleBlock]:
    keys = rows.select([name for name in _KEY_COLUMNS.values() if name in rows.column_names])
    partition_ids = get_partition_ids(to_int64(keys[IMPRESSION_KEY]), context.partition_count)
    return scatter_rows(Stage.DEDUPLICATE, partition_ids, topic, keys)


def find_duplicates(context: BatchContext, partition: int, inputs: StageInput) -> Iterator[StageOutput]:
    """Send PREPARE the rows to discard, and the driver how many keys recur from the previous day."""
    tables = [inputs[topic] for topic in (PreviousKeysTopic(), LOGGED_IMPRESSIONS) if topic in inputs]
    if not tables:
        return
    rows = concatenate_rows([_read_keys(table) for table in tables])
    row_counts = _count_by_day(rows["day"])
    sorted_keys = np.sort(rows["key"])
    repeated_keys = sorted_keys[~mark_group_starts(sorted_keys)]
    rows = take_rows(rows, np.flatnonzero(np.isin(rows["key"], repeated_keys)))
    rows = take_rows(rows, np.lexsort([rows[name] for name in ("content", "partition_key", "time", "day", "key")]))
    is_first = mark_group_starts(rows["key"], rows["day"])
    first_indices = broadcast_group_starts(is_first)

    is_recurring, _ = _match_previous_day(rows, ["key"])
    is_repeat, previous_times = _match_previous_day(rows, ["key", "content"])
    is_retry = is_repeat & (rows["time"] - previous_times <= _RETRY_WINDOW) & context.spec.schedule.has_timestamps
    recurring_counts = _count_by_day(rows["day"][is_first & is_recurring])
    repeat_counts = _count_by_day(rows["day"][is_first & is_repeat])
    for day, row_count in row_counts.items():
        yield DayKeyCounts(day, row_count, recurring_counts[day], repeat_counts[day])

    is_conflict = rows["partition_key"] != rows["partition_key"][first_indices]
    conditions = [is_conflict, is_retry[first_indices], is_repeat[first_indices]]
    reasons = np.select(conditions, [CONFLICT, _RETRY, _REPEAT], NOT_DISCARDED)
    indices = np.flatnonzero((reasons != NOT_DISCARDED) & (rows["day"] >= context.days[0]))
    discards = {name: rows[name][indices] for name in _DISCARD_KEY} | {"reason": reasons[indices]}
    partition_ids = get_partition_ids(discards["partition_key"], context.partition_count)
    yield from scatter_rows(Stage.PREPARE, partition_ids, DiscardTopic(), pa.table(discards))


def _read_keys(table: pa.Table) -> Arrays:
    """The previous day's rows have no partition key, because they are never discarded. It is read as 0."""
    return {
        name: to_int64(table[column]) if column in table.column_names else np.zeros(len(table), np.int64)
        for name, column in _KEY_COLUMNS.items()
    }


def _match_previous_day(rows: Arrays, column_names: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each row equals a row of the previous day in `column_names`, and the latest such row's time."""
    order = np.lexsort([rows["time"], rows["day"], *(rows[name] for name in column_names)])
    columns, days = [rows[name][order] for name in column_names], rows["day"][order]
    day_starts = broadcast_group_starts(mark_group_starts(*columns, days))
    has_match, match_times = np.empty(len(order), bool), np.empty(len(order), np.int64)
    has_match[order] = ~mark_group_starts(*columns)[day_starts] & (days[day_starts - 1] == days - 1)
    match_times[order] = rows["time"][order][day_starts - 1]
    return has_match, match_times


def _count_by_day(days: np.ndarray) -> Counter[int]:
    distinct_days, counts = np.unique(days, return_counts=True)
    return Counter(dict(zip(distinct_days.tolist(), counts.tolist(), strict=True)))


def find_days_without_restart(context: BatchContext, key_counts: Iterable[DayKeyCounts]) -> list[int]:
    """Return the days whose keys continue the previous day's sequence. Runs on the driver.

    On such a day few keys recur, and most of those that do also repeat their content.
    """
    if not has_surrogate_key(context.spec):
        return []
    row_counts, recurring_counts, repeat_counts = Counter[int](), Counter[int](), Counter[int]()
    for counts in key_counts:
        row_counts[counts.day] += counts.row_count
        recurring_counts[counts.day] += counts.recurring_key_count
        repeat_counts[counts.day] += counts.repeat_count
    return [
        day
        for day in context.days
        if recurring_counts[day] < min(row_counts[day], row_counts[day - 1]) / 2
        and repeat_counts[day] > recurring_counts[day] / 2
    ]


def get_discard_reasons(rows: pa.Table, discard_table: pa.Table | None, days_without_restart: list[int]) -> np.ndarray:
    """Return the reason to discard each of a PREPARE partition's `rows`, or `NOT_DISCARDED`."""
    reasons = np.full(len(rows), NOT_DISCARDED)
    if discard_table is None:
        return reasons
    discards = {name: to_int64(discard_table[name]) for name in discard_table.column_names}
    is_applicable = (discards["reason"] != _REPEAT) | np.isin(discards["day"], days_without_restart)
    discards = take_rows(discards, np.flatnonzero(is_applicable))
    candidates = np.flatnonzero(np.isin(to_int64(rows[IMPRESSION_KEY]), discards["key"]))
    # Join the candidates with the discards by giving equal keys the same dense id.
    columns = (np.append(discards[name], to_int64(rows[_KEY_COLUMNS[name]])[candidates]) for name in _DISCARD_KEY)
    distinct_keys, key_ids = np.unique(encode_sort_key(*columns), return_inverse=True)
    discard_ids, candidate_ids = np.split(key_ids, [len(discards["key"])])
    reason_by_id = np.full(len(distinct_keys), NOT_DISCARDED)
    reason_by_id[discard_ids] = discards["reason"]
    reasons[candidates] = reason_by_id[candidate_ids]
    return reasons
