"""A stored cache of each recent day's statistics, so that a refresh reads only the rows of new or changed days."""

from collections.abc import Sequence
from datetime import date

from pydantic import BaseModel

from ctr_models.common import files
from ctr_models.common.records import load_record_or_default, save_record
from jobs.refreshing.day_validation.ingested_days import IngestedDays
from jobs.refreshing.day_validation.profiles import FeatureProfile, compute_profiles
from jobs.storage.store import Store
from schemas.base import VersionedRecord, compute_config_hash
from schemas.spec import Spec
from schemas.timing import from_epoch_day, to_epoch_day


class IngestedDayStatistics(BaseModel):
    hour_counts: dict[str, list[int]] = {}  # Row counts by table and UTC hour.
    unmatched_click_rate: float | None = None


class DayStatistics(VersionedRecord):
    """One day's cache entry. Each `*_key` is a hash of the inputs from which the next field was computed."""

    delivery_key: str = ""
    delivery: IngestedDayStatistics = IngestedDayStatistics()
    profiles_key: str = ""
    profiles: dict[str, FeatureProfile] = {}


def hash_file_names(paths: Sequence[str]) -> str:
    """Identify a set of data files, which are immutable and uniquely named, in a way that survives moving the store."""
    return compute_config_hash(sorted(path.rpartition("/")[2] for path in paths))


class StatisticsCache:
    """Computes a day's statistics on first use. Days before `first_cached_day` are cached only in memory."""

    def __init__(self, spec: Spec, store: Store, ingested_days: IngestedDays, first_cached_day: int) -> None:
        self._spec, self._ingested_days, self.first_cached_day = spec, ingested_days, first_cached_day
        self._directory = f"{store.get_refreshes_directory(spec.name)}/statistics"
        self._days: dict[int, DayStatistics] = {}
        self._modified_days: set[int] = set()

    def get_ingested_statistics(self, day: int) -> IngestedDayStatistics:
        record, fingerprint = self._load_day(day), self._ingested_days.get_fingerprint(day)
        clicks = self._spec.impressions.clicks
        key = compute_config_hash([fingerprint.tables, fingerprint.content, clicks and clicks.model_dump()])
        if record.delivery_key != key:
            table_names = [self._spec.impressions.table, *([clicks.table] if clicks else [])]
            record.delivery_key = key
            record.delivery = IngestedDayStatistics(
                hour_counts={name: self._ingested_days.count_rows_by_hour(name, day) for name in table_names},
                unmatched_click_rate=self._ingested_days.estimate_unmatched_click_rate(day),
            )
            self._modified_days.add(day)
        return record.delivery

    def invalidate_ingested_statistics(self, day: int) -> None:
        self._load_day(day).delivery_key = ""

    def get_profiles(self, day: int, paths: Sequence[str]) -> dict[str, FeatureProfile]:
        """Return the profile of each feature in `paths`, the feature table's files for `day`."""
        record, key = self._load_day(day), hash_file_names(paths)
        if record.profiles_key != key:
            record.profiles_key, record.profiles = key, compute_profiles(self._spec, paths)
            self._modified_days.add(day)
        return record.profiles

    def save(self) -> None:
        """Write the modified days, and delete the entries before `first_cached_day`."""
        if not self._modified_days:
            return
        for day in sorted(self._modified_days):
            if day >= self.first_cached_day:
                save_record(self._get_location(day), self._days[day])
        for name in files.list_files(self._directory):
            if name.endswith(".json") and to_epoch_day(date.fromisoformat(name[:10])) < self.first_cached_day:
                files.remove_path(f"{self._directory}/{name}")

    def _load_day(self, day: int) -> DayStatistics:
        if day not in self._days:
            self._days[day] = load_record_or_default(DayStatistics, self._get_location(day))
        return self._days[day]

    def _get_location(self, day: int) -> str:
        return f"{self._directory}/{from_epoch_day(day)}.json"
