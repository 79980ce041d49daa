"""Complete refreshes: warm starts, quarantine, spec changes, rollback and retention."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from ctr_models.bundle import load_bundle
from jobs.feature_table.builder import build_features
from jobs.feature_table.catalog import load_manifest
from jobs.refreshing.gate import GateReason
from jobs.refreshing.steps import StepReason
from jobs.registry.model_registry import ModelRegistry
from jobs.registry.tracking import connect
from jobs.storage.store import Store
from schemas.timing import MICROSECONDS_PER_DAY, to_epoch_day
from tests.commands import run_clickmill
from tests.jobs.feature_table.random_logs import assert_same_rows, read_files
from tests.jobs.refreshing.helpers import count_labels, get_champion, run_store_command
from tests.shop import get_date, make_impressions


def shuffle_labels(rows):
    return rows.assign(click=np.random.default_rng(0).permutation(rows["click"]))


def test_skipped_day_is_included_in_the_warm_start_and_a_rerun_changes_nothing(shop):
    first = get_champion(shop)
    shop.write_day(3)
    shop.write_day(4)
    assert run_clickmill("refresh", *shop.cli_arguments, "--date", get_date(4), "--json").json["champion"] == 2
    second = get_champion(shop)
    before, after = first.info.splits, second.info.splits
    assert second.info.warm_start == first.bundle
    assert after.train.start == before.train.end < before.valid.end
    assert after.train.end == after.valid.start > to_epoch_day(get_date(4)) * MICROSECONDS_PER_DAY
    assert after.valid.end == after.test.start
    assert (second.info.train.rows, second.info.valid.rows, second.metrics["rows"]) == (3600, 360, 360)

    registered = connect(shop.store).get_model_version_by_alias("shop", "champion")
    assert registered.tags["delta_version"] == str(load_manifest(shop.load_spec(), shop.store).version)
    run = connect(shop.store).get_run(registered.run_id).data
    assert run.params["spec_hash"] == registered.tags["spec_hash"]
    assert run.metrics["gate_auc"] == second.metrics["auc"] > 0.65

    modification_times = shop.get_modification_times()
    rerun = run_clickmill("refresh", *shop.cli_arguments, "--date", get_date(4), "--json").json
    assert (rerun["promoted"], rerun["champion"]) == (False, 2)
    assert shop.get_modification_times() == modification_times
    assert not shop.run_refresh(3).is_promoted
    assert get_champion(shop).version == 2


def test_failed_days_are_quarantined_until_redelivered_or_accepted(shop):
    result = run_clickmill("refresh", *shop.cli_arguments, "--date", get_date(3), "--json")
    assert result.exit_status == 2
    assert '"promoted": false' in result.stdout
    assert "[missing_day]" in result.stderr

    shop.write_day(3, make_impressions(3).iloc[:900])
    shop.write_day(4, shuffle_labels(make_impressions(4)))
    shop.write_day(5, make_impressions(5).assign(click=0))
    shop.write_day(6)
    assert shop.run_refresh(6).is_promoted
    messages = run_store_command(shop, "status", "--json").json["quarantined"]
    assert list(messages) == [str(get_date(index)) for index in (3, 4, 5)]
    for message, reason in zip(messages.values(), ("low_volume", "auc_drop", "no_clicks"), strict=True):
        assert f"[{reason}]" in message
    assert "[no_clicks]" in run_store_command(shop, "status").text
    excluding_spec = shop.load_spec(f"exclude.days=[{get_date(3)}, {get_date(4)}, {get_date(5)}]")
    expected = build_features(excluding_spec, shop.data_directory, Store(str(shop.directory / "expected")))
    assert_same_rows(
        read_files(build_features(shop.load_spec(), shop.data_directory, shop.store)), read_files(expected)
    )
    assert shop.run_refresh(5).is_quarantined

    shop.write_day(4)
    assert not shop.run_refresh(3, accept=True).is_quarantined
    assert not shop.run_refresh(6).is_quarantined
    assert [count_labels(shop, shop.load_spec(), index) for index in (3, 4, 5)] == [900, 1800, 0]


def test_changed_spec_is_compared_with_the_champion_by_key(shop):
    shop.write_day(3)
    result = shop.run_refresh(3, "features={position: {category: slot}}", "contexts={}", "model={name: deepfm}")
    assert (result.is_promoted, result.reason) == (False, GateReason.WORSE_LOGLOSS)
    assert count_labels(shop, shop.load_spec(), 3) == 1800, "the champion's table was not extended"

    shop.write_day(4)
    overrides = ["features.person={category: user}", "refresh={window_days: 4, keep_versions: 2, keep_days: 0}"]
    assert shop.run_refresh(4, *overrides).is_promoted
    assert get_champion(shop).info.warm_start is None
    assert get_champion(shop).info.splits.train.start == to_epoch_day(get_date(1)) * MICROSECONDS_PER_DAY
    tables = Path(shop.store.root, "features")
    assert {path.name for path in tables.iterdir()} == {
        shop.load_spec().definition_hash,
        shop.load_spec(*overrides).definition_hash,
    }

    # A full retrain on the same day is also gated on rows that the day's champion was not fitted on.
    fitted_end = get_champion(shop).info.splits.valid.end
    assert shop.run_refresh(4, *overrides, "train.seed=1", full=True).is_promoted
    assert get_champion(shop).info.splits.test.start >= fitted_end
    versions = ModelRegistry(shop.store, "shop").list_versions()
    assert list(versions) == [2, 3]
    assert {str(path) for path in Path(shop.store.get_models_directory("shop")).iterdir() if path.is_dir()} == {
        version.bundle for version in versions.values()
    }
    assert [path.name for path in tables.iterdir()] == [shop.load_spec(*overrides).definition_hash]
    for version in versions.values():
        assert load_bundle(version.bundle).info.model == "dcin-pooling"


def test_rollback_restores_the_scores_and_hold_pins_the_champion(shop):
    def compute_scores():
        paths = "--input", f"{shop.data_directory}/shown-2.csv", "--output", shop.directory / "s.parquet"
        assert run_clickmill("score", *shop.cli_arguments, *paths).text
        return pd.read_parquet(shop.directory / "s.parquet").set_index(["view", "ad"]).sort_index()["score"]

    def run_rollback(*options):
        return run_store_command(shop, "rollback", "--json", *options)

    assert "no version before version 1" in run_rollback().error_message
    earlier_scores = compute_scores()
    shop.write_day(3)
    assert shop.run_refresh(3, "refresh.keep_days=0").is_promoted
    assert not compute_scores().equals(earlier_scores)
    assert run_rollback("--hold").json == {"champion": 1, "held": True}
    assert compute_scores().equals(earlier_scores)

    shop.write_day(4)
    assert shop.run_refresh(4).reason == StepReason.CHAMPION_PINNED
    assert run_rollback("--release").json == {"champion": 1, "held": False}
    assert shop.run_refresh(4).is_promoted
    assert (get_champion(shop).version, get_champion(shop).replaced) == (3, 1)
    assert run_rollback("--to", 2).json["champion"] == 2


def test_retention_removes_replaced_files_and_no_others(shop):
    def list_data_files():
        return {str(path) for path in Path(manifest.table).glob("20*/*.parquet")}

    shop.write_day(3)
    build_features(shop.load_spec(), shop.data_directory, shop.store)
    shop.write_day(3, make_impressions(3).iloc[3:])
    assert shop.run_refresh(3).is_promoted
    manifest = load_manifest(shop.load_spec(), shop.store)
    assert list_data_files() > {file.path for file in manifest.files}

    for path in Path(manifest.table).rglob("*"):
        os.utime(path, (0, 0))
    shop.write_day(4)
    assert shop.run_refresh(4).is_promoted
    manifest = load_manifest(shop.load_spec(), shop.store)
    assert list_data_files() == {file.path for file in manifest.files}
    assert len(read_files(manifest)) == 5 * 1800 - 3


def test_step_fails_if_the_previous_step_has_not_run(shop):
    def run_step(name):
        return run_clickmill("refresh", *shop.cli_arguments, "--date", get_date(3), "--step", name)

    shop.write_day(3)
    assert "--step features" in run_step("train").error_message
    assert "ready" in run_step("features").text
    assert "--step train" in run_step("gate").error_message


def test_remote_store_requires_a_tracking_uri(shop, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    result = run_clickmill(
        "refresh", shop.spec_file, "--data", shop.data_directory, "--store", "s3://store", "--date", get_date(3)
    )
    assert "MLFLOW_TRACKING_URI" in result.error_message
