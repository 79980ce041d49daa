import sqlite3
from contextlib import closing

import pytest

from jobs.registry.entities import read_snapshot
from jobs.registry.sqlite_snapshot import try_read_sqlite_snapshot
from jobs.registry.tracking import connect_to_file, get_default_database, read_selected_snapshot
from tests.release.archive import unpack_release


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return unpack_release(tmp_path).store


def test_snapshot_equals_mlflows_after_each_change(store):
    database = get_default_database(store)
    client = connect_to_file(database)
    snapshots = []
    for change, *arguments in [
        (client.create_registered_model, "other"),
        (client.set_registered_model_alias, "shop", "champion", "1"),
        (client.set_registered_model_tag, "shop", "held", "true"),
        (client.set_registered_model_tag, "shop", "revision", "7"),
        (client.create_model_version, "shop", "s3://models/manual", None, {"author": "alice"}),
        (client.create_model_version, "other", "s3://models/other", None, {"bundle": "other"}),
        (client.delete_model_version, "shop", "1"),
        (client.delete_registered_model, "shop"),
    ]:
        change(*arguments)
        snapshots.append(try_read_sqlite_snapshot(database, "shop"))
        assert snapshots[-1] == read_snapshot(client, "shop")
    assert [snapshot.champion_version for snapshot in snapshots] == [2, 1, 1, 1, 1, 1, None, None]


def test_mlflow_reads_the_registry_if_the_direct_query_fails(store, monkeypatch):
    expected = read_selected_snapshot(store, "shop")
    monkeypatch.setattr("jobs.registry.sqlite_snapshot._QUERIES", ["SELECT * FROM renamed_table WHERE name = ?"])
    assert read_selected_snapshot(store, "shop") == expected


def test_file_without_mlflows_tables_has_no_snapshot(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE registered_models (name TEXT)")
    assert try_read_sqlite_snapshot(tmp_path / "other.db", "shop") is None
