"""Reads a registered model directly from MLflow's SQLite tables, because importing MLflow takes seconds."""

import sqlite3
from contextlib import closing
from pathlib import Path

from jobs.registry.entities import RegistrySnapshot

MODEL_FILTER = "workspace = 'default' AND name = ?"
_QUERIES = (
    f"SELECT name FROM registered_models WHERE {MODEL_FILTER}",
    f"SELECT alias, version FROM registered_model_aliases WHERE {MODEL_FILTER}",
    f"SELECT key, value FROM registered_model_tags WHERE {MODEL_FILTER}",
    "SELECT version, key, value FROM model_version_tags JOIN model_versions USING (workspace, name, version) "
    f"WHERE {MODEL_FILTER} AND current_stage != 'Deleted_Internal'",
)


def try_read_sqlite_snapshot(database: Path, spec_name: str) -> RegistrySnapshot | None:
    """Return None if `database` cannot be queried, as when it needs recovery or has another version's schema."""
    try:
        with closing(sqlite3.connect(f"{database.resolve().as_uri()}?mode=ro", uri=True)) as connection:
            connection.execute("BEGIN")
            models, aliases, model_tags, version_tags = (
                connection.execute(query, [spec_name]).fetchall() for query in _QUERIES
            )
    except sqlite3.Error:
        return None
    if not models:
        return RegistrySnapshot()
    tags_by_version: dict[int, dict[str, str]] = {}
    for version, key, value in version_tags:
        tags_by_version.setdefault(version, {})[key] = value
    return RegistrySnapshot.from_tags(dict(aliases), dict(model_tags), tags_by_version)
