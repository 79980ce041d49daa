"""Makes each version's source resolve to its bundle, so that MLflow can load `models:/NAME/VERSION`.

MLflow's API cannot change a source, and a tracking server rejects a local path as one. There are three cases:

- In a SQLite registry, the source is set to the bundle with SQL. This also follows a store that has moved.
- In another registry, a bundle on S3 is registered as the source.
- Otherwise the source is the version's run, whose artifacts are an `MLmodel` file with the bundle's location.
"""

import sqlite3
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import yaml
lazy from mlflow import MlflowClient
lazy from mlflow.entities.model_registry import ModelVersion

from ctr_models.common import files
from ctr_models.common.progress import logger
from jobs.registry.sqlite_snapshot import MODEL_FILTER
from schemas.base import compute_config_hash

MLMODEL_FILE = "MLmodel"
REQUIREMENTS_FILE = "requirements.txt"
BUNDLE_CONFIG_KEY = "bundle"  # The key of the bundle's location in the `python_function` flavor's `config`.

_MLMODEL_HASH_TAG = "mlmodel_hash"
_SQLITE_TIMEOUT_SECONDS = 60


def update_sqlite_sources(database: Path, spec_name: str, bundles: Mapping[int, str]) -> None:
    """Set the source of each version in `bundles` to its bundle. The file is not written if none differs."""
    sources = {version: bundle if "://" in bundle else Path(bundle).as_uri() for version, bundle in bundles.items()}
    with closing(sqlite3.connect(database, timeout=_SQLITE_TIMEOUT_SECONDS)) as connection, connection:
        connection.executemany(
            f"UPDATE model_versions SET source = ?, storage_location = ? WHERE {MODEL_FILTER} "
            "AND version = ? AND source != ?",
            [(source, source, spec_name, version, source) for version, source in sources.items()],
        )


def update_run_sources(client: MlflowClient, spec_name: str, bundles: Mapping[int, str]) -> None:
    """Log the `MLmodel` file of each version in `bundles` to the run that is its source, unless that is up to date."""
    for entry in client.search_model_versions(f"name = '{spec_name}'"):
        bundle = bundles.get(int(entry.version))
        if not bundle or not files.exists(f"{bundle}/{MLMODEL_FILE}"):
            continue
        if entry.run_id and entry.source == f"runs:/{entry.run_id}":
            _log_model_files(client, entry, entry.run_id, bundle)
        elif files.normalize_location(entry.source or "") != bundle:
            logger.warning(
                "MLflow loads version %s from %s, but its bundle is now %s. Delete the registered model '%s' in "
                "MLflow, and run `clickmill rebind --registry`.",
                *(entry.version, entry.source, bundle, spec_name),
            )


def _log_model_files(client: MlflowClient, entry: ModelVersion, run_id: str, bundle: str) -> None:
    model = yaml.safe_load(files.read_bytes(f"{bundle}/{MLMODEL_FILE}"))
    model["flavors"]["python_function"]["config"] = {BUNDLE_CONFIG_KEY: bundle}
    if (model_hash := compute_config_hash(model)) == entry.tags.get(_MLMODEL_HASH_TAG):
        return
    try:
        client.log_text(run_id, files.read_bytes(f"{bundle}/{REQUIREMENTS_FILE}").decode(), REQUIREMENTS_FILE)
        client.log_text(run_id, yaml.safe_dump(model, sort_keys=False), MLMODEL_FILE)
    except Exception as error:  # Each artifact store has its own exception types. None may block a rollback.
        logger.warning(
            "MLflow cannot load version %s, because writing the artifacts of run %s failed: %s. "
            "The next refresh retries.",
            *(entry.version, run_id, error),
        )
    else:
        client.set_model_version_tag(entry.name, entry.version, _MLMODEL_HASH_TAG, model_hash)
