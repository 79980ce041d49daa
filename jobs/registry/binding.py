"""Verifies that the registry selected by the environment is the one that the store has recorded."""

from jobs.registry.entities import CHAMPION_ALIAS, RegistrySnapshot
from jobs.registry.records import RegistryRecord
from jobs.registry.tracking import TRACKING_VARIABLE, get_default_database, get_registry_address
from jobs.storage.store import Store
from schemas.errors import UserError


def describe_address(store: Store, address: str | None) -> str:
    return address or str(get_default_database(store))


def check_address(store: Store, spec_name: str, record: RegistryRecord) -> None:
    """Raise `UserError` if the environment selects a registry other than `record.address`."""
    if (address := get_registry_address(store)) == record.address:
        return
    actual = f"is {address}" if address else "is not set"
    hint = f"Set {TRACKING_VARIABLE} to the recorded registry" if record.address else f"Unset {TRACKING_VARIABLE}"
    raise UserError(
        f"The registry of '{spec_name}' is {describe_address(store, record.address)}, but {TRACKING_VARIABLE} "
        f"{actual}. {hint}. If the registry has moved, run {_format_rebind_command(store)}."
    )


def check_ownership(store: Store, spec_name: str, record: RegistryRecord, snapshot: RegistrySnapshot) -> None:
    """Raise `UserError` if `snapshot` has versions that this store did not promote."""
    recorded_bundles = {*record.promotions, *record.expired}
    foreign_versions = [str(version) for bundle, version in snapshot.versions.items() if bundle not in recorded_bundles]
    if foreign_versions:
        raise UserError(
            f"The registry {describe_address(store, get_registry_address(store))} has versions of '{spec_name}' that "
            f"were not promoted from {store.root}: {', '.join(foreign_versions)}. Check --store and "
            f"{TRACKING_VARIABLE}. If another store uses that name, change the spec's `name`; otherwise delete those "
            f"versions in MLflow. To move to another registry, set {TRACKING_VARIABLE} and run "
            f"{_format_rebind_command(store)}."
        )


def check_contents(store: Store, spec_name: str, record: RegistryRecord, snapshot: RegistrySnapshot) -> None:
    """Raise `UserError` unless the versions, the alias and the revision in `snapshot` agree with `record`."""
    check_ownership(store, spec_name, record, snapshot)
    if mismatch := find_mismatch(record, snapshot):
        raise UserError(
            f"The registry {describe_address(store, get_registry_address(store))} does not match the records of "
            f"'{spec_name}' in {store.root}: {mismatch}. Check {TRACKING_VARIABLE}, or run "
            f"{_format_rebind_command(store)} to restore the versions and the champion from the store's records."
        )


def find_mismatch(record: RegistryRecord, snapshot: RegistrySnapshot) -> str | None:
    """Describe the first disagreement. The alias may point to any recorded promotion, since users can move it."""
    if record.champion and record.champion not in snapshot.versions:
        return f"it has no version of the promoted bundle {record.champion}"
    if snapshot.revision < record.revision:
        return f"it is an older copy, at revision {snapshot.revision} instead of {record.revision}"
    if snapshot.champion_version is None:
        return f"the alias `{CHAMPION_ALIAS}` is missing" if record.champion else None
    if snapshot.champion not in record.promotions:
        return f"the alias `{CHAMPION_ALIAS}` points to version {snapshot.champion_version}, which the store lacks"
    return None


def _format_rebind_command(store: Store) -> str:
    return f"`clickmill rebind SPEC --store {store.root} --registry`"
