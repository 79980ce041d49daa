"""Tests that need a CUDA GPU. Of Clickmill's packages, they import only `ctr_models` and `schemas`."""

import pytest
import torch

from ctr_models.bundle import read_bundle_info
from ctr_models.common.process_group import ProcessGroup
from ctr_models.data.epoch_plan import EpochPlan
from ctr_models.distributed.launch import prepare_run
from ctr_models.models import MODELS, deepfm
from ctr_models.models.deepfm import DeepFM
from ctr_models.training.checkpoints import CheckpointManager
from ctr_models.training.trainer import Trainer
from tests.outcomes import OUTCOME_SECTIONS, TARGETS, make_outcome_table
from tests.runs import compute_auc_gap, load_merged_tensors, make_job, score_test_rows, train_job
from tests.tables import make_table

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return make_table(tmp_path_factory.mktemp("table"), signals=["ad", "price"])


@pytest.mark.parametrize(("name", "compiled"), [*((name, False) for name in MODELS), ("dcin-attention", True)])
def test_every_model_learns_on_cuda_with_automatic_precision(table, tmp_path, name, compiled):
    train = {"device": "auto", "precision": "auto", "epochs": 4, "batch_size": 128, "learning_rate": 0.003}
    job = train_job(table, tmp_path, model={"name": name}, train=train | {"compile": compiled})
    assert read_bundle_info(job.output).details["device"] == "cuda"
    assert compute_auc_gap(job) < 0.07


@pytest.mark.parametrize("name", ["deepfm", "dcin-attention", "tafm"])
@pytest.mark.parametrize(("graphs", "compiled"), [(False, False), (False, True), (True, False), (True, True)])
def test_cuda_and_cpu_validation_logloss_match(table, tmp_path, name, graphs, compiled):
    model = {"name": name, "dropout": 0}
    train_configs = [{"device": "cpu"}, {"device": "cuda", "graphs": graphs, "compile": compiled}]
    jobs = [train_job(table, tmp_path / train["device"], model=model, train=train) for train in train_configs]
    cpu_losses, cuda_losses = ([result.valid_logloss for result in read_bundle_info(job.output).curve] for job in jobs)
    assert cuda_losses == pytest.approx(cpu_losses, abs=2e-3)


@pytest.mark.parametrize("name", ["dcnv2", "ple"])
@pytest.mark.parametrize(("graphs", "compiled"), [(False, False), (True, False), (True, True)])
def test_cuda_and_cpu_match_with_weights_and_targets(tmp_path, name, graphs, compiled):
    table, scores = make_outcome_table(tmp_path, 6000), []
    for train in ({"device": "cpu"}, {"device": "cuda", "graphs": graphs, "compile": compiled}):
        sections = {
            "model": {"name": name, "targets": TARGETS},
            "train": train | {"half_life": "2d", "learning_rate": 1e-3},
        }
        scores.append(score_test_rows(train_job(table, tmp_path / train["device"], **sections, **OUTCOME_SECTIONS)))
    assert ((scores[0] - scores[1]).abs().mean() <= 0.01 * scores[0].mean()).all()


def create_step_and_batches(table, output_directory, name, **train):
    """Return a `TrainStep` that uses CUDA graphs, and one epoch of (packed batch, global batch size)."""
    job = make_job(table, output_directory, model={"name": name}, train={"device": "cuda", "graphs": True, **train})
    prepare_run(job)
    trainer = Trainer(job, ProcessGroup())
    plan = EpochPlan(trainer.train_index, trainer.batch_size, (0,))
    return trainer.train_step, list(trainer.loader.iterate_steps(plan, training=True))


@pytest.mark.parametrize("name", MODELS)
def test_graph_replay_matches_eager_steps(table, tmp_path, name):
    """Dropout and sampling are enabled, and the learning rates change at every step."""
    results = []
    for use_graphs in (True, False):
        train_step, batches = create_step_and_batches(table, tmp_path, name, learning_rate=1e-4)
        losses = []
        for objective in [*train_step.network.pretraining(), train_step.network.loss]:
            for step, (packed_batch, batch_size) in enumerate(batches):
                train_step.seed_generator(step)
                batch = packed_batch if use_graphs else packed_batch.to(train_step.device)
                losses.append(train_step.train_on_batch(objective, batch, batch_size, 0.8**step, True).item())
        assert bool(train_step.graphs) == use_graphs
        tables = [table.data for table in train_step.embedder.tables.values()]
        results.append([losses, train_step.ema_network.state_dict(), tables])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["deepfm", "dcin-attention", "tafm"])
@pytest.mark.parametrize("use_graphs", [True, False])
def test_step_does_not_synchronize_with_the_gpu(table, tmp_path, name, use_graphs):
    train_step, batches = create_step_and_batches(table, tmp_path, name, precision="auto")
    try:
        for packed_batch, batch_size in batches:
            batch = packed_batch if use_graphs else packed_batch.to(train_step.device)
            train_step.train_on_batch(train_step.network.loss, batch, batch_size, 1.0, True)
            torch.cuda.set_sync_debug_mode("error")  # After the first step, which loads the CUDA libraries.
    finally:
        torch.cuda.set_sync_debug_mode("default")


class PaddingCountingDeepFM(DeepFM):
    """Reads tensor values in Python, so a CUDA graph cannot capture it."""

    padding_counts = []

    def loss(self, inputs, labels):
        self.padding_counts.append(len(labels) - int((inputs.fields.abs().sum((1, 2)) > 0).sum()))
        return super().loss(inputs, labels)


def test_custom_network_runs_without_padding_or_graphs(table, tmp_path, monkeypatch):
    monkeypatch.setattr(deepfm, "PaddingCountingDeepFM", PaddingCountingDeepFM, raising=False)
    model, train = {"name": "ctr_models.models.deepfm:PaddingCountingDeepFM"}, {"device": "cuda", "graphs": True}
    job = train_job(table, tmp_path, model=model, train=train)
    assert len(PaddingCountingDeepFM.padding_counts) > read_bundle_info(job.output).curve[-1].step
    assert set(PaddingCountingDeepFM.padding_counts) == {0}


def test_resumed_run_matches_an_uninterrupted_run(table, tmp_path, monkeypatch):
    sections = {"model": {"name": "dcin-attention", "dropout": 0.2}}
    sections["train"] = {"device": "cuda", "graphs": True, "checkpoint_steps": 5, "learning_rate": 1e-4}
    uninterrupted, save = train_job(table, tmp_path / "uninterrupted", **sections), CheckpointManager.save

    def save_and_interrupt(*arguments):
        save(*arguments)
        raise InterruptedError

    monkeypatch.setattr(CheckpointManager, "save", save_and_interrupt)
    with pytest.raises(InterruptedError):
        train_job(table, tmp_path / "interrupted", **sections)
    monkeypatch.undo()
    resumed = train_job(table, tmp_path / "interrupted", **sections)
    actual, expected = load_merged_tensors(resumed.output), load_merged_tensors(uninterrupted.output)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["deepfm", "dcin-attention", "tafm"])
def test_cuda_and_cpu_scores_match(table, tmp_path, name, monkeypatch):
    job = train_job(table, tmp_path, model={"name": name}, train={"device": "cuda"})
    cuda_scores = score_test_rows(job).score.to_numpy()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cuda_scores == pytest.approx(score_test_rows(job).score.to_numpy(), abs=1e-5)
