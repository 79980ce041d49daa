"""Removing the stored rows that a new delivery replaces. Only this and a retraction remove rows from a table."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from ctr_models.common.progress import logger
from jobs.engines.joins import anti_join, semi_join
from jobs.engines.relation import Relation
from jobs.ingestion.discovery import get_delivery_path
from jobs.ingestion.history.deliveries import DeliveryPlan
from jobs.ingestion.history.watermarks import read_sorted_times
from jobs.ingestion.records import DaySummary, SourceFileRecord, summarize_days
from jobs.ingestion.transforms.columns import add_key_hash, count_rows_by_key
from jobs.ingestion.transforms.staging import StagingArea
from jobs.ingestion.transforms.unique_keys import has_disjoint_key_ranges
from schemas.timing import MICROSECONDS_PER_DAY

# A file's main days have at least this fraction of the rows of its largest day. Its other days have only late rows.
_MIN_MAIN_DAY_FRACTION = 0.1
# New content covers a day if it has at least this fraction of the old row count within the old rows' time span.
_MIN_COVER_FRACTION = 0.25
# A fraction of a time span. Two exports of one period need not start and end on the same row.
_TIME_TOLERANCE = 0.05
# A file at another path redelivers a day if at least this fraction of the smaller side's rows is on both sides.
_MIN_REPEAT_FRACTION = 0.9
# With more rows per distinct value than this, the table has so few distinct rows that they repeat by chance.
_MAX_MULTIPLICITY = 1.1

type Sources = Sequence[SourceFileRecord]


def remove_replaced_rows(staging: StagingArea, plan: DeliveryPlan, old_sources: Sources, new_sources: Sources) -> bool:
    """Remove the rows of `old_sources` that `new_sources` replace. Returns whether any row was removed."""
    table_plan, present_ids = staging.table_plan, plan.record.present_ids
    old_sources = [source for source in old_sources if source.row_count or source.set_aside]
    new_sources = [source for source in new_sources if source.row_count]
    initial_row_counts = {source.id: source.row_count for source in old_sources}
    initial_days = {source.id: source.stored_days for source in old_sources}
    # An absent source is one whose raw file was deleted or overwritten.
    absent_sources = [source for source in old_sources if source.id not in present_ids or plan.is_overwritten(source)]
    for source in absent_sources:
        if plan.is_obsolete(source, table_plan):
            source.drop_all_rows()
    if table_plan.is_partitioned and not table_plan.is_row_ordered:
        _remove_redelivered_days(staging, old_sources, absent_sources, new_sources)
    if table_plan.unique_key and not has_disjoint_key_ranges(new_sources, absent_sources):
        _remove_redelivered_keys(staging, [source for source in absent_sources if source.row_count], new_sources)

    changed_sources = [source for source in old_sources if source.row_count < initial_row_counts[source.id]]
    for source in changed_sources:
        removed_count = initial_row_counts[source.id] - source.row_count
        logger.info("Table '%s': new content replaces %d rows of %s", table_plan.name, removed_count, source.name)
        source.was_replaced = True
        if table_plan.is_partitioned and not table_plan.is_row_ordered:
            source.replaced_days = sorted({*source.replaced_days, *(initial_days[source.id] - source.stored_days)})
    for source in old_sources:
        if not source.row_count and (source.was_replaced or plan.is_overwritten(source)):
            source.drop_rejected_rows()
    return bool(changed_sources)


def _remove_redelivered_days(
    staging: StagingArea, old_sources: Sources, absent_sources: Sources, new_sources: Sources
) -> None:
    """Remove the days that new content at the same path covers, and the rows that new content repeats."""
    _drop_identical_days(new_sources)
    successors_by_path: dict[str | None, list[SourceFileRecord]] = {}
    for source in new_sources:
        successors_by_path.setdefault(_get_delivery_path(source), []).append(source)
    for path, successors in successors_by_path.items():
        predecessors = [source for source in absent_sources if _get_delivery_path(source) == path]
        for source in predecessors:
            source.drop_rows(_find_covered_days(staging.table_path, source, successors))
        if not staging.table_plan.unique_key:
            _remove_repeated_rows(staging, predecessors, successors, same_path=True)
    if not staging.table_plan.unique_key:
        _remove_repeated_rows(staging, old_sources, new_sources, same_path=False)


def _get_delivery_path(source: SourceFileRecord) -> str | None:
    """Return the path of `source`. All Delta files count as one path, None, because a rewrite renames them."""
    return None if source.in_delta else get_delivery_path(source.name)


def _drop_identical_days(new_sources: Sources) -> None:
    """If several new files have identical rows for a day, as one export in two formats does, keep the first."""
    seen_summaries: set[DaySummary] = set()
    for source in new_sources:
        if not source.in_delta:
            days = summarize_days([source])
            identical_days = {day for day, summary in days.items() if summary in seen_summaries}
            source.replaced_days = sorted({*source.replaced_days, *identical_days})
            source.drop_rows(identical_days)
            seen_summaries.update(days.values())


def _find_covered_days(table_path: str, old_source: SourceFileRecord, new_sources: Sources) -> set[int]:
    """Return the days of `old_source` that `new_sources` redeliver completely.

    A correction covers every day that it has rows on. Content that extends into a later period, as a file that is
    overwritten daily does, does not cover a day on which it has only late rows or only the later hours.
    """
    old_days, new_days = summarize_days([old_source]), summarize_days(new_sources)
    if not (common_days := old_days.keys() & new_days.keys()):
        return set()
    old_main_days, new_main_days = _find_main_days(old_days), _find_main_days(new_days)
    old_start, old_end = old_days[min(old_main_days)].min_time, old_days[max(old_main_days)].max_time
    tolerance = _TIME_TOLERANCE * min(MICROSECONDS_PER_DAY, old_end - old_start)
    is_correction = not old_source.in_delta and new_days[max(new_main_days)].max_time <= old_end + tolerance

    def is_covered(day: int) -> bool:
        if old_days[day] == new_days[day] or (is_correction and (day in new_main_days or day not in old_main_days)):
            return True
        old_times, new_times = (
            read_sorted_times(table_path, (file for source in sources for file in source.files if file.day == day))
            for sources in ([old_source], new_sources)
        )
        return day in old_main_days and _is_same_period(old_times, new_times)

    return set(filter(is_covered, common_days))


def _find_main_days(days: Mapping[int, DaySummary]) -> list[int]:
    min_row_count = _MIN_MAIN_DAY_FRACTION * max(summary.row_count for summary in days.values())
    return [day for day, summary in days.items() if summary.row_count >= min_row_count]


def _is_same_period(old_times: np.ndarray, new_times: np.ndarray) -> bool:
    """Return whether the sorted `new_times` start with the sorted `old_times` and overlap enough of them."""
    start_delay = new_times[0] - old_times[0]
    # A sliding window or a retention DELETE removes the first rows and leaves the others unchanged.
    is_suffix = start_delay > 0 and np.isin(old_times[old_times >= new_times[0]], new_times).all()
    overlap_count = np.count_nonzero(new_times <= old_times[-1])
    has_same_start = start_delay <= _TIME_TOLERANCE * (old_times[-1] - old_times[0])
    return bool(has_same_start and not is_suffix and overlap_count >= _MIN_COVER_FRACTION * len(old_times))


def _remove_repeated_rows(staging: StagingArea, old_sources: Sources, new_sources: Sources, same_path: bool) -> None:
    """Remove the old rows that equal a new row. At another path, `_MIN_REPEAT_FRACTION` of a day must repeat."""
    identity_columns, new_days = staging.table_plan.get_identity_columns(same_path), summarize_days(new_sources)

    def may_repeat(day: int, old_summary: DaySummary) -> bool:
        if (new_summary := new_days.get(day)) is None:
            return False
        times_overlap = old_summary.min_time <= new_summary.max_time and new_summary.min_time <= old_summary.max_time
        return times_overlap or "_at" not in identity_columns

    old_days_by_source = [summarize_days([source]) for source in old_sources]
    candidate_days = {day for days in old_days_by_source for day, summary in days.items() if may_repeat(day, summary)}
    if not candidate_days:
        return
    new_hashes = staging.read_key_hashes(new_sources, identity_columns, candidate_days)
    old_hashes = staging.read_key_hashes(old_sources, identity_columns, candidate_days)
    repeated_rows = staging.materialize(semi_join(old_hashes, new_hashes, ["_hash"]))
    distinct_rows = repeated_rows.map_groups(["_hash"], _drop_duplicate_rows)
    distinct_counts = count_rows_by_key(distinct_rows, ["_source", "_day"])
    days_to_rewrite: dict[int, set[int]] = {}
    for (source_index, day), repeated_count in count_rows_by_key(repeated_rows, ["_source", "_day"]).items():
        old_row_count = old_days_by_source[source_index][day].row_count
        min_count = 0 if same_path else _MIN_REPEAT_FRACTION * min(old_row_count, new_days[day].row_count)
        if min_count <= repeated_count <= _MAX_MULTIPLICITY * distinct_counts[source_index, day] + 1:
            if repeated_count == old_row_count:
                old_sources[source_index].drop_rows([day])
            else:
                days_to_rewrite.setdefault(source_index, set()).add(day)
    for source_index, days in days_to_rewrite.items():
        staging.rewrite_rows([old_sources[source_index]], days, partial(_exclude_keys, identity_columns, repeated_rows))


def _drop_duplicate_rows(rows: pa.Table) -> pa.Table:
    return rows.group_by(rows.column_names, use_threads=False).aggregate([])


def _exclude_keys(key: Sequence[str], key_hashes: Relation, rows: Relation) -> Relation:
    return anti_join(rows.map(partial(add_key_hash, key)), key_hashes, ["_hash"])


def _remove_redelivered_keys(staging: StagingArea, absent_sources: Sources, new_sources: Sources) -> None:
    """In a joined table, remove the rows of `absent_sources` whose keys occur in `new_sources`."""
    if not absent_sources:
        return
    key = staging.table_plan.unique_key
    old_hashes, new_hashes = staging.read_key_hashes(absent_sources, key), staging.read_key_hashes(new_sources, key)
    replaced_counts = count_rows_by_key(semi_join(old_hashes, new_hashes, ["_hash"]), ["_source"])
    sources_to_rewrite = []
    for (source_index,), replaced_count in replaced_counts.items():
        if replaced_count == absent_sources[source_index].row_count:
            absent_sources[source_index].drop_rows()
        else:
            sources_to_rewrite.append(absent_sources[source_index])
    if sources_to_rewrite:
        staging.rewrite_rows(sources_to_rewrite, None, partial(_exclude_keys, key, new_hashes))
