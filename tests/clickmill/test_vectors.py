"""A log in which only the items' embeddings predict clicks, and in which each day has new items."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import clickmill
from ctr_models.bundle import load_bundle
from ctr_models.data.row_filter import scan_rows
from jobs.feature_table.catalog import load_manifest
from jobs.refreshing.day_validation.profiles import compute_profiles
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.spec import Spec

DAY_COUNT, ITEMS_PER_DAY, ROWS_PER_DAY, USER_COUNT, DIMENSION = 5, 300, 2_000, 40, 96
FIRST_DAY = 19_723  # 2024-01-01
SPEC = {
    "tables": {
        "log": {
            "path": "log.parquet",
            "columns": {"id": "long", "at": "timestamp", "user": "long", "ad": "long", "click": "int"},
        },
        "ads": {"path": "ads.parquet", "key": "ad", "columns": {"ad": "long", "embedding": "array<double>"}},
    },
    "impressions": {
        "from": "log", "join": ["ads"], "key": "id", "time": "at", "user": "user", "item": "ad", "label": "click",
    },
    "history": {"refresh": "1h"},
    "features": {"ad_id": {"category": "ad"}, "content": {"vector": "embedding"}},
    "contexts": {"clicked": 30, "fields": ["ad_id", "content"]},
    "split": {"valid_from": "2024-01-04", "test_from": "2024-01-05"},
    "train": {"epochs": 2, "batch_size": 128, "precision": "fp32", "device": "cpu"},
    "model": {"name": "gbdt", "trees": 150, "shrinkage": 0.1},
}  # fmt: skip


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A click depends on a direction that all users share, and on one for each user. The log has the true logit."""
    directory, rng = tmp_path_factory.mktemp("vectors"), np.random.default_rng(0)
    topics, tastes = rng.normal(size=(DAY_COUNT * ITEMS_PER_DAY, 6)), rng.normal(size=(USER_COUNT, 6))
    embeddings = topics @ rng.normal(size=(6, DIMENSION)) + rng.normal(0.5, size=(len(topics), DIMENSION))
    days = np.arange(DAY_COUNT).repeat(ROWS_PER_DAY)
    ads, users = (
        days * ITEMS_PER_DAY + rng.integers(ITEMS_PER_DAY, size=len(days)),
        rng.integers(USER_COUNT, size=len(days)),
    )
    shared_logits = 1.5 * topics[ads, 0] - 1
    logits = shared_logits + 0.7 * (topics[ads] * tastes[users]).sum(1)
    times = pd.to_datetime(FIRST_DAY + days + rng.random(len(days)), unit="D", utc=True).floor("s")
    log = pd.DataFrame({"id": range(len(days)), "at": times, "user": users, "ad": ads})
    log = log.assign(
        click=(rng.logistic(size=len(days)) < logits).astype(int), logit=logits, shared_logit=shared_logits
    )
    (directory / "data").mkdir()
    log.to_parquet(directory / "data/log.parquet")
    catalog = pd.DataFrame({"ad": range(len(topics)), "embedding": list(embeddings)})
    catalog[catalog["ad"] % 50 > 0].to_parquet(directory / "data/ads.parquet")
    open_project(directory).build_features()
    return directory


def open_project(directory, **sections):
    return clickmill.Project(SPEC | sections, data=directory / "data", store=directory / "store")


def read_last_day(directory):
    log = pd.read_parquet(directory / "data/log.parquet")
    return log[log["id"] >= (DAY_COUNT - 1) * ROWS_PER_DAY]


@pytest.fixture(scope="module")
def ranker(directory):
    """Trees, which read no contexts."""
    project = open_project(directory, name="served")
    project.train()
    project.export(directory / "export")
    return clickmill.Ranker.load(directory / "export")


def test_trees_learn_each_users_direction_and_are_served(directory, ranker):
    rows = read_last_day(directory)
    scores = ranker.score_pages(rows[["at", "user", "ad"]])
    assert roc_auc_score(rows["click"], scores) > roc_auc_score(rows["click"], rows["shared_logit"]) + 0.05
    expected_auc = open_project(directory, name="served").evaluate().metrics.test.auc
    assert roc_auc_score(rows["click"], scores) == pytest.approx(expected_auc, abs=1e-4)


@pytest.mark.parametrize(("similarity", "min_gain"), [(False, -0.03), (True, 0.05)])
def test_network_learns_the_effect_for_unseen_items(directory, similarity, min_gain):
    """Without the similarities, a network can learn only the shared direction."""
    features = SPEC["features"] | {"content": {"vector": "embedding", "similarity": similarity}}
    project, rows = open_project(directory, features=features, model={"name": "deepfm"}), read_last_day(directory)
    project.build_features()
    project.train()
    assert project.evaluate().metrics.test.auc > roc_auc_score(rows["click"], rows["shared_logit"]) + min_gain


def test_request_may_bring_vectors(directory, ranker):
    page, catalog = (
        {"user": 3, "at": datetime(2024, 1, 5, 12, tzinfo=UTC)},
        pd.read_parquet(directory / "data/ads.parquet"),
    )
    known_ads, new_ads = catalog["ad"][-3:].tolist(), [-1, -2, -3]
    expected = ranker.score(page, {"ad": known_ads})
    np.testing.assert_allclose(
        ranker.score(page, {"ad": new_ads, "embedding": np.stack(catalog["embedding"][-3:])}), expected
    )
    invalid_vectors = [None, [0] * DIMENSION, [np.inf] * DIMENSION]
    np.testing.assert_array_equal(
        ranker.score(page, {"ad": new_ads, "embedding": invalid_vectors}), ranker.score(page, {"ad": new_ads})
    )
    for user in (3, -1):
        with pytest.raises(UserError, match=r"'content' has vectors of lengths"):
            ranker.score(page | {"user": user}, {"ad": [-1], "embedding": [[1.0, 2.0]]})


@pytest.mark.usefixtures("ranker")
def test_analyses_and_validation_handle_vectors(directory):
    project = open_project(directory, name="served")
    screened = {column.name: column for column in project.screen().columns}
    assert screened["content"].auc > 0.65
    assert screened["content"].coverage == pytest.approx(0.98, abs=0.01)

    explanation = project.explain({"id": 9_000})
    assert explanation.prediction.contributions[0].name == "content"
    assert f"({DIMENSION} elements)" in explanation.to_text()

    manifest = load_manifest(project.spec, Store(str(directory / "store")))
    profile = compute_profiles(project.spec, [file.path for file in manifest.files])["content"]
    assert profile.null_rate == pytest.approx(0.02, abs=0.01)
    assert profile.mode_fraction < 0.01

    scorer = load_bundle(explanation.prediction.bundle)
    rows = next(scan_rows(manifest, None, scorer.model.columns))
    with pytest.raises(UserError, match=r"'content' has type int64\. Expected lists of floats"):
        scorer.score(rows.drop_columns("content").append_column("content", rows["ad_id"]))


@pytest.mark.parametrize(
    ("source", "message"),
    [("ad", "a list of numbers is required"), ("if(id = 7, array(1.0d), embedding)", "has vectors of lengths")],
)
def test_invalid_source_fails_the_build(directory, source, message):
    with pytest.raises(UserError, match=message):
        open_project(directory, features={"content": {"vector": source}}, contexts={}).build_features()


def test_similarity_needs_the_clicked_context():
    def list_columns(similarity, **contexts):
        features = {"content": {"vector": "embedding", "similarity": similarity}}
        spec = Spec.from_dict(SPEC | {"features": features, "contexts": {"fields": "content", **contexts}}, "test")
        return {column.name: column.from_labels for column in spec.columns}

    assert list_columns(None, clicked=5) == {
        "content": False,
        "content_similarity": True,
        "content_similarity_max": True,
    }
    assert list_columns(None, unclicked=5) == list_columns(False, clicked=5) == {"content": False}
    with pytest.raises(UserError, match=r"features\.content\.similarity: requires a positive contexts\.clicked"):
        list_columns(True, unclicked=5)
    with pytest.raises(UserError, match="'content_similarity' is computed from a context"):
        list_columns(None, clicked=5, numbers="content_similarity")
