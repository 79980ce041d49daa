"""The workflow of `rebind`."""

from dataclasses import dataclass

from ctr_models.common import files
from jobs.storage.data_sources import DataSourceBindings
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.spec import Spec
lazy from jobs.refreshing.publishing import rebind_and_publish
lazy from jobs.registry.binding import describe_address
lazy from jobs.registry.model_registry import ModelRegistry


@dataclass(frozen=True)
class RebindResult:
    data: str | None  # The new data directory, if it was rebound.
    registry: str | None = None  # The registry's address, if it was rebound. Only then are the other fields set.
    champion: int | None = None
    bundle: str | None = None  # The champion's.


def run_rebind(spec: Spec, store: Store, data: str | None, rebind_registry: bool) -> RebindResult:
    if not (data or rebind_registry):
        raise UserError("Specify --data DIR, --registry or both.")
    store.check_exists()
    if data:
        data = files.normalize_location(data)
        if not files.exists(data):
            raise UserError(f"There is no directory {data}. Check --data.")
        with store.acquire_writer_lock():
            DataSourceBindings(store, spec.name).bind(data, [])
    if not rebind_registry:
        return RebindResult(data)
    rebind_and_publish(spec, store)
    registry = ModelRegistry(store, spec.name)
    address, champion = describe_address(store, registry.get_record().address), registry.get_champion()
    return RebindResult(data, address, champion.version, champion.bundle) if champion else RebindResult(data, address)
