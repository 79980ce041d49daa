"""A refresh that is killed, and two refreshes that run concurrently."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from ctr_models.bundle import load_bundle
from ctr_models.inference.batch_prediction import predict_batches
from jobs.feature_table.catalog import load_manifest
from jobs.refreshing.steps import DailyRefresh
from jobs.registry.model_registry import ModelRegistry
from jobs.serving.mlflow_model import is_mlflow_model
from tests.jobs.feature_table.random_logs import assert_same_rows, read_files
from tests.jobs.refreshing import run_and_kill
from tests.jobs.refreshing.helpers import get_champion
from tests.shop import ShopProject, get_date

# Each step is interrupted after these numbers of writes to the store.
WRITE_COUNTS = {"features": (1, 4, 6), "train": (5, 8, 9), "gate": (1, 5, 6, 7, 9)}


def compute_champion_scores(shop):
    scorer, manifest = load_bundle(get_champion(shop).bundle), load_manifest(shop.load_spec(), shop.store)
    return np.sort(pa.concat_tables(predict_batches(scorer, manifest, None, []))["score"].to_numpy())


def read_feature_rows(shop):
    return read_files(load_manifest(shop.load_spec(), shop.store))


def copy_project(shop, directory):
    return ShopProject(shutil.copytree(shop.directory, directory))


def start_refresh(shop, python_arguments, *options):
    arguments = ["refresh", *shop.cli_arguments, "--date", str(get_date(3)), "--json", *options]
    return subprocess.Popen(
        [sys.executable, *python_arguments, *arguments], start_new_session=True, stdout=subprocess.PIPE
    )


def test_interrupted_step_leaves_a_champion_and_the_rerun_completes(shop, tmp_path):
    shop.write_day(3)
    refresh, interrupted_shops = DailyRefresh(shop.load_spec(), shop.store, get_date(3), False), []

    def copy_partial_store(write_count):
        if write_count in WRITE_COUNTS["features"]:
            interrupted_shops.append(copy_project(shop, tmp_path / f"features-{write_count}"))

    # A copy that is taken after a write has the files that a kill at that point leaves, and needs no new JVM.
    with pytest.MonkeyPatch.context() as patch:
        run_and_kill.add_write_callback(copy_partial_store, patch.setattr)
        refresh.run_features_step(shop.data_directory)
    assert len(interrupted_shops) == len(WRITE_COUNTS["features"])

    # These steps use a real kill, because a checkpoint is resumed only at the path where it was written.
    for step, run_step in (("train", refresh.run_train_step), ("gate", refresh.run_gate_step)):
        for write_count in WRITE_COUNTS[step]:
            killed_shop = copy_project(shop, tmp_path / f"{step}-{write_count}")
            with start_refresh(killed_shop, [run_and_kill.__file__, str(write_count)], "--step", step) as process:
                assert process.wait() == -signal.SIGKILL, (step, write_count)
            interrupted_shops.append(killed_shop)
        run_step()

    expected_scores, expected_rows = compute_champion_scores(shop), read_feature_rows(shop)
    for interrupted_shop in interrupted_shops:
        assert np.isfinite(compute_champion_scores(interrupted_shop)).all()
        assert is_mlflow_model(get_champion(interrupted_shop).bundle)
        interrupted_shop.run_refresh(3)
        assert is_mlflow_model(get_champion(interrupted_shop).bundle)
        assert list(ModelRegistry(interrupted_shop.store, "shop").list_versions()) == [1, 2]
        assert_same_rows(read_feature_rows(interrupted_shop), expected_rows)
        np.testing.assert_allclose(compute_champion_scores(interrupted_shop), expected_scores, atol=1e-4)


def test_concurrent_refreshes_are_serialized_and_promote_once(shop):
    shop.write_day(3)
    processes = [start_refresh(shop, ["-m", "jobs.cli"]) for _ in range(2)]
    results = [json.loads(process.communicate()[0]) for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert sorted((result["promoted"], result["champion"]) for result in results) == [(False, 2), (True, 2)]
