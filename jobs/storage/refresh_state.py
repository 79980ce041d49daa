"""The stored progress of one day's refresh, which its steps share even if they run on different machines."""

from typing import Self

from ctr_models.common import files
from ctr_models.common.records import load_optional_record, load_record, save_record
from jobs.storage.store import Store
from schemas.base import VersionedRecord
from schemas.timing import from_epoch_day

_REFRESH_MARKER_FILE = "made-by-refresh"


class RefreshState(VersionedRecord):
    day: int  # Days since the Unix epoch.
    full: bool  # Whether the refresh has `--full`.
    spec: str  # The hash of the spec.
    inputs: str  # The hash of the built days through `day`. A refresh with other inputs is not a rerun.
    table_version: int  # The version of the feature table that the challenger is trained on.
    # The definition hash of the champion's table that the last features step extended, or the error that prevented
    # that. The gate uses no other table, so the older key `champion_is_served` is ignored.
    champion_definition: str | None = None
    champion_error: str | None = None
    bundle: str | None = None  # The name of the challenger's directory.
    promoted: bool = False
    reason: str | None = None  # The final message. None until the refresh has finished.
    error: str | None = None  # Why the last run reached no decision. A rerun retries.

    @property
    def is_finished(self) -> bool:
        return self.reason is not None

    def finish(self, promoted: bool, message: str) -> str:
        """Set the final result without saving it, and return the sentence that reports it."""
        self.promoted, self.error = promoted, None
        self.reason = f"{'Promoted' if promoted else 'Not promoted'}: {message}."
        return self.reason

    @classmethod
    def load(cls, store: Store, spec_name: str, day: int, full: bool) -> Self | None:
        return load_optional_record(cls, _get_location(store, spec_name, day, full))

    @classmethod
    def load_all(cls, store: Store, spec_name: str) -> list[Self]:
        """Return the state of every refresh, oldest day first."""
        return [load_record(cls, location) for location in _list_locations(store, spec_name)]

    @classmethod
    def load_latest(cls, store: Store, spec_name: str, count: int) -> list[Self]:
        """Return the states of the last `count` refreshes, oldest day first."""
        return [load_record(cls, location) for location in _list_locations(store, spec_name)[-count:]]

    def save(self, store: Store, spec_name: str) -> None:
        """Write the record unless the stored one is equal."""
        if self != self.load(store, spec_name, self.day, self.full):
            save_record(_get_location(store, spec_name, self.day, self.full), self)


def mark_refresh_bundle(bundle: str) -> None:
    """Allow retention to delete the directory `bundle`. Call this before its first checkpoint is written."""
    files.write_bytes(f"{bundle}/{_REFRESH_MARKER_FILE}", b"")


def is_refresh_bundle(bundle: str) -> bool:
    return files.exists(f"{bundle}/{_REFRESH_MARKER_FILE}")


def _get_directory(store: Store, spec_name: str) -> str:
    return f"{store.get_refreshes_directory(spec_name)}/attempts"


def _list_locations(store: Store, spec_name: str) -> list[str]:
    directory = _get_directory(store, spec_name)
    return sorted(f"{directory}/{name}" for name in files.list_files(directory) if name.endswith(".json"))


def _get_location(store: Store, spec_name: str, day: int, full: bool) -> str:
    return f"{_get_directory(store, spec_name)}/{from_epoch_day(day)}-{'full' if full else 'daily'}.json"
