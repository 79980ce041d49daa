"""Selects the model that `score`, `explain` and `export` use."""

from dataclasses import dataclass
from os import PathLike

from ctr_models.bundle import read_bundle_info
from ctr_models.common import files
from jobs.registry.model_registry import ModelRegistry
from jobs.storage.store import Store
from jobs.training.runs import get_latest_bundle
from schemas.errors import UserError
from schemas.spec import Spec


@dataclass(frozen=True)
class SelectedModel:
    bundle: str  # The bundle's directory.
    version: int | None  # The registry version. None for a bundle that was given by directory or was last trained.
    is_champion: bool  # False if `version` is None.


def select_model(
    spec: Spec, store: Store, bundle: str | PathLike[str] | None = None, version: int | None = None
) -> SelectedModel:
    """Return the given `bundle` or registry `version`, else the champion, else the last trained model.

    `bundle` is used without connecting to the registry. Raises UserError if the model does not exist.
    """
    if bundle is not None and version is not None:
        raise UserError(f"Both a bundle ({bundle}) and a version ({version}) were given. Pass only one of them.")
    if bundle is not None:
        selected = SelectedModel(files.normalize_location(bundle), None, is_champion=False)
    else:
        selected = _select_in_store(spec, store, version)
    read_bundle_info(selected.bundle)
    return selected


def _select_in_store(spec: Spec, store: Store, version: int | None) -> SelectedModel:
    registry = ModelRegistry(store, spec.name)
    champion = registry.get_champion()
    if champion and version in (None, champion.version):
        return SelectedModel(champion.bundle, champion.version, is_champion=True)
    if version is None:
        return SelectedModel(get_latest_bundle(spec, store), None, is_champion=False)
    versions = registry.list_versions()
    if version in versions:
        return SelectedModel(versions[version].bundle, version, is_champion=False)
    if not versions:
        raise UserError(
            f"There is no version {version}: '{spec.name}' has no registered versions in {store.root}. "
            "Run `clickmill refresh` or `promote` first, or omit the version to use the last trained model."
        )
    cause = " It was removed; see refresh.keep_versions." if 0 < version < max(versions) else ""
    raise UserError(
        f"There is no version {version} of '{spec.name}'.{cause} Choose from: {', '.join(map(str, versions))}."
    )
