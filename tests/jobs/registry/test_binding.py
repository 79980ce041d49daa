"""A store rejects every registry except the recorded one. The release fixture starts without `registry.json`."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient

from jobs.registry.tracking import get_registry_address
from jobs.storage.store import Store
from tests.commands import run_clickmill
from tests.release.archive import LAST_DATE, NEXT_DATE, unpack_release


@pytest.fixture(scope="module")
def release_template(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("release_template"))


@pytest.fixture
def release(release_template, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return type(release_template)(shutil.copytree(release_template.root, tmp_path / "release"))


def run_command(release, name, *options):
    return run_clickmill(name, *release.store_arguments, "--json", *options)


def get_champion_bundle(release):
    status = run_command(release, "status").json
    return next(entry["bundle"] for entry in status["versions"] if entry["version"] == status["champion"])


def get_database(release):
    return release.root / "store/mlflow.db"


def open_client(database):
    return MlflowClient(f"sqlite:///{database}", f"sqlite:///{database}")


def copy_database(source, target):
    with closing(sqlite3.connect(source)) as reader, closing(sqlite3.connect(target)) as writer:
        reader.backup(writer)


def get_modification_times(release):
    return {path: path.stat().st_mtime_ns for path in release.root.rglob("*") if path.is_file()}


def assert_commands_fail(release, message):
    before, bundle = get_modification_times(release), release.get_bundles()["lr"]
    score_options = ["--input", release.root / "requests.csv", "--output", release.root / "scores.csv"]
    for name, *options in (
        ["status"],
        ["rollback"],
        ["promote", "--bundle", bundle, "--force"],
        ["score", "--data", release.data, *score_options],
    ):
        error_message = run_command(release, name, *options).error_message
        assert message in error_message
        assert "rebind" in error_message
    assert get_modification_times(release) == before

    # A refresh keeps the tables up to date before it fails.
    assert message in run_command(release, "refresh", "--data", release.data, "--date", LAST_DATE).error_message
    after = get_modification_times(release)
    assert before.keys() <= after.keys()
    changed = {path.relative_to(release.store.root) for path in after if before.get(path) != after[path]}
    assert not [path for path in changed if path.parts[0] in ("models", "mlflow.db") or path.name == "registry.json"]


def delete_database(database):
    database.unlink()


def delete_model(database):
    open_client(database).delete_registered_model("shop")


def delete_alias(database):
    open_client(database).delete_registered_model_alias("shop", "champion")


@pytest.mark.parametrize("is_bound", [False, True])
@pytest.mark.parametrize("damage", [delete_database, delete_model, delete_alias])
def test_lost_registry_is_rejected_until_rebind_restores_it(damage, is_bound, release, release_template):
    if is_bound:
        assert run_command(release, "rollback", "--hold").json["champion"] == 1
        # Move the store, because MLflow caches its connections by URI.
        release = type(release)(release.root.rename(release.root.with_name("moved")))
    versions = open_client(release_template.root / "store/mlflow.db").search_model_versions()
    expected = next(entry.tags["bundle"] for entry in versions if int(entry.version) == (1 if is_bound else 2))
    damage(get_database(release))
    assert_commands_fail(release, "does not match")

    if damage is delete_database:
        # Creating MLflow's schema takes seconds.
        shutil.copy(get_database(release_template), get_database(release))
        delete_model(get_database(release))
    assert run_command(release, "rebind", "--registry").text
    assert Path(get_champion_bundle(release)).name == expected
    status = run_command(release, "status").json
    assert (len(status["versions"]), status["held"]) == (2, is_bound)


@pytest.mark.parametrize("is_bound", [False, True])
def test_rebind_to_an_empty_registry_keeps_a_rollback(is_bound, release, tmp_path, monkeypatch):
    open_client(get_database(release)).set_registered_model_alias("shop", "champion", "1")
    expected = open_client(get_database(release)).get_model_version("shop", "1").tags["bundle"]
    if is_bound:
        assert run_command(release, "status").json["champion"] == 1
    other_database = shutil.copy(get_database(release), tmp_path / "other.db")
    delete_model(other_database)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{other_database}")
    assert_commands_fail(release, str(other_database))

    assert run_command(release, "rebind", "--registry").json["registry"] == f"sqlite:///{other_database}"
    assert open_client(other_database).get_model_version_by_alias("shop", "champion").tags["bundle"] == expected
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert_commands_fail(release, f"is sqlite:///{other_database}, but MLFLOW_TRACKING_URI is not set")


def test_backup_from_before_a_rollback_is_rejected(release, tmp_path):
    copy_database(get_database(release), tmp_path / "backup.db")
    assert run_command(release, "rollback").json["champion"] == 1
    copy_database(tmp_path / "backup.db", get_database(release))
    assert_commands_fail(release, "older copy")
    assert run_command(release, "rebind", "--registry").json["champion"] == 1


def test_manually_registered_version_cannot_be_the_champion(release):
    assert run_command(release, "status").json["champion"] == 2
    client = open_client(get_database(release))
    client.create_model_version("shop", "s3://models/other")
    assert run_command(release, "status").json["champion"] == 2
    client.set_registered_model_alias("shop", "champion", "3")
    assert_commands_fail(release, "version 3")


def test_new_store_rejects_the_registered_model_of_another_store(release, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{get_database(release)}")
    store = tmp_path / "new"
    result = run_clickmill("refresh", release.spec_file, "--data", release.data, "--store", store, "--date", NEXT_DATE)
    assert "were not promoted from" in result.error_message
    assert not list(store.rglob("*.json"))
    assert (
        "were not promoted from"
        in run_clickmill("rebind", release.spec_file, "--store", store, "--registry").error_message
    )


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("https://alice:secret@mlflow.invalid/", "https://mlflow.invalid"),
        ("postgresql://alice:s/e?c@ret@db.invalid:5432/mlflow", "postgresql://db.invalid:5432/mlflow"),
        ("mysql://db.invalid/mlflow?password=sec@ret", "mysql://db.invalid/mlflow"),
        ("sqlite:///store/mlflow.db", None),
    ],
)
def test_recorded_address_has_no_credentials(uri, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert get_registry_address(Store("store")) == expected
