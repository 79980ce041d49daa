"""Extends a feature table with only the labels of days that pass validation.

New days are built without a commit and then checked. If that changes the set of quarantined days, the build repeats.
"""

from collections.abc import Mapping

from jobs.feature_table.attribution import get_attribution_days
from jobs.feature_table.builder import FeatureTableBuilder
from jobs.feature_table.checks.joins import DayJoinError
from jobs.ingestion.records import TableSnapshot
from jobs.refreshing.day_validation.checker import BASELINE_DAY_COUNT, DayChecker, UncommittedTable
from jobs.refreshing.day_validation.ingested_days import IngestedDays
from jobs.refreshing.day_validation.state import FEATURE_REASONS, ValidationState, find_unaccepted_failures
from jobs.refreshing.day_validation.statistics_cache import StatisticsCache, hash_file_names
from jobs.registry.versions import ModelVersion
from jobs.storage.quarantine import CheckFailure, FailureReason, is_similar_count
from jobs.storage.store import Store
from schemas.spec import Spec
from schemas.timing import MICROSECONDS_PER_DAY, from_epoch_day, parse_duration, to_epoch_day

# A shorter attribution window extends into the next day for a negligible fraction of the rows.
_MIN_CHECKED_WINDOW = MICROSECONDS_PER_DAY // 24


class DayValidator:
    """Validates the new and changed days up to the epoch day `refresh_day`. The caller holds the writer lock.

    If `champion` is given, `spec` must define the feature table that it reads. `tables` are the ingested tables.
    """

    def __init__(
        self,
        spec: Spec,
        store: Store,
        tables: Mapping[str, TableSnapshot],
        champion: ModelVersion | None,
        refresh_day: int,
    ) -> None:
        self._spec, self._store, self._tables = spec, store, tables
        self._champion, self._refresh_day = champion, refresh_day
        self._impression_days = set(tables[spec.impressions.table].days)
        ingested_days = IngestedDays(spec, tables)
        statistics = StatisticsCache(spec, store, ingested_days, first_cached_day=refresh_day - BASELINE_DAY_COUNT)
        self._state = ValidationState(spec, store, ingested_days, statistics)
        self._checker = DayChecker(spec, tables, ingested_days, statistics, self._state.shared)

    def validate_and_commit(self, accept: bool) -> None:
        """Save the results and commit the feature table. `accept` overrides the failed checks of `refresh_day`."""
        days = self._select_and_reset_days(accept)
        for day in sorted(self._state.reset_days):
            self._state.add_failures(day, self._checker.check_ingested_rows(day))
        if not any(day <= self._refresh_day for day in self._impression_days):
            self._state.save()
            return
        days = [day for day in days if day in self._impression_days]
        last_day = max([self._refresh_day, *days])
        builder = self._build_table(last_day)
        while self._check_built_days(UncommittedTable(builder.manifest, builder.record), days):
            builder.discard()
            builder = self._build_table(last_day)
        # Save the results first: if the commit is lost, the next build still omits the quarantined labels.
        self._state.save()
        builder.commit()

    def _select_and_reset_days(self, accept: bool) -> list[int]:
        """Return the days that this spec validates, after resetting their outdated results."""
        state, refresh_day = self._state, self._refresh_day
        excluded_days = set(map(to_epoch_day, self._spec.exclude.days))
        if accept and refresh_day not in excluded_days:
            self._checker.include_day(refresh_day)
        earlier_days = {day for day in self._impression_days if day < refresh_day}
        # A negligible day needs no result, unless it is quarantined and may therefore be redelivered.
        earlier_days -= {day for day in self._checker.negligible_days if not state.is_quarantined(day)}
        days = sorted({refresh_day, *earlier_days} - excluded_days)
        for day in days:
            if not state.revalidate(day):
                state.reset(day)
        if accept and refresh_day in days and not state.days[refresh_day].accepted:
            state.accept(refresh_day)
            # The accepted day enters the baseline of later days, so those that are quarantined are checked again.
            for day in sorted(self._impression_days - excluded_days):
                if day > refresh_day and state.is_quarantined(day):
                    state.reset(day)
                    days.append(day)
        state.drop_days_quarantined_by_other_specs()
        return [day for day in days if day in state.days]

    def _build_table(self, last_day: int) -> FeatureTableBuilder:
        """Build through `last_day` without a commit. On a pending day's `DayJoinError`, quarantine it and retry."""
        state = self._state
        while True:
            quarantined_days = list(state.shared.get_quarantined_days())
            builder = FeatureTableBuilder(self._spec, self._store, self._tables, quarantined_days)
            try:
                builder.extend(from_epoch_day(last_day))
            except DayJoinError as error:
                if error.day not in state.pending_days or state.is_quarantined(error.day):
                    raise
                builder.discard()
                state.add_failures(error.day, [self._checker.make_join_failure(error)])
                if not state.shared.find_quarantine(error.day):
                    raise
            else:
                return builder

    def _check_built_days(self, table: UncommittedTable, days: list[int]) -> bool:
        """Run the checks on built rows, and return whether that has changed the set of quarantined days."""
        state, is_stale = self._state, False
        for day in days:
            was_quarantined = bool(state.shared.find_quarantine(day))
            if state.is_quarantined(day):
                self._recheck_features(table, day)
            elif not was_quarantined:
                self._check_built_day(table, day, is_stale)
            is_stale |= was_quarantined != bool(state.shared.find_quarantine(day))
        return is_stale

    def _check_built_day(self, table: UncommittedTable, day: int, is_stale: bool) -> None:
        """`is_stale` means that the next build changes the labels in this day's history, so the AUC check waits."""
        state, labelled_count = self._state, table.count_labels(day)
        failures = self._check_without_model(table, day)
        if is_stale and self._champion:
            state.add_failures(day, failures)
            return
        if not failures and self._champion and labelled_count and self._has_unchecked_labels(table, day):
            failures = self._checker.check_champion_auc(table, day, self._champion)
        elif not self._champion and day in state.pending_days:
            # The AUC cannot be checked again without a champion, so an earlier failure still applies.
            failures += state.get_stored_auc_failures(day)
        state.add_failures(day, failures)
        if self._has_unchecked_labels(table, day):
            state.days[day].labelled = labelled_count
        if not is_stale:
            state.pending_days.discard(day)

    def _check_without_model(self, table: UncommittedTable, day: int) -> list[CheckFailure]:
        failures = self._checker.check_features(table, day) if day in self._state.pending_days else []
        if table.count_labels(day):
            failures += self._check_attribution_window(day)
        if self._has_unchecked_labels(table, day):
            failures += self._checker.check_ctr(table, day)
        return failures

    def _has_unchecked_labels(self, table: UncommittedTable, day: int) -> bool:
        """Whether the label checks should run. With a click table, labels appear as attribution windows close."""
        labelled_count = table.count_labels(day)
        if self._spec.impressions.clicks:
            is_window_open = day + get_attribution_days(self._spec) >= table.record.last_day
            if not labelled_count or (is_window_open and labelled_count < table.count_rows(day) / 2):
                return False
        return day in self._state.pending_days or not is_similar_count(labelled_count, self._state.days[day].labelled)

    def _check_attribution_window(self, day: int) -> list[CheckFailure]:
        """Fail `day` if its attribution window closed over a day with lost clicks, which causes false negatives."""
        clicks = self._spec.impressions.clicks
        if not clicks or parse_duration(clicks.window) < _MIN_CHECKED_WINDOW:
            return []
        last_click_day = max(self._tables[clicks.table].days, default=day)
        for later_day in self._state.find_days_with_lost_clicks(day):
            if later_day < last_click_day or FailureReason.UNMATCHED_CLICKS in self._state.days[later_day].reasons:
                later_date = from_epoch_day(later_day)
                message = f"its attribution window includes {later_date}, whose clicks are missing or unmatched"
                return [CheckFailure(reason=FailureReason.INCOMPLETE_WINDOW, message=message, subject=clicks.table)]
        return []

    def _recheck_features(self, table: UncommittedTable, day: int) -> None:
        """Reset a day that is quarantined for its features if it has been rebuilt and they now pass."""
        state = self._state
        validation, files_hash = state.days[day], hash_file_names(table.get_paths(day))
        if not validation.reasons & FEATURE_REASONS or validation.dependencies == files_hash:
            return
        validation.dependencies = files_hash
        if day in state.reset_days:
            return
        if not find_unaccepted_failures(self._checker.check_features(table, day), validation.accepted_failures):
            state.reset(day)
            state.add_failures(day, self._checker.check_ingested_rows(day))
