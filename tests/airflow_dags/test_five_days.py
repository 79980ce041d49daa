"""Five daily refreshes, of which the third has corrupted labels.

Airflow runs the first day, the corrupted day and the day after it, with spark-submit and the real commands. The other
two days are ordinary warm starts like the fourth, and run in this process to avoid starting a JVM for each.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from jobs.feature_table.catalog import load_manifest
from jobs.registry.model_registry import ModelRegistry
from jobs.storage.store import Store
from schemas.loading import load_spec
from tests.airflow_dags import airflow_process
from tests.commands import run_clickmill

DAYS = [datetime(2026, 3, 2, tzinfo=UTC) + timedelta(days=index) for index in range(5)]
CORRUPTED_DAY, SCORED_DAY, LAST_DAY = 2, 3, 4
AIRFLOW_DAYS = (0, CORRUPTED_DAY, SCORED_DAY)
ROWS_PER_DAY = 2000
COLUMNS = {"id": "long", "time": "timestamp", "user": "long", "ad": "long", "click": "int"}
SPEC = {
    "tables": {"log": {"path": "log-*.csv", "columns": COLUMNS}},
    "impressions": {"from": "log", "key": "id", "time": "time", "user": "user", "item": "ad", "label": "click"},
    "history": {"refresh": "1d"},
    "features": {"ad": {"category": "ad"}, "user": {"category": "user"}, "ad_ctr": {"feedback": "ad"}},
    "contexts": {"clicked": 3, "fields": ["ad"]},
    "model": {"name": "fm", "size": 4},
    "train": {"epochs": 2, "precision": "fp32"},
}
# The jobs are so small that the JVM's optimizing compiler would take most of their time.
SPARK_CONF = {
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    "spark.sql.shuffle.partitions": 1,
    "spark.ui.enabled": "false",
}


@dataclass
class RefreshedProject:
    directory: Path
    dag_runs: dict = field(default_factory=dict)  # By day index.
    champion_versions: list = field(default_factory=list)  # After each day.

    def __post_init__(self):
        self.spec_file, self.store_directory = self.directory / "shop.yaml", self.directory / "store"
        # Neither Jinja nor a shell may interpret this name.
        self.data_directory = self.directory / "raw {{ ds }} $HOME's"
        self.scoring_input = self.directory / f"pages-{DAYS[LAST_DAY].date()}.csv"
        self.cli_arguments = (self.spec_file, "--data", self.data_directory, "--store", self.store_directory)
        self.pipeline_settings = {
            "spec": str(self.spec_file),
            "data": str(self.data_directory),
            "store": str(self.store_directory),
            "spark": {"conf": SPARK_CONF},
        }
        self.registry = ModelRegistry(Store(str(self.store_directory)), "shop")

    def run_step(self, day_index, step, *options):
        """Run one refresh step in this process, and return its JSON result."""
        day = DAYS[day_index].date()
        return run_clickmill("refresh", *self.cli_arguments, "--date", day, "--step", step, "--json", *options).json


def make_impressions(day_index):
    rng = np.random.default_rng(day_index)
    ads = rng.integers(20, size=ROWS_PER_DAY)
    clicks = (rng.random(ROWS_PER_DAY) < 0.03 + 0.04 * ads).astype(int)
    offsets = pd.to_timedelta(np.sort(rng.integers(86_400, size=ROWS_PER_DAY)), "s")
    if day_index == CORRUPTED_DAY:
        # Shuffling preserves the day's volume and CTR, so only the champion's AUC reveals it.
        clicks = rng.permutation(clicks)
    return pd.DataFrame(
        {
            "id": day_index * ROWS_PER_DAY + np.arange(ROWS_PER_DAY),
            "time": DAYS[day_index].replace(tzinfo=None) + offsets,
            "ad": ads,
            "user": rng.integers(100, size=ROWS_PER_DAY),
            "click": clicks,
        }
    )


def write_day(data_directory, day_index, impressions):
    data_directory.mkdir(exist_ok=True)
    impressions.to_csv(data_directory / f"log-{DAYS[day_index].date()}.csv", index=False)


def read_features(spec_file, store_directory):
    manifest = load_manifest(load_spec(str(spec_file)), Store(str(store_directory)))
    return pd.concat(pd.read_parquet(file.path) for file in manifest.files).sort_values("id", ignore_index=True)


def read_scores(path):
    return pd.read_parquet(path).sort_values("id")["score"].to_numpy()


def read_store_files(store_directory):
    return {path: path.read_bytes() for path in store_directory.rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.fixture(scope="module")
def project(airflow, tmp_path_factory):
    directory = tmp_path_factory.mktemp("five_days")
    project = RefreshedProject(directory)
    project.spec_file.write_text(yaml.safe_dump(SPEC))
    make_impressions(LAST_DAY).drop(columns="click").to_csv(project.scoring_input, index=False)
    score_paths = {"input": f"{directory}/pages-{{next_day}}.csv", "output": f"{directory}/{{day}}"}
    airflow.add_pipeline("shop", **project.pipeline_settings, score=score_paths)
    for day_index, logical_date in enumerate(DAYS):
        write_day(project.data_directory, day_index, make_impressions(day_index))
        if day_index in AIRFLOW_DAYS:
            # The score task starts another JVM, so it runs on one day only.
            skipped_tasks = None if day_index == SCORED_DAY else "score"
            project.dag_runs[day_index] = airflow.run_dag("shop_daily", logical_date, skipped_tasks)
        else:
            for step in ("features", "train", "gate"):
                project.run_step(day_index, step)
        project.champion_versions.append(project.registry.get_champion().version)
    return project


def test_corrupted_day_fails_without_retry_and_is_not_promoted(project):
    assert [run.state for run in project.dag_runs.values()] == ["success", "failed", "success"]
    assert project.champion_versions == [1, 2, 2, 3, 4]
    run = project.dag_runs[CORRUPTED_DAY]
    assert (run.task_states["features"], run.try_counts["features"]) == ("failed", 1)
    assert (run.task_states["train"], run.task_states["score"]) == ("upstream_failed", "success")
    ((task_id, message),) = run.failures
    assert task_id == "features"
    assert "[auc_drop]" in message


def test_features_equal_a_full_build_with_null_labels_on_the_corrupted_day(project, tmp_path):
    for day_index in range(len(DAYS)):
        impressions = make_impressions(day_index)
        if day_index == CORRUPTED_DAY:
            impressions = impressions.assign(click=None)
        write_day(tmp_path / "raw", day_index, impressions)
    assert run_clickmill("features", project.spec_file, "--data", tmp_path / "raw", "--store", tmp_path / "store").text
    features = read_features(project.spec_file, project.store_directory)
    assert features["label"].isna().sum() == ROWS_PER_DAY
    pd.testing.assert_frame_equal(features, read_features(project.spec_file, tmp_path / "store"), rtol=0, atol=1e-6)


def test_retry_of_a_finished_step_changes_nothing(project):
    files_before = read_store_files(project.store_directory)
    for step in ("features", "train", "gate"):
        result = project.run_step(LAST_DAY, step)
        assert (result["promoted"], result["champion"]) == (False, 4)
    assert read_store_files(project.store_directory) == files_before


def test_rollback_restores_the_earlier_scores_exactly(project, tmp_path):
    def compute_scores():
        options = ("--input", project.scoring_input, "--output", tmp_path / "scores")
        assert run_clickmill("score", *project.cli_arguments, *options).text
        return read_scores(tmp_path / "scores")

    earlier_scores = read_scores(project.directory / str(DAYS[SCORED_DAY].date()))
    assert len(earlier_scores) == ROWS_PER_DAY
    assert not np.array_equal(compute_scores(), earlier_scores)
    try:
        result = run_clickmill("rollback", project.spec_file, "--store", project.store_directory, "--json").json
        assert result["champion"] == 3
        np.testing.assert_array_equal(compute_scores(), earlier_scores)
    finally:
        project.registry.set_champion(4)


def test_export_task_exports_the_champion(project, airflow, tmp_path):
    airflow.add_pipeline("exporting", **project.pipeline_settings, export=str(tmp_path))
    # Running its command in this process avoids starting another JVM.
    script, arguments = airflow.call(airflow_process.get_spark_arguments, "exporting_daily", "export", DAYS[0].date())
    result = run_clickmill(Path(script).stem, *arguments, "--json").json
    assert (result["version"], result["output"]) == (4, str(tmp_path))


def test_gate_fails_if_the_train_task_succeeds_without_a_bundle(project, airflow):
    project.run_step(LAST_DAY, "features", "--full")
    airflow.add_pipeline("noop", **project.pipeline_settings, train={"launcher": ["true"]})
    run = airflow.run_dag("noop_weekly", DAYS[LAST_DAY], "features")
    assert (run.state, run.task_states["train"], run.task_states["gate"]) == ("failed", "success", "failed")
    assert "No challenger has been trained" in run.failures[0][1]
    assert project.registry.get_champion().version == 4
