"""Keeps the registered versions loadable by MLflow: exports each into its bundle, and renews the champion's export.

A bundle is exported before the alias `champion` moves to it.
"""

from ctr_models.bundle import RunPaths
from ctr_models.common import files
from ctr_models.common.progress import logger
from jobs.registry.model_registry import ModelRegistry
from jobs.registry.sources import MLMODEL_FILE
from jobs.registry.versions import load_training_spec
from jobs.serving.mlflow_model import EXPORT_DIRECTORY, is_mlflow_model, write_mlflow_model, write_unservable_model
from jobs.storage.data_sources import DataSourceBindings
from jobs.storage.lock import acquire_lock
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.spec import Spec
lazy from jobs.ingestion.pipeline import ingest_tables
lazy from jobs.serving.exporter import export_model


def publish_bundle(spec: Spec, store: Store, bundle: str) -> None:
    """Create or renew the MLflow model in `bundle`.

    If it cannot be exported, log a warning. It then keeps an earlier export, or its loader raises the reason.
    """
    if not files.exists(RunPaths(bundle).record_file):
        return
    with acquire_lock(f"{bundle}.lock"):
        if not spec.refresh.export:
            if not is_mlflow_model(bundle):
                write_unservable_model(bundle, "It was not exported, because refresh.export is false.")
            return
        try:
            export_model(spec, store, f"{bundle}/{EXPORT_DIRECTORY}", bundle=bundle)
        except UserError as error:
            if is_mlflow_model(bundle):
                logger.warning("Cannot renew the export of %s, so MLflow loads the previous one: %s", bundle, error)
            else:
                logger.warning("Cannot export %s, so MLflow cannot load it: %s", bundle, error)
                write_unservable_model(bundle, str(error))
        else:
            write_mlflow_model(bundle)


def publish_new_champion(spec: Spec, store: Store, bundle: str) -> None:
    """Like `publish_bundle`, outside a refresh.

    Refreshes ingest only the tables of `spec` and of the champion, so a bundle with other tables first catches up.
    """
    if spec.refresh.export:
        try:
            _ingest_model_tables(spec, store, bundle)
        except UserError as error:
            logger.warning("The export of %s may be stale, because ingesting its tables failed: %s", bundle, error)
    publish_bundle(spec, store, bundle)


def _ingest_model_tables(spec: Spec, store: Store, bundle: str) -> None:
    model_spec, bindings = load_training_spec(bundle, spec), DataSourceBindings(store, spec.name)
    sections = {"tables", "impressions"}
    if bindings.binding and model_spec.model_dump(include=sections) != spec.model_dump(include=sections):
        ingest_tables(model_spec, bindings.get_data_directory(), store)


def publish_versions(spec: Spec, store: Store, registry: ModelRegistry) -> None:
    """Renew the champion's export, and export the versions that have no `MLmodel` file.

    The caller holds the refresh lock or the registry lock, either of which keeps retention from deleting a bundle.
    """
    if not (champion := registry.get_champion()):
        return
    publish_bundle(spec, store, champion.bundle)
    for version in registry.list_versions().values():
        if not files.exists(f"{version.bundle}/{MLMODEL_FILE}"):
            publish_bundle(spec, store, version.bundle)
    registry.update_sources()


def roll_back(spec: Spec, store: Store, target_version: int | None, hold: bool) -> None:
    """Make `target_version` the champion, by default the version that it replaced. `hold` also pins it."""
    registry = ModelRegistry(store, spec.name)
    with registry.acquire_lock():
        target = registry.find_rollback_target(target_version)
        publish_new_champion(spec, store, target.bundle)
        registry.roll_back(target, hold)


def rebind_and_publish(spec: Spec, store: Store) -> None:
    """Bind the store to the registry that the environment selects, and make its versions loadable from there."""
    registry = ModelRegistry(store, spec.name)
    with registry.acquire_lock():
        registry.rebind()
        publish_versions(spec, store, registry)
