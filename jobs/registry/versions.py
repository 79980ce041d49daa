"""A promoted model version, and the spec under which it reads its feature table."""

from dataclasses import dataclass
from functools import cached_property

from ctr_models.bundle import BundleInfo, read_bundle_info
from ctr_models.common.progress import logger
from schemas.errors import UserError
from schemas.serving import copy_fixed_values
from schemas.spec import Spec


@dataclass(frozen=True)
class ModelVersion:
    version: int
    bundle: str  # The bundle's directory.
    replaced: int | None  # The previous champion's version, unless retention has removed it.
    day: str  # An ISO date.
    metrics: dict[str, float]  # On the gate slice. A forced version may have none.
    forced: bool = False

    @cached_property
    def info(self) -> BundleInfo:
        return read_bundle_info(self.bundle)


def try_read_bundle_info(bundle: str) -> BundleInfo | None:
    """Return None, and log a warning, if the record of `bundle` is missing or damaged."""
    try:
        return read_bundle_info(bundle)
    except (UserError, ValueError) as error:
        logger.warning("Cannot read the bundle %s: %s", bundle, error)
        return None


def load_training_spec(bundle: str, current_spec: Spec) -> Spec:
    """Return the spec that `bundle` was trained with, which identifies its feature table.

    The name, the exclusions, `serve_as` and the operational settings are taken from `current_spec`.
    """
    spec = copy_fixed_values(Spec.from_stored_dict(read_bundle_info(bundle).spec, bundle), current_spec)
    limits = {name: table.max_unreadable for name, table in current_spec.tables.items()}
    tables = {
        name: table.model_copy(update={"max_unreadable": limits.get(name, table.max_unreadable)})
        for name, table in spec.tables.items()
    }
    # `may_miss` is set but never cleared, because it is an input to the hash of a table stored in format 1.
    optional_joins = {join.name for join in current_spec.impressions.join if join.may_miss}
    joins = [
        join.model_copy(update={"may_miss": True}) if join.name in optional_joins else join
        for join in spec.impressions.join
    ]
    current_settings = {key: getattr(current_spec, key) for key in ("name", "exclude", "refresh", "submission")}
    impressions = spec.impressions.model_copy(update={"join": joins})
    return spec.model_copy(update=current_settings | {"tables": tables, "impressions": impressions})
