"""Boosted trees, OWL-QN and blends, on synthetic tables with known signals."""

import logging

import lightgbm
import numpy as np
import pyarrow as pa
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from ctr_models.bundle import load_bundle, read_bundle_info
from ctr_models.classic import default_members
from ctr_models.classic.blend import BlendBackend, fit_blend_weights
from ctr_models.classic.gbdt import GBDTConfig, make_lightgbm_parameters
from ctr_models.classic.linear import BatchLRConfig, fit_logistic_regression
from ctr_models.common.model_registry import CLASSIC_BACKENDS
from ctr_models.distributed import launch
from ctr_models.inference.batch_prediction import predict_batches
from schemas.errors import UserError
from tests.runs import compute_auc_gap, make_job, score_test_rows, train_job
from tests.tables import make_spec, make_table


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return make_table(tmp_path_factory.mktemp("table"), row_count=9000, signals=["price", "tags"])


@pytest.mark.parametrize("name", CLASSIC_BACKENDS)
def test_model_learns_and_reproduces_its_logloss_after_loading(table, tmp_path, name):
    job = train_job(table, tmp_path, model={"name": name}, train={"epochs": 3})
    assert compute_auc_gap(job) < 0.04
    rows = pa.concat_tables(predict_batches(load_bundle(job.output), table, job.splits.valid, ["label"])).to_pydict()
    best_logloss = min(result.valid_logloss for result in read_bundle_info(job.output).curve)
    assert log_loss(rows["label"], rows["score"]) == pytest.approx(best_logloss, abs=1e-6)


@pytest.mark.parametrize("name", ["gbdt", "lr-owlqn"])
def test_sampling_bias_is_corrected_without_validation_rows(table, tmp_path, name):
    split = {"fractions": [0.7, 0, 0.3]}
    job = train_job(
        table, tmp_path, model={"name": name, "sample_rows": 2000}, train={"negative_rate": 0.2}, split=split
    )
    assert read_bundle_info(job.output).details["sampled_rows"] == pytest.approx(2000, rel=0.1)
    rows = score_test_rows(job)
    assert rows.score.mean() == pytest.approx(rows.truth.mean(), rel=0.12)


def test_owlqn_matches_the_weights_and_sparsity_of_saga():
    rng = np.random.default_rng(0)
    inputs = (rng.random((2000, 30)) < 0.2).astype(float)
    labels = (rng.random(2000) < expit(inputs[:, :5] @ [2, -2, 1, -1, 1.5] - 1)).astype(int)
    weights = fit_logistic_regression(sparse.csr_array(inputs), labels, BatchLRConfig(l1=8, l2=2))
    reference = LogisticRegression(solver="saga", alpha=10, l1_ratio=0.8, tol=1e-9, max_iter=5000).fit(inputs, labels)
    np.testing.assert_allclose(weights, [*reference.coef_[0], *reference.intercept_], atol=5e-3)
    assert np.array_equal(weights[:-1] == 0, reference.coef_[0] == 0)
    assert (weights == 0).sum() > 10


def test_blend_recovers_the_true_weights_and_clips_a_negative_weight():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(3, 100_000))
    labels = rng.random(100_000) < expit([0.75, 0.25, -0.1] @ logits)
    assert fit_blend_weights(logits, labels) == pytest.approx([0.75, 0.25, 0], abs=0.02)


@pytest.fixture
def overlap_members(monkeypatch, caplog):
    monkeypatch.setattr(launch, "_OVERLAP_ROW_COUNTS", range(10_000))
    monkeypatch.setattr(launch, "_MIN_OVERLAP_MEMORY", 0)
    caplog.set_level(logging.INFO, "clickmill")


@pytest.mark.parametrize("member", [{"name": "gbdt"}, {"name": "blend", "members": ["gbdt"]}], ids=["trees", "nested"])
def test_overlapped_members_equal_those_trained_in_turn_on_half_the_threads(
    table, tmp_path, overlap_members, caplog, member
):
    model = {"name": "blend", "members": [member, "fm"]}
    sequential = train_job(table, tmp_path / "sequential", model=model, train={"threads": 1})
    assert "second process" not in caplog.text
    overlapped = train_job(table, tmp_path / "overlapped", model=model, train={"threads": 2})
    assert f"Training {member['name']} in a second process" in caplog.text
    assert score_test_rows(overlapped).equals(score_test_rows(sequential))


def test_user_error_of_an_overlapped_member_is_raised(table, tmp_path, overlap_members, caplog):
    model = {"name": "blend", "members": [{"name": "gbdt", "train": {"negative_rate": 1e-9}}, "fm"]}
    with pytest.raises(UserError, match="negative_rate keeps none"):
        train_job(table, tmp_path, model=model, train={"threads": 2})
    assert "second process" in caplog.text


def test_blend_members_read_only_the_blend_features(table, tmp_path):
    job = train_job(table, tmp_path, model={"name": "blend", "features": ["price", "site"], "members": ["gbdt", "lr"]})
    assert sorted(load_bundle(job.output).model.columns) == ["price", "site"]


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        ({}, (0.003, True)),
        ({"learning_rate": 0.001}, (0.001, True)),
        ({"patience": 3}, (0.003, False)),
        ({"patience": 3, "stop_on_regression": True}, (0.003, True)),
    ],
)
def test_train_section_overrides_a_members_defaults(table, tmp_path, train, expected):
    member = {"name": "fm", "train": {"learning_rate": 0.003, "stop_on_regression": True}}
    spec = make_spec(model={"name": "blend", "members": ["gbdt", member]}, train=train)
    job = make_job(table, tmp_path).model_copy(update={"spec": spec})
    trees, network = (child_job.spec for child_job in BlendBackend().make_child_jobs(job))
    assert (network.train.learning_rate, network.train.stop_on_regression) == expected
    assert trees.train.learning_rate == 0.001
    assert "train" not in network.model.hyperparameters


@pytest.mark.parametrize(
    ("model", "train", "expected"),
    [
        ({}, {}, 0.002),
        ({}, {"negative_rate": 0.1}, 0.001),
        ({}, {"learning_rate": 0.001}, 0.001),
        ({}, {"batch_size": 64}, 0.001),
        ({"members": ["gbdt", "dcnv2"]}, {}, 0.001),
    ],
)
def test_only_the_default_network_learns_faster_on_many_rows(table, tmp_path, monkeypatch, model, train, expected):
    monkeypatch.setattr(default_members, "_LARGE_ROW_COUNT", 5000)  # The training split has about 5,400 rows.
    job = make_job(table, tmp_path).model_copy(
        update={"spec": make_spec(model={"name": "blend", **model}, train=train)}
    )
    assert BlendBackend().make_child_jobs(job)[1].spec.train.learning_rate == expected


@pytest.mark.parametrize(
    ("settings", "shape", "expected"),
    [
        ({}, (100_000, 96), (0.05, 24, 100, 1)),
        ({}, (400_000, 96), (0.1, 36, 400, 0.25)),
        ({}, (9_000_000, 200), (0.158, 48, 1000, 0.2)),
        ({"trees": 30}, (400_000, 96), (0.1, 36, 400, 1)),
        ({}, (400_000, 10), (0.1, 36, 400, 1)),
        ({"shrinkage": 0.01, "leaves": 7, "l2": 0, "column_share": 1}, (400_000, 96), (0.01, 7, 0, 1)),
    ],
)
def test_only_unset_tree_settings_scale_with_the_sample(settings, shape, expected):
    config = GBDTConfig(**settings)
    parameters = make_lightgbm_parameters(config, *shape)
    actual = [parameters[key] for key in ("learning_rate", "num_leaves", "lambda_l2", "feature_fraction")]
    assert actual == pytest.approx(expected, rel=1e-3)
    assert parameters["feature_fraction"] * parameters["feature_fraction_bynode"] == pytest.approx(config.column_share)


@pytest.mark.parametrize("name", CLASSIC_BACKENDS)
def test_random_split_is_rejected_with_label_derived_features(table, tmp_path, name):
    with pytest.raises(UserError, match="would leak test labels into training through ad_ctr"):
        train_job(table, tmp_path, model={"name": name}, split={"method": "random"})


def test_trees_respect_max_bin_and_depth(tmp_path):
    table = make_table(tmp_path / "table", 4000, signals=["price"])
    model = {"name": "gbdt", "features": "price", "trees": 25, "leaves": 500, "depth": 6, "leaf_rows": 1, "l2": 0}
    booster = lightgbm.Booster(model_file=f"{train_job(table, tmp_path / 'run', model=model).output}/trees.txt")
    nodes = booster.trees_to_dataframe()
    assert nodes["node_depth"].max() == 7  # The root has depth 1.
    assert 30 < nodes["threshold"].nunique() <= 63
