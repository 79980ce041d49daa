"""The stored results of day validation, and the quarantine that follows from them.

Each spec stores its results separately, but a quarantine applies to every spec that reads the same raw impressions.
If two results for a day conflict, the spec that was refreshed first has precedence. Days are epoch days.
"""

import json
import posixpath
import time
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Self

from pydantic import BaseModel

from ctr_models.common import files
from ctr_models.common.records import load_optional_record, save_record
from jobs.storage.store import Store
from schemas.base import VersionedRecord
from schemas.spec import Spec

# Two row counts that differ by at most this fraction plus this count are the same delivery with late rows.
_LATE_ROW_FRACTION = 0.05
_LATE_ROW_COUNT = 3


class FailureReason(StrEnum):
    """The reason code of a failed check. The values are stored, and docs/checks.md defines each."""

    MISSING_DAY = "missing_day"
    LOW_VOLUME = "low_volume"
    HIGH_VOLUME = "high_volume"
    MISSING_HOURS = "missing_hours"
    MISSING_CLICKS = "missing_clicks"
    UNMATCHED_CLICKS = "unmatched_clicks"
    INCOMPLETE_WINDOW = "incomplete_window"
    NO_LABELS = "no_labels"
    NO_CLICKS = "no_clicks"
    CTR_SHIFT = "ctr_shift"
    AUC_DROP = "auc_drop"
    JOIN_MISSES = "join_misses"
    NULL_RATE = "null_rate"
    UNSEEN_IDS = "unseen_ids"
    DISTRIBUTION_SHIFT = "distribution_shift"


class CheckFailure(BaseModel, frozen=True):
    reason: FailureReason
    message: str
    subject: str = ""  # The feature, join or table that was checked.
    value: float = 0  # The measured statistic.


class InputFingerprint(BaseModel, frozen=True):
    """A fingerprint of one day's ingested rows."""

    tables: str  # The hash of the ingested tables' names. `content` is comparable only if this is equal.
    content: str  # The hash of the rows.
    row_counts: dict[str, int] = {}  # By table.
    file_hashes: list[int] = []  # The CRC-32 of each data file's path. Cleared for old days.

    def has_similar_row_counts(self, earlier: InputFingerprint) -> bool:
        return all(
            is_similar_count(self.row_counts.get(table, 0), earlier.row_counts.get(table, 0))
            for table in {*self.row_counts, *earlier.row_counts}
        )

    def has_only_late_rows(self, earlier: InputFingerprint) -> bool:
        """Whether the day consists of the files of `earlier` plus a few rows in additional files."""
        is_appended = bool(earlier.file_hashes) and {*earlier.file_hashes} <= {*self.file_hashes}
        return is_appended and self.has_similar_row_counts(earlier)


def is_similar_count(count: int, earlier_count: int) -> bool:
    """Whether late rows can explain the difference between the two row counts."""
    tolerance = _LATE_ROW_FRACTION * earlier_count + _LATE_ROW_COUNT if earlier_count else 0
    return abs(count - earlier_count) <= tolerance


class DayValidation(BaseModel):
    """The result of validating one day for one spec."""

    delivery: InputFingerprint  # The rows that were checked. Late rows do not update it.
    fault: str | None = None  # The joined messages of `failures`.
    accepted: bool = False  # Whether `--accept` overrides the failures.
    labelled: int = 0  # The labelled row count when the labels were checked.
    auc: float | None = None  # The AUC of the model that was the champion at that time.
    failures: list[CheckFailure] = []
    accepted_failures: list[CheckFailure] = []  # Failures that were accepted for an earlier delivery of the day.
    dependencies: str = ""  # For a quarantined day, the hash of the other inputs that its failures depend on.
    checked_at: float = 0  # Unix time.

    @property
    def is_quarantined(self) -> bool:
        return bool(self.fault) and not self.accepted

    @property
    def reasons(self) -> set[FailureReason]:
        return {failure.reason for failure in self.failures}


class ValidationRecord(VersionedRecord):
    """The validation results of one spec name."""

    days: dict[int, DayValidation] = {}
    source: str | None = None  # The `path` of the impressions table.
    definition: str | None = None  # The definition hash of the feature table that was checked.
    created_at: float = 0  # Unix time. The earliest record has precedence.

    @classmethod
    def load(cls, store: Store, spec_name: str) -> Self:
        """Return the stored record, or an empty one that is created now."""
        return load_optional_record(cls, _get_location(store, spec_name)) or cls(created_at=time.time())

    def save(self, store: Store, spec_name: str) -> None:
        save_record(_get_location(store, spec_name), self)


class SharedValidations:
    """The results of `spec`, in `record`, and of the store's other specs that read the same impressions."""

    def __init__(self, store: Store, spec: Spec) -> None:
        self._spec_name, self._definition_hash = spec.name, spec.definition_hash
        self.record = ValidationRecord.load(store, spec.name)
        self._records = {spec.name: self.record}
        # Without timestamps, a day is a block of rows and does not correspond to another spec's date.
        if not spec.schedule.has_timestamps:
            return
        for other_name in files.list_directories(store.get_refreshes_directory("").rstrip("/")):
            if other_name != spec.name:
                other_record = ValidationRecord.load(store, other_name)
                if _has_same_source(store, spec, other_name, other_record):
                    self._records[other_name] = other_record

    def find_deciding_validations(self, day: int) -> dict[str, DayValidation]:
        """Return, by spec name, the result with precedence overall and among the specs of this feature table."""
        records, spec_validation = self._records, self.record.days.get(day)
        validations = {
            name: record.days[day]
            for name, record in records.items()
            if day in record.days and not (spec_validation and _is_superseded(record.days[day], spec_validation))
        }
        names = sorted(validations, key=lambda name: (records[name].created_at, not validations[name].is_quarantined))
        same_table_names = [
            name for name in names if name == self._spec_name or records[name].definition == self._definition_hash
        ]
        return {name: validations[name] for name in [*names[:1], *same_table_names[:1]]}

    def find_quarantine(self, day: int) -> DayValidation | None:
        """Return the result that quarantines `day`. If it is another spec's, its message names that spec."""
        for name, validation in self.find_deciding_validations(day).items():
            if validation.is_quarantined and name == self._spec_name:
                return validation
            if validation.is_quarantined:
                message = f"{validation.fault} (detected by spec '{name}'; only a refresh of that spec can release it)"
                return validation.model_copy(update={"fault": message})
        return None

    def get_quarantined_days(self) -> dict[int, DayValidation]:
        days = sorted({day for record in self._records.values() for day in record.days})
        return {day: validation for day in days if (validation := self.find_quarantine(day))}


def load_quarantined_days(store: Store, spec: Spec) -> dict[int, DayValidation]:
    """Return the days that are quarantined for `spec`, in ascending order, each with the result that failed."""
    return SharedValidations(store, spec).get_quarantined_days()


def _is_superseded(old: DayValidation, new: DayValidation) -> bool:
    """Whether `new` is the result for a later delivery of the day, which the spec of `old` has not checked."""
    if new.checked_at <= old.checked_at:
        return False
    if FailureReason.MISSING_DAY in old.reasons:
        return FailureReason.MISSING_DAY not in new.reasons
    is_comparable = bool(old.delivery.row_counts) and new.delivery.tables == old.delivery.tables
    return is_comparable and not new.delivery.has_similar_row_counts(old.delivery)


def _get_location(store: Store, spec_name: str) -> str:
    return f"{store.get_refreshes_directory(spec_name)}/verdicts.json"


def _has_same_source(store: Store, spec: Spec, other_name: str, other_record: ValidationRecord) -> bool:
    if not other_record.days:
        return False
    source = other_record.source or _read_source_from_bundle(store, other_name)
    # If the source is unknown, the quarantine applies until that spec's next refresh records it.
    return source is None or _has_path_overlap(source, spec.tables[spec.impressions.table].path)


def _read_source_from_bundle(store: Store, spec_name: str) -> str | None:
    """Return the impressions table's path in the spec of the latest bundle, for a record stored without `source`."""
    directory = store.get_models_directory(spec_name)
    mtimes = {path: info.mtime for path, info in files.list_files(directory).items() if path.endswith("/bundle.json")}
    if not mtimes:
        return None
    latest_path = max(mtimes, key=mtimes.__getitem__)
    raw_spec = json.loads(files.read_bytes(f"{directory}/{latest_path}"))["spec"]
    return raw_spec["tables"][raw_spec["impressions"]["from"]]["path"]


def _has_path_overlap(first_path: str, second_path: str) -> bool:
    """Whether either table path (a file, directory or glob) includes the other."""
    first_segments, second_segments = (posixpath.normpath(path).split("/") for path in (first_path, second_path))
    return ["."] in (first_segments, second_segments) or all(
        left == right or fnmatchcase(left, right) or fnmatchcase(right, left)
        for left, right in zip(first_segments, second_segments, strict=False)
    )
