"""The promoted models of a spec. Moving the MLflow alias `champion` is the atomic write that switches models.

Every read checks MLflow against the store's `RegistryRecord`, and raises `UserError` if they disagree. Writes are
ordered so that they agree after an interruption at any point.
"""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property

lazy from mlflow import MlflowClient

from ctr_models.common import files
from jobs.registry.binding import check_address, check_contents, check_ownership, find_mismatch
from jobs.registry.entities import (
    CHAMPION_ALIAS,
    HELD_TAG,
    REVISION_TAG,
    RegistrySnapshot,
    read_snapshot,
    write_run,
    write_version,
)
from jobs.registry.migration import infer_record
from jobs.registry.records import PromotionRecord, RegistryRecord
from jobs.registry.sources import update_run_sources, update_sqlite_sources
from jobs.registry.tracking import (
    connect,
    connect_to_file,
    get_default_database,
    get_registry_address,
    get_registry_file,
    read_selected_snapshot,
)
from jobs.registry.versions import ModelVersion
from jobs.storage.lock import acquire_lock
from jobs.storage.store import Store, get_bundle_name
from jobs.training.runs import load_intact_bundle, read_latest_run, write_latest_run
from schemas.errors import UserError


class ModelRegistry:
    """The registered model `spec_name`. A `bundle` argument is a directory in the store, and a `day` an ISO date."""

    def __init__(self, store: Store, spec_name: str) -> None:
        self._store, self._spec_name = store, spec_name

    @cached_property
    def _client(self) -> MlflowClient:
        return connect(self._store)

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Serialize changes of the champion. Training runs without this lock, so that it does not block a rollback."""
        return acquire_lock(f"{self._store.get_refreshes_directory(self._spec_name)}.champion.lock")

    def verify(self) -> None:
        """Raise `UserError` unless the registry is the store's. Record an alias or hold that was changed in MLflow."""
        record, snapshot = self._read_verified_state()
        if (record.champion, record.held) != (snapshot.champion, snapshot.held):
            with self._lock_and_read_state() as (record, snapshot):
                record.champion, record.held = snapshot.champion, snapshot.held
                record.save(self._store, self._spec_name)

    def get_record(self) -> RegistryRecord:
        return self._read_state()[0]

    def list_versions(self) -> dict[int, ModelVersion]:
        """Return the retained versions by number, oldest first."""
        return self._make_versions(*self._read_state())

    def get_champion(self) -> ModelVersion | None:
        """Return None only if the store has never had a champion."""
        record, snapshot = self._read_state()
        return self._make_versions(record, snapshot).get(snapshot.champion_version or 0)

    def get_recorded_champion(self) -> ModelVersion | None:
        """Return the champion without connecting to MLflow, which has the version numbers. Its `version` is 0."""
        record = RegistryRecord.load(self._store, self._spec_name)
        if not record or not record.champion:
            return None
        return self._make_version(0, record.champion, record, replaced=None)

    def is_held(self) -> bool:
        """Whether `rollback --hold` has pinned the champion."""
        return self._read_state()[1].held

    def set_held(self, held: bool) -> None:
        with self._lock_and_read_state() as (record, snapshot):
            self._write_champion(record, snapshot, snapshot.champion, held)

    def set_champion(self, version: int) -> None:
        with self._lock_and_read_state() as (record, snapshot):
            self.update_sources()
            self._write_champion(record, snapshot, snapshot.tags[version]["bundle"], snapshot.held)

    def update_sources(self) -> None:
        """Make the source of each version resolve to its bundle."""
        with self.acquire_lock():
            bundles = {number: version.bundle for number, version in self.list_versions().items()}
            if database := get_registry_file(self._store):
                update_sqlite_sources(database, self._spec_name, bundles)
            else:
                update_run_sources(self._client, self._spec_name, bundles)

    def log_run(self, bundle: str, day: str, metrics: Mapping[str, float], reason: str, promoted: bool) -> str:
        """Log a challenger, promoted or not, and return the run id. The first run binds the store to the registry."""
        with self._lock_and_read_state() as (record, _):
            tags = {"reason": reason, "promoted": json.dumps(promoted)}
            run_id = write_run(self._client, self._store, self._spec_name, bundle, day, metrics, tags)
            if not RegistryRecord.load(self._store, self._spec_name):
                record.save(self._store, self._spec_name)
            return run_id

    def promote(self, bundle: str, day: str, metrics: Mapping[str, float], reason: str, forced: bool = False) -> None:
        """Log the run of `bundle`, register it as a version and make it the champion."""
        with self.acquire_lock():
            run_id = self.log_run(bundle, day, metrics, reason, promoted=True)
            record, snapshot = self._read_verified_state()
            bundle_name = get_bundle_name(bundle)
            promotion = PromotionRecord(day=day, metrics=dict(metrics), replaced=snapshot.champion, forced=forced)
            # Reinsertion makes a bundle that is promoted again the newest entry.
            record.promotions.pop(bundle_name, None)
            record.promotions[bundle_name] = promotion
            record.expired = [name for name in record.expired if name != bundle_name]
            record.save(self._store, self._spec_name)
            version = write_version(self._client, self._store, self._spec_name, bundle, promotion, run_id)
            write_latest_run(self._store, self._spec_name, bundle_name)
            self.set_champion(version)

    def expire(self, bundle_names: Collection[str]) -> None:
        """Remove promotions from the store's record, and then their versions from MLflow."""
        with self._lock_and_read_state() as (record, snapshot):
            if bundle_names:
                record.promotions = {key: value for key, value in record.promotions.items() if key not in bundle_names}
                record.expired += bundle_names
                record.save(self._store, self._spec_name)
            self._delete_expired_versions(record, snapshot)

    def find_rollback_target(self, target_version: int | None) -> ModelVersion:
        """Return `target_version`, by default the champion's predecessor. Raise `UserError` unless it is intact."""
        champion = self.get_champion()
        if not champion:
            raise UserError(
                f"'{self._spec_name}' has no champion in {self._store.root}. Run `clickmill refresh` first."
            )
        versions = self.list_versions()
        target = versions.get(target_version or champion.replaced or 0)
        if not target:
            missing = target_version or f"before version {champion.version}"
            raise UserError(f"There is no version {missing}. Valid values of --to: {', '.join(map(str, versions))}.")
        load_intact_bundle(target.bundle)
        return target

    def roll_back(self, target: ModelVersion, hold: bool) -> None:
        """Make `target` the champion. `hold` also pins it."""
        with self._lock_and_read_state() as (_, snapshot):
            if hold:
                self.set_held(True)
            self.set_champion(target.version)
            if read_latest_run(self._store, self._spec_name) == snapshot.champion:
                write_latest_run(self._store, self._spec_name, get_bundle_name(target.bundle))

    def rebind(self) -> None:
        """Bind the store to the registry that the environment selects, and register the promotions that it lacks."""
        store, spec_name = self._store, self._spec_name
        with self.acquire_lock():
            snapshot = read_selected_snapshot(store, spec_name)
            record = RegistryRecord.load(store, spec_name) or self._infer_record_for_rebind(snapshot)
            check_ownership(store, spec_name, record, snapshot)
            # A complete copy of the previous registry also has any change that was made in MLflow.
            source = record if find_mismatch(record, snapshot) else snapshot
            for bundle_name, promotion in record.promotions.items():
                if bundle_name not in snapshot.versions:
                    bundle, tags = self._get_bundle_directory(bundle_name), {"promoted": "true"}
                    run_id = write_run(self._client, store, spec_name, bundle, promotion.day, promotion.metrics, tags)
                    write_version(self._client, store, spec_name, bundle, promotion, run_id)
            self._delete_expired_versions(record, snapshot)
            record.address = get_registry_address(store)
            self._write_champion(record, read_snapshot(self._client, spec_name), source.champion, source.held)

    def _infer_record_for_rebind(self, snapshot: RegistrySnapshot) -> RegistryRecord:
        """Infer the record from `snapshot` or, if that is incomplete, from the store's default SQLite registry.

        Refresh states do not record rollbacks, so only a registry shows which version is the champion.
        """
        record, database = infer_record(self._store, self._spec_name, snapshot), get_default_database(self._store)
        if find_mismatch(record, snapshot) and self._store.is_local and database.exists():
            return infer_record(self._store, self._spec_name, read_snapshot(connect_to_file(database), self._spec_name))
        return record

    @contextmanager
    def _lock_and_read_state(self) -> Iterator[tuple[RegistryRecord, RegistrySnapshot]]:
        with self.acquire_lock():
            yield self._read_verified_state()

    def _read_state(self) -> tuple[RegistryRecord, RegistrySnapshot]:
        # A spec that was never refreshed or promoted needs neither MLflow nor a tracking URI.
        if not files.exists(self._store.get_refreshes_directory(self._spec_name)):
            record = infer_record(self._store, self._spec_name, RegistrySnapshot())
            if not record.champion:
                return record, RegistrySnapshot()
        return self._read_verified_state()

    def _read_verified_state(self) -> tuple[RegistryRecord, RegistrySnapshot]:
        store, spec_name = self._store, self._spec_name
        while True:
            if record := RegistryRecord.load(store, spec_name):
                check_address(store, spec_name, record)
            snapshot = read_selected_snapshot(store, spec_name)
            # Readers take no lock, so retry if a promotion has changed the record meanwhile.
            if record == RegistryRecord.load(store, spec_name):
                break
        if record:
            check_contents(store, spec_name, record, snapshot)
            return record, snapshot
        record = infer_record(store, spec_name, snapshot)
        record.address = get_registry_address(store)
        check_contents(store, spec_name, record, snapshot)
        if record.champion:
            # Saving is optional, so that `status` works on a read-only store.
            with suppress(OSError), self.acquire_lock():
                if not RegistryRecord.load(store, spec_name):
                    record.save(store, spec_name)
        return record, snapshot

    def _make_versions(self, record: RegistryRecord, snapshot: RegistrySnapshot) -> dict[int, ModelVersion]:
        numbers = {name: number for name, number in snapshot.versions.items() if name in record.promotions}
        return {
            number: self._make_version(number, name, record, numbers.get(record.promotions[name].replaced or ""))
            for name, number in numbers.items()
        }

    def _make_version(
        self, number: int, bundle_name: str, record: RegistryRecord, replaced: int | None
    ) -> ModelVersion:
        promotion, bundle = record.promotions[bundle_name], self._get_bundle_directory(bundle_name)
        return ModelVersion(number, bundle, replaced, promotion.day, promotion.metrics, promotion.forced)

    def _get_bundle_directory(self, bundle_name: str) -> str:
        return f"{self._store.get_models_directory(self._spec_name)}/{bundle_name}"

    def _write_champion(
        self, record: RegistryRecord, snapshot: RegistrySnapshot, champion: str | None, held: bool
    ) -> None:
        """Write the champion and the hold to MLflow, and then to the store."""
        if champion:
            record.revision = max(record.revision, snapshot.revision) + 1
            self._client.set_registered_model_tag(self._spec_name, HELD_TAG, json.dumps(held))
            self._client.set_registered_model_alias(self._spec_name, CHAMPION_ALIAS, str(snapshot.versions[champion]))
            self._client.set_registered_model_tag(self._spec_name, REVISION_TAG, str(record.revision))
        record.champion, record.held = champion, held
        record.save(self._store, self._spec_name)

    def _delete_expired_versions(self, record: RegistryRecord, snapshot: RegistrySnapshot) -> None:
        for bundle_name in snapshot.versions.keys() & record.expired:
            self._client.delete_model_version(self._spec_name, str(snapshot.versions[bundle_name]))
