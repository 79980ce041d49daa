"""Trains every model on generated tables whose true click probabilities are known."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pyarrow as pa
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from ctr_models.bundle import load_bundle
from ctr_models.data.splits import make_splits
from ctr_models.distributed import launchers
from ctr_models.distributed.launch import prepare_run, run_training
from ctr_models.inference.batch_prediction import predict_batches
from ctr_models.models import MODELS, load_model_class
from ctr_models.training.job import TrainingJob
from tests.manual import read_code_blocks
from tests.tables import make_spec, make_table

SMALL_MODEL_SETTINGS = {"hidden": [32, 16], "second_hidden": [16], "word_size": 16}
TRAIN_SETTINGS = {
    "epochs": 3,
    "batch_size": 128,
    "learning_rate": 0.005,
    "embedding_learning_rate": 0.1,
    "precision": "fp32",
}

# Trains all run directories in its arguments, so that the workers start only once.
WORKER_SCRIPT = """
import sys
from ctr_models.bundle import RunPaths
from ctr_models.distributed.worker import init_process_group
from ctr_models.training.job import TrainingJob
from ctr_models.training.trainer import train_network

group = init_process_group()
for run_directory in sys.argv[1:]:
    train_network(TrainingJob.load(RunPaths(run_directory)), group)
group.shutdown()
"""


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return make_table(tmp_path_factory.mktemp("table"), signals=["ad", "price"])


def make_job(name, table, output_directory, **settings):
    config_fields = load_model_class(name).Config.model_fields
    defaults = {key: value for key, value in SMALL_MODEL_SETTINGS.items() if key in config_fields}
    model = {"name": name, **defaults, **settings}
    spec = make_spec(model=model, train=TRAIN_SETTINGS, split={"fractions": [0.6, 0.1, 0.3]})
    return TrainingJob(manifest=table, spec=spec, splits=make_splits(table, spec.split), output=str(output_directory))


def score_split(job, split):
    batches = predict_batches(load_bundle(job.output), job.manifest, split, ["label", "truth"])
    return pa.concat_tables(batches).to_pydict()


def measure_relative_auc(job):
    """Train `job` if necessary, and return its test AUC, scaled so that chance is 0 and the oracle is 1."""
    run_training(job)
    rows = score_split(job, job.splits.test)
    return (roc_auc_score(rows["label"], rows["score"]) - 0.5) / (roc_auc_score(rows["label"], rows["truth"]) - 0.5)


@pytest.mark.parametrize("name", MODELS)
def test_model_learns_and_scores_the_same_after_loading(name, table, tmp_path):
    job = make_job(name, table, tmp_path)
    assert measure_relative_auc(job) > 0.8
    rows = score_split(job, job.splits.valid)
    best_logloss = min(result.valid_logloss for result in load_bundle(job.output).info.curve)
    assert log_loss(rows["label"], rows["score"]) == pytest.approx(best_logloss, abs=1e-6)


@pytest.mark.parametrize(
    ("signal", "baseline", "capable_models"),
    [
        ("cross", "lr", ["fm", "dfin", "dcnv2", "finalmlp"]),
        ("clicked", "dfin", ["context-pooling", "context-attention", "dcin-pooling", "dcin-attention"]),
    ],
)
def test_signal_is_learned_only_by_models_that_can_represent_it(signal, baseline, capable_models, tmp_path):
    table = make_table(tmp_path / "table", row_count=9000, signals=[signal])
    aucs = {name: measure_relative_auc(make_job(name, table, tmp_path / name)) for name in [baseline, *capable_models]}
    assert aucs.pop(baseline) < 0.2
    assert min(aucs.values()) > 0.7, aucs


def test_tafm_needs_its_text_encoders_to_learn_from_titles(tmp_path):
    table = make_table(tmp_path / "table", signals=["title"])
    features = ["title", "site", "device"]  # The ad's id is excluded, because it determines the title.
    full_job = make_job("tafm", table, tmp_path / "full", features=features)
    ablated_job = make_job("tafm", table, tmp_path / "ablated", features=features, without=["lstm", "bilstm", "cnn"])
    assert measure_relative_auc(full_job) > 0.7
    assert measure_relative_auc(ablated_job) < 0.2


def test_documented_custom_model_learns(table, tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text(read_code_blocks("models.md", "python")[0])
    monkeypatch.syspath_prepend(tmp_path)
    assert measure_relative_auc(make_job("my_models:Summed", table, tmp_path / "run", gain=2)) > 0.8


def test_every_model_learns_on_two_workers(table, tmp_path):
    pytest.importorskip("horovod")
    jobs = {name: make_job(name, table, tmp_path / name) for name in MODELS}
    for job in jobs.values():
        prepare_run(job)
    command = [sys.executable, "-c", WORKER_SCRIPT, *(job.output for job in jobs.values())]
    with launchers.serve_rendezvous() as port, ExitStack() as stack:
        workers = []
        for rank in range(2):
            environment = os.environ | launchers.make_worker_environment(rank, 2, port) | {"OMP_NUM_THREADS": "1"}
            workers.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(workers[-1].kill)
        assert [worker.wait(600) for worker in workers] == [0, 0]
    for name, job in jobs.items():
        assert load_bundle(job.output).info.details["workers"] == 2
        assert measure_relative_auc(job) > 0.8, name
