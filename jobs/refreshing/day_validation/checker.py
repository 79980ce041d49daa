"""Selects the baseline days of each check, and runs the checks on one day.

A day is trusted, and can be part of a baseline, if it has been validated and is not quarantined.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from statistics import median

from ctr_models.bundle import load_bundle
from ctr_models.data.row_filter import RowFilter
from ctr_models.inference.batch_prediction import predict_batches
from ctr_models.metrics.accumulator import MetricAccumulator
from jobs.feature_table.catalog import BuildRecord
from jobs.feature_table.checks import joins
from jobs.ingestion.records import TableSnapshot
from jobs.refreshing.day_validation.checks.baseline import (
    DAYS_PER_WEEK,
    BaselineDay,
    find_negligible_days,
    get_recent_days,
)
from jobs.refreshing.day_validation.checks.features import check_feature
from jobs.refreshing.day_validation.checks.hours import check_hours
from jobs.refreshing.day_validation.checks.labels import check_auc, check_ctr, check_unmatched_clicks
from jobs.refreshing.day_validation.checks.volume import check_click_volume, check_volume
from jobs.refreshing.day_validation.feature_sources import describe_feature, find_source_columns, is_undated_join
from jobs.refreshing.day_validation.ingested_days import IngestedDays
from jobs.refreshing.day_validation.statistics_cache import StatisticsCache
from jobs.registry.versions import ModelVersion
from jobs.storage.quarantine import CheckFailure, FailureReason, SharedValidations
from schemas.manifest import LABEL_COLUMN, Manifest, ManifestFile
from schemas.spec import Spec
from schemas.timing import MICROSECONDS_PER_DAY, from_epoch_day, to_epoch_day

BASELINE_DAY_COUNT = 3 * DAYS_PER_WEEK
# With fewer trusted earlier days, the baseline also uses later days.
_MIN_EARLIER_DAY_COUNT = 3
_MAX_SCORED_ROWS = 500_000
# The log's first day is partial if its time span is below this fraction of the median span.
_COMPLETE_SPAN_FRACTION = 0.9


@dataclass
class UncommittedTable:
    """A built version of the feature table, with its files indexed by day."""

    manifest: Manifest
    record: BuildRecord

    def __post_init__(self) -> None:
        self._files: dict[int, list[ManifestFile]] = defaultdict(list)
        for file in self.manifest.files:
            self._files[file.day].append(file)

    def get_paths(self, day: int) -> list[str]:
        return [file.path for file in self._files[day]]

    def count_rows(self, day: int) -> int:
        return sum(file.rows for file in self._files[day])

    def count_labels(self, day: int) -> int:
        return sum(file.labelled for file in self._files[day])

    def count_clicks(self, day: int) -> int:
        return sum(file.clicks for file in self._files[day])


class DayChecker:
    """Each public `check_*` method returns the day's failures.

    Baselines reflect the current content of `validations`, which the caller updates between checks.
    """

    def __init__(
        self,
        spec: Spec,
        tables: Mapping[str, TableSnapshot],
        ingested_days: IngestedDays,
        statistics: StatisticsCache,
        validations: SharedValidations,
    ) -> None:
        self._spec, self._impressions, self._ingested_days = spec, tables[spec.impressions.table], ingested_days
        self._statistics, self._validations = statistics, validations
        # The first day is skipped because it is exempt from the volume check.
        checked_days = {
            day
            for day, validation in sorted(validations.record.days.items())[1:]
            if validation.checked_at and not validation.is_quarantined
        }
        row_counts = {day: summary.row_count for day, summary in self._impressions.days.items()}
        self.negligible_days = find_negligible_days(row_counts, checked_days)
        excluded_days = set(map(to_epoch_day, spec.exclude.days))
        self._days = sorted(row_counts.keys() - self.negligible_days - excluded_days)

    def include_day(self, day: int) -> None:
        """Allow `day`, which is being accepted, in baselines regardless of its row count."""
        if day in self.negligible_days:
            self.negligible_days.remove(day)
            self._days = sorted([*self._days, day])

    def check_ingested_rows(self, day: int) -> list[CheckFailure]:
        """Run the checks that need only the ingested rows."""
        if day not in self._impressions.days:
            message = f"it is missing: table '{self._impressions.name}' has no rows for that day"
            return [CheckFailure(reason=FailureReason.MISSING_DAY, message=message)]
        # The log's first day may start at any hour.
        is_first_day = day == next(iter(self._days), None)
        failures = [] if is_first_day else [self._check_volume(day), self._check_hours(self._impressions.name, day)]
        if clicks := self._spec.impressions.clicks:
            click_failure = self._check_click_volume(clicks.table, day)
            failures += [click_failure or self._check_hours(clicks.table, day), self._check_unmatched_clicks(day)]
        return [failure for failure in failures if failure]

    def check_features(self, table: UncommittedTable, day: int) -> list[CheckFailure]:
        """Check the joins and the feature values, neither of which depends on the day's labels."""
        recent_days = get_recent_days(self._make_baseline(self._get_earlier_days(day), lambda other: None))
        baseline_days = [entry.day for entry in recent_days]
        failures = self._check_joins(table, day, baseline_days)
        baseline_profiles = {
            other: self._statistics.get_profiles(other, table.get_paths(other)) for other in baseline_days
        }
        for name, profile in self._statistics.get_profiles(day, table.get_paths(day)).items():
            baseline = [
                BaselineDay(other, profiles[name]) for other, profiles in baseline_profiles.items() if name in profiles
            ]
            if failure := check_feature(day, profile, baseline):
                hint = self._get_rebuild_hint((source for source, _ in find_source_columns(self._spec, name)), day)
                message = f"{describe_feature(self._spec, name)} {failure.message}{hint}"
                failures.append(failure.model_copy(update={"subject": name, "message": message}))
        return failures

    def check_ctr(self, table: UncommittedTable, day: int) -> list[CheckFailure]:
        days = self._get_nearby_days(day, lambda other: table.count_clicks(other) > 0 or self._is_accepted(other))
        rates = [table.count_clicks(other) / table.count_labels(other) for other in days if table.count_labels(other)]
        failure = check_ctr(table.count_labels(day), table.count_clicks(day), rates, self._spec.refresh)
        return [failure] if failure else []

    def check_champion_auc(self, table: UncommittedTable, day: int, champion: ModelVersion) -> list[CheckFailure]:
        """Check the champion's AUC on `day`, and store it in the day's result unless the model was trained on it."""
        labelled_count, day_start = table.count_labels(day), day * MICROSECONDS_PER_DAY
        sample_range = (0.0, _MAX_SCORED_ROWS / labelled_count) if labelled_count > _MAX_SCORED_ROWS else None
        row_filter = RowFilter(start=day_start, end=day_start + MICROSECONDS_PER_DAY, share=sample_range)
        scorer, accumulator = load_bundle(champion.bundle), MetricAccumulator()
        for batch in predict_batches(scorer, table.manifest, row_filter, [LABEL_COLUMN]):
            accumulator.add_batch(batch)
        metrics = accumulator.compute_overall_metrics()
        if metrics.auc is None:
            return []
        validations = self._validations.record.days
        if day_start >= (scorer.info.splits.train.end or 0):
            validations[day].auc = metrics.auc
        days = self._get_nearby_days(day, lambda other: validations[other].auc is not None)
        aucs = [validations[other].auc for other in days] or [champion.metrics.get("auc")]
        baseline = [auc for auc in aucs if auc is not None]
        failure = check_auc(metrics.auc, metrics.clicks, metrics.rows - metrics.clicks, baseline, self._spec.refresh)
        return [failure] if failure else []

    def make_join_failure(self, error: joins.DayJoinError) -> CheckFailure:
        message = error.miss_description + self._get_rebuild_hint([error.join.table], error.day)
        return CheckFailure(reason=FailureReason.JOIN_MISSES, message=message, subject=error.join.name, value=1)

    def _check_volume(self, day: int) -> CheckFailure | None:
        def check_against(days: list[int]) -> CheckFailure | None:
            baseline = self._make_baseline(days, lambda other: self._impressions.days[other].row_count)
            return check_volume(day, self._impressions.days[day].row_count, baseline, self._spec.refresh)

        earlier_days, later_days = self._get_earlier_days(day), self._get_later_days(day)
        complete_days = self._drop_partial_first_day(earlier_days, day)
        if len(complete_days) < _MIN_EARLIER_DAY_COUNT and len(later_days) > 1:
            # Fail only if the later days agree, so that one outlier at the start of the log does not fail the rest.
            return check_against(later_days) if not complete_days or check_against(complete_days) else None
        return check_against(complete_days or earlier_days)

    def _check_hours(self, table: str, day: int) -> CheckFailure | None:
        def get_hour_counts(other: int) -> list[int]:
            return self._statistics.get_ingested_statistics(other).hour_counts[table]

        earlier_days = self._get_earlier_days(day)[-DAYS_PER_WEEK - 1 :]
        days = self._drop_partial_first_day(earlier_days, day) or earlier_days
        return check_hours(table, day, get_hour_counts(day), self._make_baseline(days, get_hour_counts))

    def _check_click_volume(self, table: str, day: int) -> CheckFailure | None:
        get_row_count = self._ingested_days.get_row_count
        days = self._get_nearby_days(day, lambda other: get_row_count(table, other) > 0 or self._is_accepted(other))
        ratios = [get_row_count(table, other) / self._impressions.days[other].row_count for other in days]
        return check_click_volume(table, get_row_count(table, day), self._impressions.days[day].row_count, ratios)

    def _check_unmatched_clicks(self, day: int) -> CheckFailure | None:
        clicks = self._spec.impressions.clicks
        assert clicks
        days = [*self._get_earlier_days(day)[-DAYS_PER_WEEK:], day]
        *baseline, rate = (self._statistics.get_ingested_statistics(other).unmatched_click_rate for other in days)
        if rate is None:
            return None
        click_count = self._ingested_days.get_row_count(clicks.table, day)
        return check_unmatched_clicks(clicks, rate, click_count, [value for value in baseline if value is not None])

    def _check_joins(self, table: UncommittedTable, day: int, baseline_days: list[int]) -> list[CheckFailure]:
        failures, day_records = [], table.record.days
        for join in self._spec.impressions.join:
            baseline_joins = [day_records[other].joins for other in baseline_days]
            history = [by_name[join.name] for by_name in baseline_joins if join.name in by_name]
            counts, baseline_rate = day_records[day].joins.get(join.name), joins.compute_baseline_miss_rate(history)
            if counts is None or baseline_rate is None:
                continue
            if joins.has_excess_misses(self._spec, join, counts, baseline_rate):
                message = joins.describe_misses(self._spec, join, counts, baseline_rate)
                message += self._get_rebuild_hint([join.table], day)
                rate = joins.compute_miss_rate(counts)
                failures.append(
                    CheckFailure(reason=FailureReason.JOIN_MISSES, message=message, subject=join.name, value=rate)
                )
        return failures

    def _get_rebuild_hint(self, tables: Iterable[str], day: int) -> str:
        names = sorted({f"'{table}'" for table in tables if is_undated_join(self._spec, table)})
        command = f"`clickmill features --rebuild-from {from_epoch_day(day)}`"
        return f" (if table {' or '.join(names)} is wrong, correct it and run {command})" if names else ""

    def _is_trusted(self, day: int) -> bool:
        return day in self._validations.record.days and not self._validations.find_quarantine(day)

    def _is_accepted(self, day: int) -> bool:
        validations = self._validations.find_deciding_validations(day).values()
        return any(validation.accepted and validation.fault for validation in validations)

    def _get_earlier_days(self, day: int) -> list[int]:
        """Return the nearest trusted days before `day`, nearest last."""
        days = reversed(self._days[: bisect_left(self._days, day)])
        return list(islice(filter(self._is_trusted, days), BASELINE_DAY_COUNT))[::-1]

    def _get_later_days(self, day: int) -> list[int]:
        """Return the nearest trusted days after `day`, nearest last."""
        days = self._days[bisect_right(self._days, day) :]
        return list(islice(filter(self._is_trusted, days), DAYS_PER_WEEK))[::-1]

    def _get_nearby_days(self, day: int, has_value: Callable[[int], bool]) -> list[int]:
        """Return up to a week of trusted days before `day` or, at the start of the log, on both sides of it."""
        earlier_days = list(filter(has_value, self._get_earlier_days(day)))[-DAYS_PER_WEEK:]
        if len(earlier_days) >= _MIN_EARLIER_DAY_COUNT:
            return earlier_days
        surrounding_days = [*filter(has_value, self._get_later_days(day)), *earlier_days]
        # In a smaller baseline, one corrupt later day would fail the correct ones.
        return surrounding_days if len(surrounding_days) >= _MIN_EARLIER_DAY_COUNT else earlier_days

    def _drop_partial_first_day(self, days: list[int], checked_day: int) -> list[int]:
        if not days or days[0] != self._days[0]:
            return days
        first_span, *spans = (
            self._impressions.days[day].max_time - self._impressions.days[day].min_time for day in [*days, checked_day]
        )
        return days[1:] if first_span < _COMPLETE_SPAN_FRACTION * median(spans) else days

    def _make_baseline[T](self, days: list[int], get_value: Callable[[int], T]) -> list[BaselineDay[T]]:
        return [BaselineDay(day, get_value(day), self._is_accepted(day)) for day in days]
