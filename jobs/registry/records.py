"""The store's record of a spec's registry and promotions, in which bundles are identified by directory name."""

from typing import Self

from pydantic import BaseModel

from ctr_models.common.records import load_optional_record, save_record
from jobs.storage.store import Store
from schemas.base import VersionedRecord


class PromotionRecord(BaseModel):
    day: str  # An ISO date.
    metrics: dict[str, float] = {}  # Empty if the bundle could not be evaluated.
    replaced: str | None = None  # The previous champion.
    forced: bool = False


class RegistryRecord(VersionedRecord):
    address: str | None = None  # The tracking URI without credentials. None means the store's SQLite file.
    revision: int = 0  # Counts changes of `champion` and `held`. A registry with a lower revision is an older copy.
    champion: str | None = None
    held: bool = False  # Whether `rollback --hold` has pinned the champion.
    promotions: dict[str, PromotionRecord] = {}  # By bundle, oldest first.
    expired: list[str] = []  # Promoted bundles that retention has removed from `promotions`.

    @classmethod
    def load(cls, store: Store, spec_name: str) -> Self | None:
        return load_optional_record(cls, _get_location(store, spec_name))

    def save(self, store: Store, spec_name: str) -> None:
        save_record(_get_location(store, spec_name), self)


def _get_location(store: Store, spec_name: str) -> str:
    return f"{store.get_refreshes_directory(spec_name)}/registry.json"
