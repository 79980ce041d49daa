"""Builds that run concurrently, are killed, or run under spark-submit in another time zone."""

import os
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

import jobs
from ctr_models.data.epoch_plan import EpochPlan, RowGroupIndex
from ctr_models.data.reader import EpochReader
from ctr_models.data.row_filter import RowFilter
from jobs.feature_table.catalog import open_feature_table
from jobs.storage.store import Store
from tests.jobs.feature_table.random_logs import (
    SPEC,
    assert_same_rows,
    get_date,
    make_random_log,
    make_spec,
    read_table,
)
from tests.jobs.feature_table.reference import compute_reference_table


@pytest.fixture
def random_log(tmp_path):
    log = make_random_log(8)
    log.write_files(tmp_path / "data")
    (tmp_path / "shop.yaml").write_text(SPEC)
    return log


def start_build(directory, *command, through, **environment):
    arguments = ["shop.yaml", "--data=data", "--store=store", f"--through={through}"]
    return subprocess.Popen([*command, *arguments], cwd=directory, env=os.environ | environment, start_new_session=True)


def wait_for_path(process, directory, pattern):
    while not any(directory.glob(pattern)):
        assert process.poll() is None
        time.sleep(0.001)


def test_build_waits_for_concurrent_spark_submit_build_in_another_time_zone(build_table, random_log, tmp_path):
    # With -S, the executors' Python can import the dependencies but not this repository, as on a cluster.
    python, site_packages = tmp_path / "python", sysconfig.get_path("purelib")
    python.write_text(f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{site_packages}" exec {sys.executable} -S "$@"\n')
    python.chmod(0o755)
    assert subprocess.run([python, "-c", "import jobs"], cwd=tmp_path, capture_output=True).returncode
    command = [Path(sys.executable).with_name("spark-submit"), "--master=local[1]", "--conf=spark.ui.enabled=false"]
    command += [Path(jobs.__file__).with_name("features.py")]
    environment = {
        "PYSPARK_PYTHON": str(python),
        "PYSPARK_DRIVER_PYTHON": sys.executable,
        "SPARK_LOCAL_IP": "127.0.0.1",
        "TZ": "Pacific/Auckland",
    }
    with start_build(tmp_path, *command, through=get_date(2), **environment) as process:
        wait_for_path(process, tmp_path, "store/ingested")
        manifest = build_table(make_spec())
    assert (process.returncode, manifest.version) == (0, 1)
    assert_same_rows(read_table(manifest), compute_reference_table(make_spec(), random_log))


def test_killed_build_commits_nothing_and_rerun_matches_reference(build_table, random_log, tmp_path):
    spec = make_spec()
    committed = build_table(spec, through=get_date(1))
    with start_build(tmp_path, sys.executable, "-m", "jobs.cli", "features", through=get_date(9)) as process:
        wait_for_path(process, tmp_path, f"store/features/*/{get_date(2)}/*.parquet")
        os.killpg(process.pid, signal.SIGKILL)
    assert open_feature_table(spec, Store(str(tmp_path / "store"))).load_latest()[0] == committed.version
    assert_same_rows(read_table(build_table(spec)), compute_reference_table(spec, random_log))


def test_rebuilt_day_is_read_once_by_training_and_by_spark(build_table, random_log, spark):
    spec = make_spec()
    build_table(spec)
    pinned = build_table(spec, rebuild_from=get_date(3))
    epoch_plan = EpochPlan(RowGroupIndex.build(pinned, RowFilter()), 32, (0,))
    latest = build_table(spec, rebuild_from=get_date(3))
    assert latest.version == 2
    expected = compute_reference_table(spec, random_log)

    buffers = EpochReader(pinned, spec.impressions.key).read_buffers(epoch_plan)
    training_keys = sorted((row["view"], row["ad"]) for buffer in buffers for row in buffer.rows.to_pylist())
    assert training_keys == sorted(key for key, row in expected.items() if row["label"] is not None)

    spark_rows = spark.read.format("delta").load(latest.table).collect()
    spark_keys = sorted((row["view"], row["ad"], row["_day"]) for row in spark_rows)
    assert spark_keys == sorted((*key, row["_time"].date()) for key, row in expected.items())
