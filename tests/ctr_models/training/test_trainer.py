import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import log_loss

from ctr_models.bundle import load_bundle, read_bundle_info
from ctr_models.data.row_filter import scan_rows
from ctr_models.distributed.launch import prepare_run, run_training
from ctr_models.training.step import TrainStep
from schemas.errors import UserError
from schemas.training import EncodingConfig, TrainConfig
from tests.runs import MODEL_CONFIG, compute_auc_gap, load_best_tensors, make_job, score_test_rows, train_job
from tests.tables import make_hashes, make_rows, make_table, replace_columns, write_table


@pytest.fixture
def step_log(monkeypatch):
    """Record each step's batch size, and raise KeyboardInterrupt once `max_steps` steps have been recorded."""
    log, train_on_batch = SimpleNamespace(batch_sizes=[], max_steps=None), TrainStep.train_on_batch

    def record_step(train_step, objective, batch, *args, **kwargs):
        if len(log.batch_sizes) == log.max_steps:
            raise KeyboardInterrupt
        log.batch_sizes.append(batch.row_count)
        return train_on_batch(train_step, objective, batch, *args, **kwargs)

    monkeypatch.setattr(TrainStep, "train_on_batch", record_step)
    return log


@pytest.mark.parametrize(
    ("model", "batch_size", "epochs"),
    [
        (MODEL_CONFIG | {"dropout": 0.2}, 451, 5),  # Step 10 is in mid-epoch.
        (MODEL_CONFIG, 181, 2),  # Step 10 ends an epoch.
        ({"name": "fdnn", "hidden": [4, 4], "pretrain": True}, 451, 3),  # Step 10 follows pretraining.
    ],
)
def test_resuming_at_step_10_exactly_matches_an_uninterrupted_run(table, tmp_path, step_log, model, batch_size, epochs):
    train = {"batch_size": batch_size, "epochs": epochs, "decay": 0.5, "checkpoint_steps": 5, "patience": 99}
    sections = {"model": model, "train": train, "split": {"fractions": [0.6, 0, 0.4]}}
    uninterrupted = train_job(table, tmp_path / "uninterrupted", **sections)
    assert len(step_log.batch_sizes) == 20
    step_log.max_steps = 31
    with pytest.raises(KeyboardInterrupt):
        train_job(table, tmp_path / "interrupted", **sections)
    step_log.max_steps = None
    resumed = train_job(table, tmp_path / "interrupted", **sections)
    assert len(step_log.batch_sizes) == 20 + 11 + 10
    assert read_bundle_info(resumed.output).best_step == 20
    losses = [[result.train_loss for result in read_bundle_info(job.output).curve] for job in (uninterrupted, resumed)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-12)
    torch.testing.assert_close(load_best_tensors(resumed), load_best_tensors(uninterrupted), rtol=0, atol=0)


def test_unfinished_run_of_another_job_is_rejected(table, tmp_path):
    prepare_run(make_job(table, tmp_path))
    with pytest.raises(UserError, match="unfinished run of another job"):
        train_job(table, tmp_path, train={"seed": 1})


@pytest.mark.parametrize("patience", [2, 99])
def test_best_checkpoint_is_retained_when_a_high_cardinality_id_overfits(tmp_path, patience):
    rows, items = make_rows(3000, signals=["ad"])
    users = np.sort(make_hashes("user", 2500))[np.random.default_rng(0).integers(2500, size=3000)]
    table = write_table(tmp_path, replace_columns(rows, user=users), items)
    train = {"epochs": 5, "patience": patience, "checks_per_epoch": 2, "embedding_learning_rate": 0.5}
    job = train_job(table, tmp_path / "run", train=train, encoding={"min_count": 1})
    scorer = load_bundle(job.output)
    losses = [result.valid_logloss for result in scorer.info.curve]
    assert losses[-1] > min(losses) + 0.001
    assert len(losses) == min(10, np.argmin(losses) + 1 + patience)
    valid = pa.concat_tables(scan_rows(table, job.splits.valid, ["label", *scorer.model.columns]))
    assert log_loss(valid["label"].to_numpy(), scorer.score(valid)) == pytest.approx(min(losses), abs=1e-6)
    assert os.listdir(job.paths.weights_directory) == [str(scorer.info.best_step)]


def test_regression_stops_training_at_the_same_step_after_resuming(tmp_path, step_log):
    rows, items = make_rows(6000, signals=["ad"])
    table = write_table(tmp_path, replace_columns(rows, user=np.random.default_rng(0).integers(5000, size=6000)), items)
    train = {"epochs": 5, "patience": 99, "checks_per_epoch": 2, "embedding_learning_rate": 0.5}
    sections = {"train": train | {"stop_on_regression": True}, "encoding": {"min_count": 1}}
    expected = read_bundle_info(train_job(table, tmp_path / "uninterrupted", **sections).output)
    assert 1 < expected.curve[-1].epoch < 3
    assert expected.best_step < expected.curve[-1].step
    step_log.max_steps = 2 * len(step_log.batch_sizes) - 1
    with pytest.raises(KeyboardInterrupt):
        train_job(table, tmp_path / "interrupted", **sections)
    step_log.max_steps = None
    resumed = read_bundle_info(train_job(table, tmp_path / "interrupted", **sections).output)
    assert [result.valid_logloss for result in resumed.curve] == [result.valid_logloss for result in expected.curve]


TRAIN_VALUES = {
    "seed": (0, 1),
    "epochs": (1, 2),
    "valid_rows": (100, 300),
    "negative_rate": (1, 0.5),
    "half_life": (None, "1d"),
    "batch_size": (256, 300),
    "learning_rate": (0.01, 0.02),
    "embedding_learning_rate": (0.1, 0.2),
    "decay": (1, 0.5),
    "l2": (0, 0.01),
    "embedding_l2": (0, 1),
    "averaging": (1, 100),
    "precision": ("fp32", "bf16"),
}
ENCODING_VALUES = {
    "min_count": (1, 10),
    "max_ids": (10, 1000),
    "buckets": (None, 50),
    "signed": (False, True),
    "transform": ("none", "log"),
    "scale": ("bins", "standard"),
    "bins": (4, 16),
}
# These do not change the scores of a short run, and have separate tests.
OTHER_SETTINGS = {
    "patience",
    "stop_on_regression",
    "checks_per_epoch",
    "checkpoint_steps",
    "device",
    "reader",
    "compile",
    "graphs",
    "threads",
}


def test_value_tables_cover_every_setting():
    assert set(TrainConfig.model_fields) == set(TRAIN_VALUES) | OTHER_SETTINGS
    assert set(EncodingConfig.model_fields) == set(ENCODING_VALUES)


@pytest.mark.parametrize("key", [*TRAIN_VALUES, *ENCODING_VALUES, "dropout"])
def test_each_setting_changes_the_scores(table, tmp_path, key):
    section, values = ("train", TRAIN_VALUES) if key in TRAIN_VALUES else ("encoding", ENCODING_VALUES)
    base_settings = {"signed": {"buckets": 50}, "bins": {"scale": "bins"}}.get(key, {})
    if key == "dropout":
        section, values, base_settings = "model", {key: (0, 0.3)}, MODEL_CONFIG
    first_scores, second_scores = (
        score_test_rows(train_job(table, tmp_path / str(value), **{section: base_settings | {key: value}})).score
        for value in values[key]
    )
    assert (first_scores - second_scores).abs().max() > 1e-5


def test_fixed_seed_gives_identical_scores_in_another_process(table, tmp_path):
    model = {"name": "dcin-attention", "size": 4, "layers": 1, "dropout": 0.1}
    local_job, subprocess_job = (make_job(table, tmp_path / name, model=model) for name in ("local", "subprocess"))
    prepare_run(subprocess_job)
    environment = os.environ | {"PYTHONHASHSEED": "123", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, "-m", "ctr_models.distributed.worker", subprocess_job.output]
    subprocess.run(command, env=environment, check=True)
    run_training(local_job)
    assert score_test_rows(local_job).equals(score_test_rows(subprocess_job))


@pytest.mark.parametrize("scale", ["bins", "standard", "minmax"])
@pytest.mark.parametrize("shift", [0, 1e9])
def test_model_learns_despite_outliers_and_non_finite_values(tmp_path, scale, shift):
    rows, items = make_rows(3000, signals=["price"])
    prices = np.log(rows["price"].to_numpy()) + shift
    prices[::100] = np.resize([np.nan, np.inf, -np.inf, -5, 1e30], 30)
    table = write_table(tmp_path, replace_columns(rows, price=prices), items)
    model, train = MODEL_CONFIG | {"features": ["price", "site"]}, {"epochs": 12, "batch_size": 128, "patience": 12}
    job = train_job(table, tmp_path / "run", model=model, train=train, encoding={"scale": scale})
    assert compute_auc_gap(job) < 0.03


@pytest.mark.parametrize("fractions", [[0.7, 0, 0.3], [0.5, 0.2, 0.3]])
def test_negative_downsampling_is_corrected_with_and_without_validation_rows(tmp_path, step_log, fractions):
    table = make_table(tmp_path, 20_000, signals=["ad"], base_logit=-3)
    model, train = MODEL_CONFIG | {"features": ["ad", "site"]}, {"negative_rate": 0.1, "epochs": 3, "patience": 99}
    job = train_job(table, tmp_path / "run", model=model, train=train, split={"fractions": fractions})
    counts, rows = read_bundle_info(job.output).train, score_test_rows(job)
    assert sum(step_log.batch_sizes) / 3 == pytest.approx(counts.clicks + (counts.rows - counts.clicks) / 10, abs=5)
    assert rows.score.mean() == pytest.approx(rows.truth.mean(), rel=0.15)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": MODEL_CONFIG | {"size": 4096}, "encoding": {"buckets": 300_000_000}}, "table needs .* GiB"),
        ({"encoding": {"buckets": 2**30}}, "would exceed 2,147,483,647 rows"),
        ({"train": {"learning_rate": 1e30}}, "no longer finite"),
        ({"split": {"method": "random"}}, "leak test labels into training through ad_ctr"),
        pytest.param(
            {"train": {"device": "cuda"}},
            "detects no GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is available"),
        ),
    ],
)
def test_invalid_run_raises_user_error_and_writes_no_bundle(table, tmp_path, sections, message):
    with pytest.raises(UserError, match=message):
        train_job(table, tmp_path, **sections)
    with pytest.raises(UserError, match="no finished model"):
        load_bundle(tmp_path)
