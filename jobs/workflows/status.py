"""The workflow of `status`. The field names of the results are the `--json` keys, and all dates are in ISO format."""

from dataclasses import dataclass

from jobs.feature_table.catalog import open_feature_table
from jobs.registry.model_registry import ModelRegistry
from jobs.storage.quarantine import load_quarantined_days
from jobs.storage.refresh_state import RefreshState
from jobs.storage.store import Store
from schemas.spec import Spec
from schemas.timing import from_epoch_day

_MAX_LISTED_REFRESHES = 7


@dataclass(frozen=True)
class FeatureTableStatus:
    table: str
    version: int
    rows: int
    through: str  # The last day that is built.


@dataclass(frozen=True)
class VersionStatus:
    version: int
    date: str
    bundle: str
    metrics: dict[str, float]  # On the gate slice.
    forced: bool


@dataclass(frozen=True)
class RefreshStatus:
    date: str
    full: bool
    promoted: bool | None
    reason: str | None  # None if the refresh is unfinished.


@dataclass(frozen=True)
class Status:
    champion: int | None
    held: bool
    features: FeatureTableStatus | None
    versions: list[VersionStatus]
    quarantined: dict[str, str | None]  # The failed check, by date.
    refreshes: list[RefreshStatus]


def load_status(spec: Spec, store: Store) -> Status:
    store.check_exists()
    registry, table = ModelRegistry(store, spec.name), open_feature_table(spec, store)
    features = None
    if latest := table.load_latest():
        version, record = latest
        row_count, last_day = sum(file.rows for file in record.files), spec.schedule.format_day(record.last_day)
        features = FeatureTableStatus(table.path, version, row_count, last_day)
    champion, quarantined = registry.get_champion(), load_quarantined_days(store, spec)
    return Status(
        champion=champion.version if champion else None,
        held=registry.is_held(),
        features=features,
        versions=[
            VersionStatus(entry.version, entry.day, entry.bundle, entry.metrics, entry.forced)
            for entry in registry.list_versions().values()
        ],
        quarantined={from_epoch_day(day).isoformat(): validation.fault for day, validation in quarantined.items()},
        refreshes=[
            RefreshStatus(
                from_epoch_day(state.day).isoformat(), state.full, state.promoted, state.reason or state.error
            )
            for state in RefreshState.load_latest(store, spec.name, _MAX_LISTED_REFRESHES)
        ],
    )
