"""Checks on written rows: the limit on unreadable rows, and the rejection of days with implausible dates."""

import json
import math
import uuid
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa

from ctr_models.common import files
from ctr_models.common.progress import logger
from jobs.ingestion.history.watermarks import get_current_time
from jobs.ingestion.records import (
    BROKEN_FILE,
    FUTURE_DATE,
    REJECTED_ROWS_DIRECTORY,
    STRAY_DATE,
    UNREADABLE,
    DaySummary,
    IngestionRecord,
    SourceFileRecord,
    TableSnapshot,
    summarize_days,
)
from jobs.ingestion.table_plans import TablePlan
from jobs.ingestion.writer import WriteResult
from schemas.errors import UserError
from schemas.timing import MICROSECONDS_PER_DAY

# Up to this many unreadable rows never fail the check of one file, one day or a file's clicks, however small.
_TOLERATED_ROW_COUNT = 10
# Days that are further apart than this belong to different clusters.
_MAX_GAP_DAYS = 30
# A cluster of days with less than this fraction of a typical day's row count is an outlier.
_MAX_STRAY_FRACTION = 0.1
_MAX_LISTED_ROWS = 100_000


def check_rejected_rows(
    table_plan: TablePlan, sources: Sequence[SourceFileRecord], results: Sequence[WriteResult]
) -> None:
    """Check the `results` of writing `sources`, and log a warning if there are empty files or unreadable rows.

    Raises:
        UserError: If a file is corrupt, or if the fraction of unreadable rows exceeds `max_unreadable` overall, in one
            file, on one day of a file, or among the clicks of a file.
    """
    table_name, limit = table_plan.name, table_plan.table.max_unreadable
    for source in sources:
        if BROKEN_FILE in source.examples:
            raise UserError(f"Cannot read {source.name}: {source.examples[BROKEN_FILE]}. Repair or remove the file.")
    if empty_names := [source.name for source in sources if not (source.row_count or source.set_aside)]:
        logger.warning(f"Table '{table_name}' has {len(empty_names)} file(s) without rows, such as {empty_names[0]}")
    unreadable_counts = [result.set_aside.get(UNREADABLE, 0) for result in results]
    if not (unreadable_count := sum(unreadable_counts)):
        return
    row_count = sum(result.row_count + sum(result.set_aside.values()) for result in results)
    summary = f"{unreadable_count:,} of {row_count:,} rows of table '{table_name}' are unreadable"

    def make_error(source: SourceFileRecord, concentration: str = "") -> UserError:
        return UserError(
            f"{summary}{concentration}. In {source.name}, {source.examples[UNREADABLE]}. Nothing was stored. Correct "
            f"the file or tables.{table_name}, or raise tables.{table_name}.max_unreadable from {limit:g}."
        )

    worst_source = sources[unreadable_counts.index(max(unreadable_counts))]
    if unreadable_count > limit * row_count:
        raise make_error(worst_source)
    for source, result in zip(sources, results, strict=True):
        if concentration := _describe_concentration(result, limit):
            raise make_error(source, concentration)
    logger.warning("%s, and were rejected. In %s, %s", summary, worst_source.name, worst_source.examples[UNREADABLE])


def _describe_concentration(result: WriteResult, max_unreadable: float) -> str | None:
    """Describe the subset of a file's rows that exceeds `max_unreadable` by three standard deviations, if any."""
    stored_counts: Counter[int | None] = Counter()
    for file in result.files:
        stored_counts[file.day] += file.rows
    # If no stored row is a click, the rows with an unreadable label are assumed to be the clicks.
    lost_click_count = result.unreadable_click_count + (0 if result.click_count else result.unreadable_label_count)
    subsets = [
        ("of one file", result.set_aside.get(UNREADABLE, 0), result.row_count),
        *(("of one day", count, stored_counts[day]) for day, count in result.unreadable_counts_by_day.items()),
        ("clicks of one file", lost_click_count, result.click_count),
    ]
    for description, unreadable_count, stored_count in subsets:
        allowed_count = max_unreadable * (unreadable_count + stored_count)
        if unreadable_count > max(_TOLERATED_ROW_COUNT, allowed_count + 3 * math.sqrt(allowed_count)):
            return f", among them {unreadable_count:,} of the {unreadable_count + stored_count:,} {description}"
    return None


def update_rejected_days(staged: TableSnapshot, version_directory: str, accepted_days: Collection[int]) -> None:
    """Set `rejected_days` in the record of an uncommitted version, and list their rows in a file of rejected rows."""
    record = staged.record
    days, previous_rejected_days = summarize_days(record.sources.values()), record.rejected_days
    record.rejected_days = find_rejected_days(days, accepted_days)
    record.rejected_days_file = None
    if record.rejected_days:
        record.rejected_days_file = f"{REJECTED_ROWS_DIRECTORY}/{version_directory}/{uuid.uuid4().hex}.parquet"
        files.write_parquet(f"{staged.path}/{record.rejected_days_file}", _read_rejected_days(staged.path, record))
    if row_count := sum(days[day].row_count for day in record.rejected_days.keys() - previous_rejected_days.keys()):
        logger.warning("Table '%s': rejected %d rows dated in the future or far from the rest", staged.name, row_count)


def find_rejected_days(days: Mapping[int, DaySummary], accepted_days: Collection[int]) -> dict[int, str]:
    """Return the rejection reason of each day that is in the future, or that is small and far from all other days.

    A cluster with one of the `accepted_days`, which an earlier version of the table contained, is not rejected.
    """
    # Tomorrow is accepted, because local times may have been parsed as UTC.
    rejected_days = {day: FUTURE_DATE for day in days if day > get_current_time() // MICROSECONDS_PER_DAY + 1}
    past_days = np.array([day for day in days if day not in rejected_days])
    if not len(past_days):
        return rejected_days
    row_counts = np.array([days[day].row_count for day in past_days])
    typical_count = np.quantile(row_counts, 0.5, weights=row_counts, method="inverted_cdf")
    clusters = np.split(past_days, np.flatnonzero(np.diff(past_days) > _MAX_GAP_DAYS) + 1)
    for cluster, next_cluster in zip(clusters, [*clusters[1:], None], strict=True):
        row_count = sum(days[day].row_count for day in cluster)
        # A placeholder date such as 1970-01-01 may have more rows than a real day.
        is_placeholder = len(cluster) == 1 and next_cluster is not None and next_cluster[0] - cluster[0] > 365
        min_row_count = _MAX_STRAY_FRACTION * (row_counts.sum() if is_placeholder else typical_count)
        if row_count < min_row_count and not any(day in accepted_days for day in cluster):
            rejected_days |= dict.fromkeys(cluster.tolist(), STRAY_DATE)
    return rejected_days


def _read_rejected_days(table_path: str, record: IngestionRecord) -> pa.Table:
    """Return up to `_MAX_LISTED_ROWS` rows of `record.rejected_days`, in the format of rejected rows."""
    details = {
        FUTURE_DATE: "its time is in the future",
        STRAY_DATE: f"its time is over {_MAX_GAP_DAYS} days from the rest of the table",
    }
    rows: list[dict[str, str]] = []
    for source in record.sources.values():
        for file in source.files:
            if file.day not in record.rejected_days or len(rows) >= _MAX_LISTED_ROWS:
                continue
            reason = record.rejected_days[file.day]
            batch = next(files.open_parquet(f"{table_path}/{file.path}").iter_batches(_MAX_LISTED_ROWS - len(rows)))
            # An implausible time may be outside the range of Python's datetime.
            columns = [values.cast(pa.string()) if pa.types.is_timestamp(values.type) else values for values in batch]
            rows += [
                {"file": source.name, "text": json.dumps(row, default=str), "reason": reason, "detail": details[reason]}
                for row in pa.table(columns, batch.schema.names).to_pylist()
            ]
    return pa.Table.from_pylist(rows)
