"""Page-time alignment: every row of a page gets the page's earliest `_at` as its `_time`, across source files.

A page is the rows with one page id and user on one day. It continues after midnight if its first row there follows
within `MAX_PAGE_GAP`. A later occurrence of the same page id is another page.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.ragged import mark_group_starts
from jobs.engines.joins import left_join
from jobs.engines.relation import Relation
from jobs.engines.scans import materialize_rows
from jobs.ingestion.records import PartialDaySummary, SourceFileRecord
from jobs.ingestion.table_plans import TablePlan
from jobs.ingestion.transforms.columns import add_key_hash, compute_days, get_column
from jobs.ingestion.transforms.normalization import set_page_times
from jobs.ingestion.transforms.staging import StagingArea
from schemas.timing import MAX_PAGE_GAP

_ROW_DAY, _PAGE_TIME = "_at_day", "_at_page"
# Identifies the rows of one page id and user on one day.
_PAGE_DAY_KEY = ["_hash", _ROW_DAY]
_AGGREGATES = {"min_at": np.minimum, "max_at": np.maximum, "min_time": np.minimum, "max_time": np.maximum}


def align_page_times(rows: Relation, table_plan: TablePlan, scratch_directory: str) -> Relation:
    """Set `_time` and `_day` of `rows`, which must contain complete pages and no rejected row."""
    pages = materialize_rows(_find_misaligned_pages(rows, table_plan), scratch_directory)
    return _apply_page_times(table_plan, pages, rows) if pages.row_count else rows


def align_stored_page_times(staging: StagingArea, sources: Sequence[SourceFileRecord], changed_days: set[int]) -> None:
    """Rewrite the stored rows whose page time has changed because rows were added or removed on `changed_days`."""
    table_plan = staging.table_plan
    affected_days = changed_days | {day + 1 for day in changed_days}
    input_days = affected_days | {day - 1 for day in changed_days}
    stored_days = {
        summary.day for source in sources for summary in source.days if get_row_days(summary, table_plan) & input_days
    }

    def list_stored_days(tables: Iterator[pa.Table]) -> Iterator[int]:
        for table in tables:
            for name in ("min_time", "max_time"):
                yield from compute_days(table[name], table_plan).unique().to_pylist()

    rows = staging.read_columns(sources, stored_days, [*_get_page_key(table_plan), "_at", "_time"])
    pages = _find_misaligned_pages(rows, table_plan)
    pages = staging.materialize(pages.filter(lambda table: np.isin(table[_ROW_DAY].to_numpy(), list(affected_days))))
    if days_to_rewrite := set(pages.execute(list_stored_days)):
        staging.rewrite_rows(sources, days_to_rewrite, partial(_apply_page_times, table_plan, pages))


def get_row_days(summary: PartialDaySummary, table_plan: TablePlan) -> set[int]:
    """Return the days that the rows' `_at` spans. `summary.day` is the day of their pages, which may be earlier."""
    return set(range(summary.first // table_plan.day_length, summary.last // table_plan.day_length + 1))


def _get_page_key(table_plan: TablePlan) -> list[str]:
    """Return the page column and then the user column, if there is one."""
    return list(dict.fromkeys(filter(None, [table_plan.page_column, table_plan.user_column])))


def _add_page_day_key(table_plan: TablePlan, rows: pa.Table) -> pa.Table:
    return add_key_hash(_get_page_key(table_plan), rows).append_column(_ROW_DAY, compute_days(rows["_at"], table_plan))


def _find_misaligned_pages(rows: Relation, table_plan: TablePlan) -> Relation:
    """Return `_PAGE_DAY_KEY`, `_AGGREGATES` and `_PAGE_TIME` of each page-day that has a row with the wrong `_time`."""
    max_gap = table_plan.day_length if table_plan.is_row_ordered else MAX_PAGE_GAP
    partial_aggregates = rows.map(partial(_preaggregate_page_days, table_plan))
    return partial_aggregates.map_groups(["_hash"], partial(_select_misaligned_pages, max_gap))


def _preaggregate_page_days(table_plan: TablePlan, rows: pa.Table) -> pa.Table:
    """The rows of a page are usually adjacent, so this shrinks the shuffle without a sort."""
    page_ids = get_column(rows, _get_page_key(table_plan)[0])
    rows = _add_page_day_key(table_plan, rows.filter(page_ids.is_valid()) if page_ids.null_count else rows)
    columns = [rows[name] for name in (*_PAGE_DAY_KEY, "_at", "_at", "_time", "_time")]
    return _merge_adjacent_page_days(pa.table(columns, names=[*_PAGE_DAY_KEY, *_AGGREGATES]))


def _merge_adjacent_page_days(page_days: pa.Table) -> pa.Table:
    hashes, days = (page_days[name].to_numpy() for name in _PAGE_DAY_KEY)
    starts = np.flatnonzero(mark_group_starts(hashes) | mark_group_starts(days))
    aggregates = {name: merge.reduceat(page_days[name].to_numpy(), starts) for name, merge in _AGGREGATES.items()}
    return pa.table({"_hash": hashes[starts], _ROW_DAY: days[starts], **aggregates})


def _select_misaligned_pages(max_gap: int, page_days: pa.Table) -> pa.Table:
    order = np.lexsort([page_days[_ROW_DAY].to_numpy(), page_days["_hash"].to_numpy()])
    page_days = _merge_adjacent_page_days(page_days.take(order))
    min_at, max_at, min_time, max_time = (page_days[name].to_numpy() for name in _AGGREGATES)
    has_previous_day = ~mark_group_starts(page_days["_hash"].to_numpy())
    is_continuation = has_previous_day & (min_at - np.roll(max_at, 1) <= max_gap)
    page_times = np.where(is_continuation, np.roll(min_at, 1), min_at)
    is_misaligned = (min_time != page_times) | (max_time != page_times)
    return page_days.append_column(_PAGE_TIME, pa.array(page_times)).filter(is_misaligned)


def _apply_page_times(table_plan: TablePlan, pages: Relation, rows: Relation) -> Relation:
    def update_times(table: pa.Table) -> pa.Table:
        page_times = pc.coalesce(table[_PAGE_TIME], table["_time"])
        return set_page_times(table.drop_columns([*_PAGE_DAY_KEY, _PAGE_TIME]), page_times, table_plan)

    rows = rows.map(partial(_add_page_day_key, table_plan))
    return left_join(rows, pages, _PAGE_DAY_KEY, _PAGE_DAY_KEY, [_PAGE_TIME]).map(update_times)
