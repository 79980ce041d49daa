"""Networks with several targets, on outcomes whose expected values are known."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

from ctr_models.bundle import load_bundle, read_bundle_info
from ctr_models.common.calibration import MeanCalibrator
from ctr_models.data.padding import BatchPadder
from ctr_models.data.row_filter import scan_rows
from ctr_models.inference.batch_prediction import predict_batches
from ctr_models.models.dcnv2 import DCNv2
from ctr_models.training.backend import get_backend
from ctr_models.training.step import TrainStep
from ctr_models.training.trainer import Trainer
from schemas.errors import UserError
from tests.ctr_models.random_inputs import INPUT_SCHEMA, build_network, make_embedded_batch
from tests.outcomes import OUTCOME_SECTIONS, OUTCOMES, TARGETS, make_outcome_table
from tests.runs import load_best_tensors, train_job
from tests.tables import make_spec

MODEL = {"name": "dcnv2", "size": 4, "hidden": [16], "features": ["ad", "site", "device"], "targets": TARGETS}
NO_VALIDATION = {"fractions": [0.9, 0, 0.1]}


@pytest.fixture(scope="module")
def large_table(tmp_path_factory):
    return make_outcome_table(tmp_path_factory.mktemp("large_table"), 30_000)


@pytest.fixture(scope="module")
def small_table(tmp_path_factory):
    return make_outcome_table(tmp_path_factory.mktemp("small_table"), 2000)


def train_targets(table, directory, model=(), **sections):
    return train_job(table, directory, model=MODEL | dict(model), **OUTCOME_SECTIONS | sections)


def predict_test_rows(job):
    columns = ["truth", *(f"expected_{name}" for name in OUTCOMES)]
    return pa.concat_tables(
        predict_batches(load_bundle(job.output), job.manifest, job.splits.test, columns)
    ).to_pandas()


@pytest.mark.parametrize("name", ["dcnv2", "mmoe", "ple"])
def test_planted_effects_are_recovered_and_calibrated(large_table, tmp_path, name):
    job = train_targets(
        large_table, tmp_path, {"name": name}, train={"epochs": 2, "batch_size": 512, "checks_per_epoch": 1}
    )
    rows = predict_test_rows(job)
    assert [target.kind for target in load_bundle(job.output).targets] == ["binary", "binary", "numeric", "numeric"]
    for outcome in OUTCOMES:
        scores, expected = rows[f"score_{outcome}"], rows[f"expected_{outcome}"]
        assert scores.mean() == pytest.approx(expected.mean(), rel=0.08), outcome
        assert ((scores - expected) ** 2).mean() < 0.12 * expected.var(), outcome
    assert (rows.score_bought < rows.score).all()


def test_negative_downsampling_and_nulls_bias_no_uncalibrated_probability(large_table, tmp_path):
    train = {"epochs": 3, "negative_rate": 0.25, "batch_size": 512}
    rows = predict_test_rows(train_targets(large_table, tmp_path, train=train, split=NO_VALIDATION))
    actual, expected = (
        rows[["score", "score_liked", "score_bought"]],
        rows[["truth", "expected_liked", "expected_bought"]],
    )
    assert list(actual.mean()) == pytest.approx(list(expected.mean()), rel=0.06)


@pytest.mark.parametrize("distribution", ["log-normal", "mostly zero", "signed"])
def test_mean_calibrator_recovers_group_means(distribution):
    rng, groups = np.random.default_rng(0), np.arange(40_000) % 4
    values = {
        "log-normal": rng.lognormal(5 + groups, 1),
        "mostly zero": 500.0 * (rng.random(len(groups)) < 0.05 * (1 + groups)),
        "signed": rng.normal(2.0 * groups - 3, 3),
    }[distribution]
    log_means, means = (np.bincount(groups, x) / 10_000 for x in (np.sign(values) * np.log1p(abs(values)), values))
    calibrator = MeanCalibrator.fit(log_means[groups], values, np.ones(len(groups)), distribution == "signed")
    assert calibrator.predict_means(log_means) == pytest.approx(means, rel=0.1)


@pytest.mark.parametrize(
    ("name", "settings"), [("dcnv2", {}), ("dcnv2", {"stacked": True}), ("mmoe", {}), ("ple", {"task_experts": 2})]
)
def test_omitting_heads_changes_no_other_output(name, settings):
    network, needs = build_network(name, replace(INPUT_SCHEMA, targets=3), **settings)
    inputs = make_embedded_batch(needs)
    outputs = network.forward_targets(inputs, 3)
    torch.testing.assert_close(network(inputs), outputs[:, 0])
    torch.testing.assert_close(network.forward_targets(inputs, 1), outputs[:, :2])
    outputs.sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())


def test_auxiliary_targets_change_training_but_are_not_scored(small_table, tmp_path, monkeypatch):
    auxiliary_targets = [{"name": name, "auxiliary": True} for name in OUTCOMES]
    jobs = [
        train_targets(small_table, tmp_path / str(len(targets)), {"targets": targets})
        for targets in ([], auxiliary_targets)
    ]
    monkeypatch.delattr(DCNv2, "forward_targets")
    plain_rows, auxiliary_rows = map(predict_test_rows, jobs)
    assert list(plain_rows) == list(auxiliary_rows)
    assert (plain_rows.score - auxiliary_rows.score).abs().max() > 1e-3


def test_blend_outputs_the_targets_of_its_network(small_table, tmp_path):
    targets = [{"name": "liked", "auxiliary": True}, {"name": "bought", "after_click": True}, "seconds"]
    model = {"name": "blend", "members": ["lr-owlqn", MODEL | {"targets": None}], "targets": targets}
    job = train_job(small_table, tmp_path, model=model, **OUTCOME_SECTIONS)
    blend, network = load_bundle(job.output), load_bundle(f"{job.output}/members/2")
    rows = pa.concat_tables(scan_rows(small_table, None, ["_time", *blend.model.columns]))
    actual, expected = blend.score_targets(rows), network.score_targets(rows)
    assert list(actual) == list(blend.score_targets(rows[:0])) == ["score", "bought", "seconds"]
    np.testing.assert_allclose(actual["score"], blend.score(rows), rtol=1e-6)
    np.testing.assert_allclose(actual["bought"] / actual["score"], expected["bought"] / expected["score"])
    np.testing.assert_allclose(actual["seconds"], expected["seconds"])


def test_mmoe_defaults_to_all_outcomes_and_resumes_exactly(small_table, tmp_path, monkeypatch):
    sections = {"model": {"name": "mmoe", "targets": None}, "train": {"epochs": 2}}
    uninterrupted_job = train_targets(small_table, tmp_path / "uninterrupted", **sections)
    train_epoch = Trainer._train_epoch

    def interrupt_after_epoch(trainer):
        train_epoch(trainer)
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "_train_epoch", interrupt_after_epoch)
    with pytest.raises(KeyboardInterrupt):
        train_targets(small_table, tmp_path / "resumed", **sections)
    monkeypatch.undo()
    resumed_job = train_targets(small_table, tmp_path / "resumed", **sections)
    assert load_bundle(resumed_job.output).target_names == OUTCOMES
    assert predict_test_rows(resumed_job).equals(predict_test_rows(uninterrupted_job))


def test_warm_start_keeps_the_transforms_and_requires_the_same_targets(small_table, tmp_path):
    base_job = train_targets(small_table, tmp_path / "base")
    warm_job = train_targets(small_table, tmp_path / "warm", warm_start=base_job.output, split=NO_VALIDATION)
    base_targets, warm_targets = (read_bundle_info(job.output).targets for job in (base_job, warm_job))
    assert [(target.offset, target.scale) for target in warm_targets] == [
        (target.offset, target.scale) for target in base_targets
    ]
    with pytest.raises(UserError, match=r"same model\.targets .*liked, bought"):
        train_targets(small_table, tmp_path / "other", {"targets": TARGETS[::-1]}, warm_start=base_job.output)


@pytest.mark.usefixtures("without_cpu_kernels")
def test_padding_preserves_weighted_target_losses(small_table, tmp_path, monkeypatch):
    expected_job, train_on_batch = train_targets(small_table, tmp_path / "unpadded"), TrainStep.train_on_batch
    padder = BatchPadder(load_bundle(expected_job.output).model.encoder.config, 300)
    monkeypatch.setattr(
        TrainStep,
        "train_on_batch",
        lambda step, objective, batch, *args, **kwargs: train_on_batch(
            step, objective, padder.pad_batch(batch), *args, **kwargs
        ),
    )
    padded_job = train_targets(small_table, tmp_path / "padded")
    torch.testing.assert_close(load_best_tensors(padded_job), load_best_tensors(expected_job), atol=1e-4, rtol=1e-3)


class CustomLossDCNv2(DCNv2):
    def loss(self, inputs, labels):
        return (self(inputs).sigmoid() - labels).square()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        *(
            ({"name": name, "targets": "liked"}, "predicts only the click")
            for name in ("deepfm", "gbdt", f"{__name__}:CustomLossDCNv2")
        ),
        ({"name": "blend", "members": ["gbdt", "fm"], "targets": "liked"}, "predicts only the click"),
        ({"name": "mmoe", "targets": "likd"}, "Did you mean 'liked'"),
        ({"name": "mmoe", "targets": ["cost", {"name": "cost"}]}, "'cost' is listed twice"),
    ],
)
def test_invalid_targets_are_rejected(model, message):
    with pytest.raises(UserError, match=message):
        get_backend(model["name"]).validate_spec(make_spec(model=model, **OUTCOME_SECTIONS))


def test_declared_kind_is_used_and_checked(small_table, tmp_path):
    job = train_targets(small_table, tmp_path / "numeric", {"targets": {"name": "liked", "kind": "numeric"}})
    assert isinstance(load_bundle(job.output).targets[0].calibrator, MeanCalibrator)
    with pytest.raises(UserError, match="'cost' is binary, but has the value"):
        train_targets(small_table, tmp_path / "binary", {"targets": {"name": "cost", "kind": "binary"}})
