"""Connections to MLflow: `MLFLOW_TRACKING_URI` or, by default, a SQLite file in a local store."""

import os
import re
from pathlib import Path

lazy from mlflow import MlflowClient
lazy from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
lazy from sqlalchemy import URL, make_url

from ctr_models.common import files
from jobs.registry.entities import RegistrySnapshot, read_snapshot
from jobs.registry.sqlite_snapshot import try_read_sqlite_snapshot
from jobs.storage.lock import acquire_lock
from jobs.storage.store import Store
from schemas.errors import UserError

TRACKING_VARIABLE = "MLFLOW_TRACKING_URI"
# With one of these, MLflow may read other rows than those of the default workspace in the tracking database.
_REDIRECTING_VARIABLES = ("MLFLOW_REGISTRY_URI", "MLFLOW_WORKSPACE")


def require_tracking(store: Store) -> None:
    """Raise `UserError` if the store is remote and no tracking URI is set."""
    if not store.is_local and not os.environ.get(TRACKING_VARIABLE):
        raise UserError(
            f"{store.root} is remote, so its registry needs a server or database. Set {TRACKING_VARIABLE}. "
            "If the store already has a registry, `clickmill status` names it."
        )


def get_registry_address(store: Store) -> str | None:
    """Return the normalized tracking URI without credentials, or None for the store's default SQLite file."""
    if not (uri := os.environ.get(TRACKING_VARIABLE)):
        return None
    if database := _get_sqlite_path(uri):
        return None if database == get_default_database(store).resolve() else _make_sqlite_uri(database)
    # An unescaped password can contain `?`, `/` or `@`, which URL parsers treat as delimiters.
    without_query = re.sub(r"\?[\w.-]+=.*", "", uri, flags=re.DOTALL)
    return re.sub(r"://.*@", "://", without_query, flags=re.DOTALL).rstrip("/")


def get_default_database(store: Store) -> Path:
    return Path(store.root, "mlflow.db")


def connect(store: Store) -> MlflowClient:
    """Connect to the registry that the environment selects. A missing SQLite file is created."""
    require_tracking(store)
    _configure_mlflow()
    if uri := os.environ.get(TRACKING_VARIABLE):
        return MlflowClient(uri)
    database = get_default_database(store)
    if not database.exists():
        _create_database(database)
    return connect_to_file(database)


def read_selected_snapshot(store: Store, spec_name: str) -> RegistrySnapshot:
    """Read `spec_name` from the registry that the environment selects, without creating or initializing a file."""
    require_tracking(store)
    database = _get_selected_database(store)
    if database and not (database.exists() and database.stat().st_size):
        return RegistrySnapshot()
    registry_file = get_registry_file(store)
    snapshot = try_read_sqlite_snapshot(registry_file, spec_name) if registry_file else None
    return snapshot or read_snapshot(connect(store), spec_name)


def get_registry_file(store: Store) -> Path | None:
    """Return the SQLite file whose default workspace is the selected registry, or None for any other registry."""
    return None if any(map(os.environ.get, _REDIRECTING_VARIABLES)) else _get_selected_database(store)


def connect_to_file(database: Path) -> MlflowClient:
    _configure_mlflow()
    return MlflowClient(_make_sqlite_uri(database), _make_sqlite_uri(database))


def _configure_mlflow() -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")


def _get_selected_database(store: Store) -> Path | None:
    uri = os.environ.get(TRACKING_VARIABLE)
    return _get_sqlite_path(uri) if uri else get_default_database(store)


def _get_sqlite_path(uri: str) -> Path | None:
    return Path(make_url(uri).database or "").resolve() if re.match(r"sqlite(\+\w+)?://", uri) else None


def _make_sqlite_uri(database: Path) -> str:
    return URL.create("sqlite", database=str(database)).render_as_string()


def _create_database(database: Path) -> None:
    """Create the file under a temporary name, because MLflow cannot resume an interrupted schema migration."""
    with acquire_lock(f"{database}.lock"):
        if not database.exists():
            with files.create_atomically(str(database)) as temporary_path:
                artifact_root = str(database.with_name("mlflow-artifacts"))
                SqlAlchemyStore(_make_sqlite_uri(Path(temporary_path)), artifact_root).engine.dispose()
