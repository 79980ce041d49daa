"""Row weights and `train.half_life`, against repeated rows and planted click rates."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from scipy import sparse
from sklearn.metrics import log_loss, roc_auc_score

from ctr_models.bundle import load_bundle
from ctr_models.classic.blend import fit_blend_weights
from ctr_models.classic.linear import BatchLRConfig, fit_logistic_regression
from ctr_models.common.calibration import Calibrator
from ctr_models.inference.batch_prediction import predict_batches
from ctr_models.training.backend import get_backend
from schemas.errors import UserError
from schemas.timing import MICROSECONDS_PER_DAY
from tests.runs import MODEL_CONFIG, load_best_tensors, score_test_rows, train_job
from tests.tables import FIRST_DAY, make_rows, make_spec, replace_columns, write_table

IMPRESSIONS = make_spec().to_dict()["impressions"] | {"weight": "truth"}
SPLIT = {"valid_from": "2015-05-07", "test_from": "2015-05-08"}
FEATURES = {"features": ["ad", "site"]}
ROWS, ITEMS = make_rows(3000, signals=["ad"])
LABELS = ROWS["label"].to_numpy()


def train_weighted(directory, rows, weights, **sections):
    spec = make_spec(impressions=IMPRESSIONS)
    table = write_table(directory, replace_columns(rows, _weight=weights * 1.0), ITEMS, spec=spec)
    return train_job(table, directory / "run", impressions=IMPRESSIONS, **{"split": SPLIT} | sections)


def test_weighted_convex_fits_equal_fits_on_repeated_rows():
    rng = np.random.default_rng(0)
    inputs, counts = rng.normal(size=(500, 3)), rng.permutation(np.resize([0, 0, 1, 3], 500))
    labels, indices = (inputs[:, 0] + rng.logistic(size=500) > 0) * 1, np.repeat(np.arange(500), counts)
    for fit in (
        lambda x, y, weights: list(dict(Calibrator.fit(x[:, 0], y, weights=weights)).values()),
        lambda x, y, weights: fit_blend_weights(x.T, y, weights),
        lambda x, y, weights: fit_logistic_regression(sparse.csr_array(x), y, BatchLRConfig(), weights),
    ):
        assert fit(inputs, labels, counts) == pytest.approx(fit(inputs[indices], labels[indices], None), abs=1e-3)


def test_full_batch_network_with_weights_equals_one_on_repeated_rows(tmp_path):
    counts = np.random.default_rng(0).integers(1, 4, len(ROWS))
    train = {"batch_size": 8192, "epochs": 4, "patience": 9, "embedding_learning_rate": 1e-9}
    sections = {"model": MODEL_CONFIG | {"features": ["site", "device"]}, "train": train}
    sections |= {"split": SPLIT | {"valid_from": SPLIT["test_from"]}, "encoding": {"buckets": 64}}
    weighted_job = train_weighted(tmp_path / "weighted", ROWS, counts, **sections)
    table = write_table(tmp_path, ROWS.take(np.repeat(np.arange(len(ROWS)), counts)), ITEMS)
    scorers = [load_bundle(job.output) for job in (weighted_job, train_job(table, tmp_path / "run", **sections))]
    np.testing.assert_allclose(*(scorer.score(ROWS) for scorer in scorers), atol=5e-4)


@pytest.mark.parametrize("name", ["deepfm", "gbdt", "gbdt-fm", "lr-owlqn"])
def test_weights_of_any_scale_shift_the_predicted_click_rate(tmp_path, name):
    model = (MODEL_CONFIG if name == "deepfm" else {"name": name}) | FEATURES
    weights, split = np.where(LABELS, 4, 1), SPLIT | {"valid_from": SPLIT["test_from"]}  # Nothing is calibrated.
    model |= {"trees": 5} if "gbdt" in name else {}
    scores, scaled_scores = (
        score_test_rows(train_weighted(tmp_path / str(scale), ROWS, scale * weights, model=model, split=split)).score
        for scale in (1, 1e-3)
    )
    assert scores.mean() == pytest.approx(np.average(LABELS, weights=weights), abs=0.05)
    np.testing.assert_allclose(scores, scaled_scores, atol=1e-5)


@pytest.mark.parametrize("model", [MODEL_CONFIG, {"name": "blend", "members": ["lr-owlqn", "fm"]}])
def test_validation_is_weighted_but_not_decayed(tmp_path, model):
    job = train_weighted(tmp_path, ROWS, np.where(LABELS, 4, 1), model=model | FEATURES, train={"half_life": "12h"})
    scorer = load_bundle(job.output)
    rows = pa.concat_tables(predict_batches(scorer, job.manifest, job.splits.valid, ["label", "_weight"])).to_pandas()
    [result], weights = scorer.info.curve, rows["_weight"]
    assert result.valid_logloss == pytest.approx(log_loss(rows.label, rows.score, sample_weight=weights), abs=1e-6)
    assert result.valid_auc == pytest.approx(roc_auc_score(rows.label, rows.score, sample_weight=weights), abs=1e-4)
    assert np.average(rows.score - rows.label, weights=weights) == pytest.approx(0, abs=0.01)


def test_half_life_equals_explicit_weights(tmp_path):
    days = ROWS["_time"].cast(pa.int64()).to_numpy() / MICROSECONDS_PER_DAY - FIRST_DAY
    sections = {"split": SPLIT | {"valid_from": SPLIT["test_from"]}, "model": MODEL_CONFIG | FEATURES}
    explicit_job = train_weighted(tmp_path / "explicit", ROWS, (1 + LABELS) * 4**days, **sections)
    decayed_job = train_weighted(tmp_path / "decayed", ROWS, 1 + LABELS, train={"half_life": "12h"}, **sections)
    torch.testing.assert_close(load_best_tensors(decayed_job), load_best_tensors(explicit_job))


def test_label_without_weight_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"label 1 have a total weight of 0.*impressions\.weight"):
        train_weighted(tmp_path, ROWS, 1 - LABELS)


@pytest.mark.parametrize(
    ("half_life", "message"), [("0d", "not positive"), ("7", "not a duration"), ("9rows", "Use a time duration")]
)
def test_invalid_half_life_is_rejected(half_life, message):
    with pytest.raises(UserError, match=rf"train\.half_life.*{message}"):
        get_backend("blend").validate_spec(make_spec(train={"half_life": half_life}))
