"""Checks the miss rate of joins: the fraction of impressions that have no match in a joined table."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import median

from jobs.feature_table.catalog import BuildRecord, JoinCounts
from jobs.feature_table.checks.significance import ROWS_PER_OBSERVATION, is_rate_above
from jobs.feature_table.stages.messages import DayRowCounts
from schemas.errors import UserError
from schemas.impressions import JoinConfig
from schemas.spec import Spec
from schemas.timing import to_epoch_day

# With fewer rows, a high miss rate may be due to chance.
_MIN_ROW_COUNT = 100
_MAX_MISS_RATE = 0.5
_FAILED_DAY_MISS_RATE = 0.95
_MAX_MISS_RATE_INCREASE = 0.15
_BASELINE_DAY_COUNT = 7
# All the rows of one new user or page miss together.
_ROWS_PER_USER = 10

JoinCountsByDay = Mapping[int, dict[str, JoinCounts]]


class DayJoinError(UserError):
    """A join misses for nearly all rows of a day, although earlier days of the same build match."""

    def __init__(self, spec: Spec, join: JoinConfig, day: int, counts: JoinCounts) -> None:
        self.join, self.day, self.miss_description = join, day, describe_misses(spec, join, counts)
        super().__init__(
            f"impressions.join ({join.name}): on {spec.schedule.format_day(day)}, {self.miss_description}. "
            "Correct that day or that table, list the day in `exclude.days`, or set `may_miss: true` on the join."
        )


def sum_join_counts(task_results: Iterable[DayRowCounts]) -> JoinCountsByDay:
    """Sum the tasks' counts by day and join alias."""
    totals: dict[int, dict[str, JoinCounts]] = defaultdict(dict)
    for result in task_results:
        for alias, miss_count in result.miss_counts.items():
            counts = totals[result.day].setdefault(alias, JoinCounts())
            counts.row_count += result.prediction_count
            counts.miss_count += miss_count
    return totals


def check_join_misses(spec: Spec, join_counts: JoinCountsByDay, quarantined_days: Collection[int] = ()) -> None:
    """Raise UserError if a join without `may_miss` misses for over half of the impressions, or for a full day.

    Excluded days and `quarantined_days` are ignored. So is a day without matches at the start of the log, which may
    predate the joined table's rows.
    """
    ignored_days = {*quarantined_days, *map(to_epoch_day, spec.exclude.days)}
    days = sorted(join_counts.keys() - ignored_days)
    for join in (join for join in spec.impressions.join if not join.may_miss):
        total = _sum_counts([join_counts[day][join.name] for day in days])
        if _has_majority_misses(total):
            raise UserError(
                f"impressions.join ({join.name}): {describe_misses(spec, join, total)}. "
                "Check that table and the join's `on`, or set `may_miss: true` on the join."
            )
        has_matched = False
        for day in days:
            counts = join_counts[day][join.name]
            if counts.row_count < _MIN_ROW_COUNT or not spec.schedule.has_timestamps:
                continue
            if has_matched and compute_miss_rate(counts) >= _FAILED_DAY_MISS_RATE:
                raise DayJoinError(spec, join, day, counts)
            has_matched |= not _has_majority_misses(counts)


def check_scoring_joins(spec: Spec, record: BuildRecord, join_counts: JoinCountsByDay) -> None:
    """Raise UserError if the rows to be scored miss more often than the trusted days of the feature table `record`."""
    untrusted_days = {*record.quarantined, *map(to_epoch_day, record.exclude.days)}
    history = [record.days[day].joins for day in sorted(record.days.keys() - untrusted_days)]
    for join in spec.impressions.join:
        baseline_rate = compute_baseline_miss_rate([joins[join.name] for joins in history if join.name in joins])
        daily_counts = [counts[join.name] for counts in join_counts.values()]
        for counts in [_sum_counts(daily_counts), *daily_counts]:
            if baseline_rate is None:
                # The table was built without join counts, under the limit of `check_join_misses`.
                has_failed = not join.may_miss and _has_majority_misses(counts)
            else:
                has_failed = has_excess_misses(spec, join, counts, baseline_rate)
            if has_failed:
                raise UserError(
                    f"impressions.join ({join.name}): {describe_misses(spec, join, counts, baseline_rate)}. "
                    f"Correct table '{join.table}' or the input, or pass --allow-stale to score with null values."
                )


def compute_miss_rate(counts: JoinCounts) -> float:
    return counts.miss_count / counts.row_count if counts.row_count else 0.0


def compute_baseline_miss_rate(history: Sequence[JoinCounts]) -> float | None:
    """Return the greater of the recent median and the latest rate. `history` holds trusted days, oldest first."""
    # An outlier date or a day without impressions has too few rows to estimate a rate.
    min_row_count = min(_MIN_ROW_COUNT, max((counts.row_count for counts in history), default=0) / 10)
    rates = [compute_miss_rate(counts) for counts in history if counts.row_count > min_row_count]
    return max(median(rates[-_BASELINE_DAY_COUNT:]), rates[-1]) if rates else None


def has_excess_misses(spec: Spec, join: JoinConfig, counts: JoinCounts, baseline_rate: float) -> bool:
    """Whether the miss rate exceeds `baseline_rate` by a large and statistically significant margin."""
    rate, impressions = compute_miss_rate(counts), spec.impressions
    # If most rows miss normally, the loss of nearly all the remaining matches is an excess too.
    max_increase = min(_MAX_MISS_RATE_INCREASE, 0.9 * (1 - baseline_rate))
    is_by_user = {*_get_join_columns(spec, join)} <= {impressions.user, impressions.page}
    rows_per_observation = _ROWS_PER_USER if is_by_user else ROWS_PER_OBSERVATION
    return rate - baseline_rate > max_increase and is_rate_above(
        rate, baseline_rate, counts.row_count, rows_per_observation
    )


def describe_misses(spec: Spec, join: JoinConfig, counts: JoinCounts, baseline_rate: float | None = None) -> str:
    comparison = "" if baseline_rate is None else f" ({compute_miss_rate(counts):.1%}, baseline {baseline_rate:.1%})"
    return (
        f"{counts.miss_count:,} of {counts.row_count:,} impressions find no row in table '{join.table}' "
        f"by {', '.join(_get_join_columns(spec, join))}{comparison}"
    )


def _get_join_columns(spec: Spec, join: JoinConfig) -> list[str]:
    return join.on or spec.tables[join.table].key


def _sum_counts(counts: Sequence[JoinCounts]) -> JoinCounts:
    return JoinCounts(
        row_count=sum(entry.row_count for entry in counts), miss_count=sum(entry.miss_count for entry in counts)
    )


def _has_majority_misses(counts: JoinCounts) -> bool:
    return counts.row_count >= _MIN_ROW_COUNT and compute_miss_rate(counts) > _MAX_MISS_RATE
