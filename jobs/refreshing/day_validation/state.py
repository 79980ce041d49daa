"""Tracks each day's validation result during a refresh: when it is outdated, and which failures are accepted."""

import math
import time

from ctr_models.common.progress import logger
from jobs.feature_table.attribution import get_attribution_days
from jobs.refreshing.day_validation.ingested_days import IngestedDays
from jobs.refreshing.day_validation.statistics_cache import StatisticsCache
from jobs.storage.quarantine import CheckFailure, DayValidation, FailureReason, SharedValidations, is_similar_count
from jobs.storage.store import Store
from schemas.base import compute_config_hash
from schemas.spec import Spec
from schemas.timing import from_epoch_day

FEATURE_REASONS = {
    FailureReason.JOIN_MISSES,
    FailureReason.NULL_RATE,
    FailureReason.UNSEEN_IDS,
    FailureReason.DISTRIBUTION_SHIFT,
}
_LABEL_REASONS = {
    FailureReason.NO_LABELS,
    FailureReason.NO_CLICKS,
    FailureReason.CTR_SHIFT,
    FailureReason.AUC_DROP,
    FailureReason.INCOMPLETE_WINDOW,
}
_CLICK_REASONS = {FailureReason.MISSING_CLICKS, FailureReason.UNMATCHED_CLICKS}
_MAX_REPORTED_FAILURES = 5
# A redelivered day repeats an accepted failure if the statistic is within this relative tolerance.
_ACCEPTED_TOLERANCE = 0.15


class ValidationState:
    """A mutable copy of one spec's `ValidationRecord`. Nothing is written until `save`."""

    def __init__(self, spec: Spec, store: Store, ingested_days: IngestedDays, statistics: StatisticsCache) -> None:
        self._spec, self._store, self._ingested_days, self._statistics = spec, store, ingested_days, statistics
        self.shared = SharedValidations(store, spec)
        self.days = self.shared.record.days
        self._stored_record = self.shared.record.model_copy(deep=True)
        self.reset_days: set[int] = set()  # Days whose result this refresh has reset.
        self.pending_days: set[int] = set()  # Reset days that still await the checks on built rows.

    def is_quarantined(self, day: int) -> bool:
        """Whether this spec's result quarantines `day`. `shared.find_quarantine` also considers other specs."""
        return day in self.days and self.days[day].is_quarantined

    def revalidate(self, day: int) -> bool:
        """Return whether the result of `day` is still valid, updating its fingerprint if the rows are unchanged."""
        validation = self.days.get(day)
        if validation is None or self._has_outdated_failures(day):
            return False
        current, previous = self._ingested_days.get_fingerprint(day), validation.delivery
        if current.tables != previous.tables:
            # The spec reads other columns, so only the row counts can be compared.
            if validation.is_quarantined or (previous.row_counts and not current.has_similar_row_counts(previous)):
                return False
        elif current.content != previous.content:
            # A few late rows leave the result valid, except that they can fill a gap in low-traffic hours.
            awaits_rows = validation.is_quarantined and FailureReason.MISSING_HOURS in validation.reasons
            return not awaits_rows and current.has_only_late_rows(previous)
        needs_file_hashes = day >= self._statistics.first_cached_day or bool(validation.fault)
        validation.delivery = current if needs_file_hashes else current.model_copy(update={"file_hashes": []})
        return True

    def reset(self, day: int) -> None:
        """Replace the result of `day` with an empty one that keeps the accepted failures."""
        previous = self.days.get(day)
        fingerprint = self._ingested_days.get_fingerprint(day)
        validation = self.days[day] = DayValidation(delivery=fingerprint, checked_at=time.time())
        if previous:
            has_accepted_failures = previous.accepted and previous.failures
            validation.accepted_failures = previous.failures if has_accepted_failures else previous.accepted_failures
            if previous.accepted and previous.fault and not previous.failures:
                # An older record has no `failures`, so only the row count shows whether these rows were accepted.
                row_count = self._ingested_days.get_row_count(self._spec.impressions.table, day)
                validation.accepted = is_similar_count(row_count, previous.labelled)
            if FailureReason.UNMATCHED_CLICKS in previous.reasons:
                self._statistics.invalidate_ingested_statistics(day)
        accepted_failures = [*validation.accepted_failures, *self._get_inherited_failures(day)]
        validation.accepted_failures = list(dict.fromkeys(accepted_failures))
        self.reset_days.add(day)
        self.pending_days.add(day)

    def accept(self, day: int) -> None:
        """Override every check on the current rows of `day`."""
        if self.is_quarantined(day):
            self.reset(day)
        self.days[day].accepted, self.days[day].accepted_failures = True, []

    def drop_days_quarantined_by_other_specs(self) -> None:
        """Delete the new, empty results of days that have no labels to check because another spec quarantined them."""
        for day in list(self.reset_days):
            if self.shared.find_quarantine(day):
                self.reset_days.remove(day)
                self.pending_days.remove(day)
                del self.days[day]

    def add_failures(self, day: int, failures: list[CheckFailure]) -> None:
        """Add `failures` to the result of `day`, which is quarantined unless all of them are accepted."""
        if not failures:
            return
        validation = self.days[day]
        # `--accept` covers every check on the accepted rows, including those that run after attribution windows close.
        is_overridden = validation.accepted and not validation.accepted_failures
        by_check = {(failure.reason, failure.subject): failure for failure in [*validation.failures, *failures]}
        validation.failures = list(by_check.values())
        unaccepted = find_unaccepted_failures(validation.failures, validation.accepted_failures)
        validation.accepted = is_overridden or not unaccepted
        validation.fault = _format_failures(validation.failures if validation.accepted else unaccepted)
        if not validation.reasons & FEATURE_REASONS:
            validation.dependencies = self._hash_attribution_inputs(day)

    def get_stored_auc_failures(self, day: int) -> list[CheckFailure]:
        """Return the `AUC_DROP` failures for which `day` was quarantined before this refresh."""
        validation = self._stored_record.days.get(day)
        if not validation or not validation.is_quarantined:
            return []
        return [failure for failure in validation.failures if failure.reason == FailureReason.AUC_DROP]

    def find_days_with_lost_clicks(self, day: int) -> list[int]:
        """Return the later days in the attribution window of `day` that are quarantined for their clicks."""
        window = range(day + 1, day + get_attribution_days(self._spec) + 1)
        return [other for other in window if self.is_quarantined(other) and self.days[other].reasons & _CLICK_REASONS]

    def save(self) -> None:
        """Log each new quarantine, and write the record and the statistics if they have changed."""
        for day, validation in sorted(self.days.items()):
            stored = self._stored_record.days.get(day)
            is_reported = stored and stored.is_quarantined and stored.fault == validation.fault
            if validation.is_quarantined and not is_reported:
                logger.warning("%s is quarantined: %s", from_epoch_day(day), validation.fault)
        spec, record = self._spec, self.shared.record
        record.source, record.definition = spec.tables[spec.impressions.table].path, spec.definition_hash
        if record != self._stored_record:
            record.save(self._store, spec.name)
        self._statistics.save()

    def _has_outdated_failures(self, day: int) -> bool:
        """Whether another spec has accepted the failures of a quarantined day, or their inputs have changed."""
        validation = self.days[day]
        if not validation.is_quarantined or not validation.failures:
            return False
        if not find_unaccepted_failures(validation.failures, self._get_inherited_failures(day)):
            return True
        # Feature failures are rechecked after the build.
        return not validation.reasons & FEATURE_REASONS and validation.dependencies != self._hash_attribution_inputs(
            day
        )

    def _get_inherited_failures(self, day: int) -> list[CheckFailure]:
        """Return the failures that another spec with precedence has accepted."""
        return [
            failure
            for spec_name, validation in self.shared.find_deciding_validations(day).items()
            if spec_name != self._spec.name and validation.accepted
            for failure in validation.failures
        ]

    def _hash_attribution_inputs(self, day: int) -> str:
        """Hash the other days that determine the labels of `day`, or whose impressions its clicks must match."""
        reasons = self.days[day].reasons
        if not self._spec.impressions.clicks or not reasons & {*_LABEL_REASONS, FailureReason.UNMATCHED_CLICKS}:
            return ""
        window_days = get_attribution_days(self._spec)
        first_day = day - window_days if FailureReason.UNMATCHED_CLICKS in reasons else day + 1
        other_days = range(first_day, first_day + window_days)
        content_hashes = [self._ingested_days.get_fingerprint(other).content for other in other_days]
        lost_click_days = FailureReason.INCOMPLETE_WINDOW in reasons and self.find_days_with_lost_clicks(day)
        return compute_config_hash([content_hashes, lost_click_days])


def find_unaccepted_failures(failures: list[CheckFailure], accepted_failures: list[CheckFailure]) -> list[CheckFailure]:
    """Return the `failures` that match none of `accepted_failures` in reason, subject and approximate value."""
    return [
        failure
        for failure in failures
        if not any(
            (failure.reason, failure.subject) == (accepted.reason, accepted.subject)
            and math.isclose(failure.value, accepted.value, rel_tol=_ACCEPTED_TOLERANCE, abs_tol=1e-3)
            for accepted in accepted_failures
        )
    ]


def _format_failures(failures: list[CheckFailure]) -> str:
    messages = [f"{failure.message} [{failure.reason}]" for failure in failures[:_MAX_REPORTED_FAILURES]]
    if len(failures) > _MAX_REPORTED_FAILURES:
        messages.append(f"and {len(failures) - _MAX_REPORTED_FAILURES} more")
    return "; ".join(messages)
