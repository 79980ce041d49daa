"""Jobs on three hosts and S3, compared with one process on a local directory. infra/cluster.sh runs these tests."""

import json
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import boto3
import psutil
import pyarrow.fs
import pytest
import torch

import jobs
from ctr_models.bundle import RunPaths
from ctr_models.common import files
from jobs.feature_table.catalog import load_manifest
from jobs.storage.store import Store
from schemas.loading import load_spec
from tests.commands import run_clickmill
from tests.jobs.feature_table.random_logs import assert_same_rows, read_files
from tests.runs import load_merged_tensors

MASTER = os.environ.get("CLICKMILL_TEST_CLUSTER")
pytestmark = pytest.mark.skipif(not MASTER, reason="`make cluster` runs these")

DATA, STORE = "s3://clicks/data", "s3://clicks/store"
# The model has few ReLUs, because runs diverge if rounding moves a ReLU's input across zero. Even a different thread
# count can cause that.
SETTINGS = ["--set=model={name: dcin-attention, size: 4, layers: 1, heads: 1, head_size: 2, context_hidden: 2}"]
SETTINGS += ["--json"]
SETTINGS += ["--set=train={epochs: 1, checks_per_epoch: 1, batch_size: 64, checkpoint_steps: 10, precision: fp32}"]
# Copied before this process starts a local Spark session, which sets variables that bind Spark to loopback.
ENVIRONMENT = dict(os.environ)
HOSTS = "--hosts=node1:1,node2:1"


def submit_job(job, *arguments, event_directory=None):
    """Run `jobs/<job>.py` through spark-submit, and return its JSON output."""
    options = {"sql.shuffle.partitions": 4, "scheduler.minRegisteredResourcesRatio": 1, "cores.max": 2}
    if event_directory:
        options |= {"eventLog.enabled": "true", "eventLog.compress": "false", "eventLog.dir": event_directory}
    command = ["spark-submit", f"--master={MASTER}", *(f"--conf=spark.{key}={value}" for key, value in options.items())]
    command += [Path(jobs.__file__).with_name(f"{job}.py"), "avito", f"--store={STORE}", *SETTINGS, *arguments]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=ENVIRONMENT, timeout=600)
    assert process.returncode == 0, process.stdout
    return json.loads(next(line for line in process.stdout.splitlines() if line.startswith("{")))


def download_directory(location, directory):
    filesystem, path = files.resolve_location(location)
    for name in files.list_files(location):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.fs.copy_files(path, str(directory), source_filesystem=filesystem)
    return directory


def load_and_delete_bundle(result, directory):
    """Return the bundle's tensors and delete the bundle, so that the next test trains it again."""
    weights = load_merged_tensors(download_directory(result["bundle"], directory))
    files.remove_path(result["bundle"])
    return weights


@pytest.fixture(scope="module")
def local_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("local")
    assert run_clickmill("sample", "avito", directory / "data", "--rows=20000", "--days=6").text
    assert run_clickmill("run", "avito", "--data", directory / "data", "--store", directory / "store", *SETTINGS).json
    return directory


@pytest.fixture(scope="module")
def executor_hosts(tmp_path_factory):
    """The hosts that ran the feature job's tasks."""
    boto3.client("s3").create_bucket(Bucket="clicks")
    assert run_clickmill("sample", "avito", DATA, "--rows=20000", "--days=6").text
    directory = tmp_path_factory.mktemp("events")
    submit_job("features", f"--data={DATA}", event_directory=directory)
    events = [json.loads(line) for path in directory.rglob("events_*") for line in path.read_text().splitlines()]
    return {event["Task Info"]["Host"] for event in events if event["Event"] == "SparkListenerTaskEnd"}


@pytest.fixture(scope="module")
def two_host_run(executor_hosts, tmp_path_factory):
    result = run_clickmill("train", "avito", "--store", STORE, HOSTS, *SETTINGS).json
    weights = load_and_delete_bundle(result, tmp_path_factory.mktemp("two_hosts"))
    return SimpleNamespace(directory=result["bundle"], weights=weights)


def test_two_executors_build_the_same_table_as_one_process(local_directory, executor_hosts):
    spec = load_spec("avito")
    assert executor_hosts == {"10.77.0.2", "10.77.0.3"}
    assert_same_rows(
        *(read_files(load_manifest(spec, Store(str(store)))) for store in (STORE, local_directory / "store"))
    )


def test_workers_on_two_hosts_match_the_weights_of_one_process(two_host_run, tmp_path):
    expected = load_and_delete_bundle(run_clickmill("train", "avito", "--store", STORE, *SETTINGS).json, tmp_path)
    torch.testing.assert_close(two_host_run.weights, expected, rtol=1e-3, atol=1e-4)


def test_workers_on_spark_match_the_weights_of_workers_on_hosts(two_host_run, tmp_path):
    weights = load_and_delete_bundle(submit_job("train", "--on-spark", "--workers=2"), tmp_path)
    torch.testing.assert_close(weights, two_host_run.weights, rtol=1e-3, atol=1e-4)


def find_second_worker(run_directory):
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cmdline()[-2:] == ["ctr_models.distributed.child", run_directory] and (
                process.environ().get("HOROVOD_RANK") == "1"
            ):
                return process
    raise AssertionError("rank 1 has already exited")


def test_killed_worker_fails_the_job_and_the_resumed_run_matches_exactly(two_host_run, tmp_path):
    run_directory, expected = two_host_run.directory, two_host_run.weights
    command = ["clickmill", "train", "avito", "--store", STORE, HOSTS, *SETTINGS]
    with subprocess.Popen(command) as job:
        while not files.exists(f"{RunPaths(run_directory).work_directory}/progress.json"):
            assert job.poll() is None
            time.sleep(0.01)
        find_second_worker(run_directory).kill()
        assert job.wait(60) == 1
    rerun = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Resuming from step" in rerun.stderr
    torch.testing.assert_close(load_and_delete_bundle(json.loads(rerun.stdout), tmp_path), expected, rtol=0, atol=0)


def test_refresh_and_score_use_the_mlflow_server(executor_hosts):
    assert submit_job("refresh", f"--data={DATA}", "--date=2015-04-30", HOSTS)["champion"] == 1
    pages, output = f"{DATA}/testSearchStream.tsv", "s3://clicks/scores.parquet"
    submit_job("score", f"--data={DATA}", f"--input={pages}", f"--output={output}")
    context_ads = sum(line.split(b"\t")[4] == b"3" for line in files.read_bytes(pages).splitlines())
    assert files.open_parquet(output).read()["score"].to_pandas().between(0, 1).sum() == context_ads > 0
