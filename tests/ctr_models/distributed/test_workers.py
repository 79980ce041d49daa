"""Tests with real worker processes. Starting a worker takes seconds, so the tests share their runs."""

import math
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch

from ctr_models.bundle import load_bundle, read_bundle_info
from ctr_models.common.records import load_record
from ctr_models.data.epoch_plan import EpochPlan, RowGroupIndex
from ctr_models.data.reader import EpochReader
from ctr_models.data.splits import make_splits
from ctr_models.distributed.launch import prepare_run, run_training
from ctr_models.training.checkpoints import TrainState
from ctr_models.training.job import TrainingJob
from jobs.training.launchers import choose_launcher
from schemas.errors import RetryableError, UserError
from tests.outcomes import OUTCOME_SECTIONS, TARGETS, make_outcome_table
from tests.runs import load_merged_tensors, make_job
from tests.tables import SIGNALS, make_rows, make_spec, write_table

MODEL = {"name": "dcin-attention", "size": 4}
TRAIN = {"epochs": 2, "patience": 9, "batch_size": 32, "decay": 0.5, "checkpoint_steps": 5, "checks_per_epoch": 1}
SPLIT = {"valid_from": "2015-05-07", "test_from": "2015-05-08"}
TRAIN_ROW_COUNT = 1010


def make_worker_job(manifest, output_directory, warm_start=None, **train):
    spec = make_spec(model=MODEL, split=SPLIT, train=TRAIN | {"precision": "fp32", "device": "cpu"} | train)
    splits = make_splits(manifest, spec.split, spec.train.seed)
    return TrainingJob(manifest=manifest, spec=spec, splits=splits, output=str(output_directory), warm_start=warm_start)


def train_bundle(job, worker_count):
    run_training(job, worker_count)
    return job.output


def write_truncated_table(directory, log, train_row_count):
    rows, items = log
    return write_table(directory, pa.concat_tables([rows[:train_row_count], rows[TRAIN_ROW_COUNT:]]), items)


def copy_run(job, output_directory):
    shutil.copytree(job.output, output_directory, dirs_exist_ok=True)
    return job.model_copy(update={"output": str(output_directory)})


def assert_weights_close(bundle, expected_bundle):
    torch.testing.assert_close(load_merged_tensors(bundle), load_merged_tensors(expected_bundle), rtol=1e-3, atol=1e-4)


def find_workers(parent, run_directory):
    workers = []
    for process in parent.children():
        with suppress(psutil.Error):
            if run_directory in process.cmdline():
                workers.append(process)
    return workers


def wait_for_checkpoint(job, has_exited):
    while not Path(job.paths.work_directory, "progress.json").exists():
        assert not has_exited()
        time.sleep(0.005)


def get_listening_addresses(processes):
    sockets = [socket for process in processes for socket in process.net_connections("tcp")]
    return {socket.laddr for socket in sockets if socket.status == psutil.CONN_LISTEN}


@pytest.fixture(scope="module")
def log():
    """(rows, items): training days of 1,000 and 10 rows, then one validation day and one test day."""
    rows, items = make_rows(4400, signals=SIGNALS)
    days = rows["_time"].cast(pa.int64()).to_numpy() // 86_400_000_000
    indices = [np.flatnonzero(days == days[0] + day)[:count] for day, count in enumerate([1000, 10, 400, 100])]
    return rows.take(np.concatenate(indices)), items


@pytest.fixture(scope="module")
def manifest(log, tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("table"), *log)


@pytest.fixture(scope="module")
def one_worker_bundle(manifest, tmp_path_factory):
    return train_bundle(make_worker_job(manifest, tmp_path_factory.mktemp("one_worker")), 1)


@pytest.fixture(scope="module")
def two_worker_bundle(manifest, tmp_path_factory):
    return train_bundle(make_worker_job(manifest, tmp_path_factory.mktemp("two_workers")), 2)


@pytest.fixture(scope="module")
def killed_run(manifest, tmp_path_factory):
    """A run of two workers whose rank 1 was killed after the first checkpoint."""
    job, test_process = make_worker_job(manifest, tmp_path_factory.mktemp("killed")), psutil.Process()
    existing_addresses = get_listening_addresses([test_process])
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(run_training, job, 2)
        wait_for_checkpoint(job, future.done)
        workers = find_workers(test_process, job.output)
        second_worker = next(worker for worker in workers if worker.environ()["HOROVOD_RANK"] == "1")
        second_worker.suspend()
        addresses = get_listening_addresses([test_process, *workers]) - existing_addresses
        second_worker.kill()
        return SimpleNamespace(job=job, error=future.exception(timeout=60), listening_addresses=addresses)


def test_two_workers_match_the_weights_of_one_worker(one_worker_bundle, two_worker_bundle):
    info = read_bundle_info(two_worker_bundle)
    assert (info.details["workers"], info.train.rows, info.best_step) == (2, TRAIN_ROW_COUNT, 64)
    assert_weights_close(two_worker_bundle, one_worker_bundle)


def test_sharded_bundle_scores_in_one_process(one_worker_bundle, two_worker_bundle, log):
    scores, expected = (load_bundle(bundle).score(*log) for bundle in (two_worker_bundle, one_worker_bundle))
    assert expected.std() > 0.005
    np.testing.assert_allclose(scores, expected, atol=5e-5)


def test_four_workers_warm_start_from_two_with_batch_size_three(log, two_worker_bundle, tmp_path):
    """The training rows are one row group, and at every step one worker's batch is empty."""
    manifest = write_truncated_table(tmp_path / "table", log, 30)
    bundles = []
    for worker_count in (4, 1):
        job = make_worker_job(manifest, tmp_path / str(worker_count), two_worker_bundle, batch_size=3, epochs=1)
        bundles.append(train_bundle(job, worker_count))
    assert_weights_close(*bundles)


@pytest.mark.parametrize("world_size", [2, 4])
@pytest.mark.parametrize("row_count", [1010, 1000, 3], ids=["1,000 and 10 rows", "one row group", "three rows"])
def test_workers_read_each_row_once_and_take_equal_step_counts(log, tmp_path, world_size, row_count):
    manifest = write_truncated_table(tmp_path, log, row_count)
    plan = EpochPlan(RowGroupIndex.build(manifest, make_worker_job(manifest, tmp_path).splits.train), 32, (0,))
    row_ids = []
    for rank in range(world_size):
        buffers = list(EpochReader(manifest, ["id"], rank=rank, world_size=world_size).read_buffers(plan))
        assert sum(len(buffer.step_offsets) - 1 for buffer in buffers) == math.ceil(row_count / 32)
        row_ids += [row_id for buffer in buffers for row_id in buffer.rows["id"].to_pylist()]
    assert sorted(row_ids) == log[0]["id"][:row_count].to_pylist()


def test_torchrun_workers_match_the_weights_of_one_worker(manifest, one_worker_bundle, tmp_path):
    job = make_worker_job(manifest, tmp_path)
    prepare_run(job)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "ctr_models.distributed.worker"]
    subprocess.run([*torchrun, job.output], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
    assert read_bundle_info(job.output).details["workers"] == 2
    assert_weights_close(job.output, one_worker_bundle)


def test_killed_worker_fails_the_job_in_mid_epoch(killed_run):
    assert isinstance(killed_run.error, RetryableError)
    assert "Worker 1 exited with status -9" in str(killed_run.error)
    assert not find_workers(psutil.Process(), killed_run.job.output)
    assert 0 < load_record(TrainState, f"{killed_run.job.paths.work_directory}/progress.json").epoch_step < 32


def test_resumed_run_exactly_matches_an_uninterrupted_run(killed_run, two_worker_bundle, tmp_path, capfd):
    resumed_bundle = train_bundle(copy_run(killed_run.job, tmp_path), 2)
    assert "Resuming from step" in capfd.readouterr().err
    actual, expected = load_merged_tensors(resumed_bundle), load_merged_tensors(two_worker_bundle)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_one_worker_resumes_a_checkpoint_of_two_workers(killed_run, two_worker_bundle, tmp_path):
    assert_weights_close(train_bundle(copy_run(killed_run.job, tmp_path), 1), two_worker_bundle)


def test_local_workers_listen_on_loopback_only(killed_run):
    assert {address.ip for address in killed_run.listening_addresses} == {"127.0.0.1"}


def test_workers_exit_when_the_launcher_is_killed(manifest, tmp_path):
    job = make_worker_job(manifest, tmp_path, epochs=10_000, patience=10_000)
    prepare_run(job)
    program = "import sys; from ctr_models.distributed import launchers; launchers.launch_local_workers(sys.argv[1], 1)"
    with psutil.Popen([sys.executable, "-c", program, job.output], stderr=subprocess.PIPE) as launcher:
        wait_for_checkpoint(job, lambda: launcher.poll() is not None)
        (worker,) = find_workers(launcher, job.output)
        launcher.kill()
        try:
            launcher.communicate(timeout=60)  # The stderr pipe stays open until the worker exits.
        except subprocess.TimeoutExpired:
            worker.kill()
            raise


def test_user_error_in_a_worker_is_raised_by_the_launcher(manifest, tmp_path):
    with pytest.raises(UserError, match=r"Lower train\.learning_rate"):
        run_training(make_worker_job(manifest, tmp_path, learning_rate=1e30), 2)


@pytest.mark.parametrize(
    ("worker_count", "hosts", "message"),
    [(1, "gpu1", "gpu1:4,gpu2:4"), (1, "gpu1:0", "gpu1:4,gpu2:4"), (3, "gpu1:2,gpu2:2", "names 4 workers")],
)
def test_invalid_host_list_is_rejected(worker_count, hosts, message):
    with pytest.raises(UserError, match=message):
        choose_launcher(worker_count, hosts, False)


def test_two_workers_match_one_with_weights_and_targets(tmp_path):
    table, model = make_outcome_table(tmp_path, 1500), {"name": "dcnv2", "size": 4, "hidden": [8], "targets": TARGETS}
    sections = {"model": model, "train": {"half_life": "1d", "negative_rate": 0.5}, **OUTCOME_SECTIONS}
    bundles = [train_bundle(make_job(table, tmp_path / str(count), **sections), count) for count in (1, 2)]
    assert_weights_close(*bundles)
    rows, _ = make_rows(30)
    torch.testing.assert_close(*(load_bundle(bundle).score_targets(rows) for bundle in bundles), rtol=1e-2, atol=1e-4)
