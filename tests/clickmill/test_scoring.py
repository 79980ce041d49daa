"""DataFrames as rows to score. The expected scores are the predictions of `evaluate`."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import clickmill
from clickmill import UserError
from tests.shop import make_impressions

PAGES = make_impressions(3, 200)[:60].drop(columns="click").sample(frac=1, random_state=0)


@pytest.fixture(scope="module")
def expected_scores(trained_project):
    predictions = pd.read_parquet(trained_project[1].predictions_path)
    scores = PAGES.merge(predictions, "left", on=["view", "ad"])["score"].to_numpy()
    assert np.array_equal(np.isnan(scores), PAGES["slot"] == 3)
    return scores


def test_pandas_result_has_the_index_order_and_key_types_of_the_input(trained_project, expected_scores):
    pages = PAGES.astype({"view": "category", "ad": "Int16"}).set_axis([7, 7, *range(58)])
    scores = trained_project[0].score(pages)
    pd.testing.assert_frame_equal(scores.drop(columns="score"), pages[["view", "ad"]])
    np.testing.assert_allclose(scores["score"], expected_scores, atol=1e-6)


@pytest.mark.parametrize("frame", [pl.DataFrame(PAGES), pa.table(PAGES)], ids=["polars", "arrow"])
def test_result_has_the_kind_and_order_of_the_input(frame, trained_project, expected_scores):
    scores = trained_project[0].score(frame)
    assert type(scores) is type(frame)
    assert pa.table(scores).select([0, 1]).to_pydict() == PAGES[["view", "ad"]].to_dict("list")
    np.testing.assert_allclose(scores["score"].to_numpy(), expected_scores, atol=1e-6)


def test_project_without_input_scores_from_the_store(trained_project, shop_spec, expected_scores):
    scores = clickmill.Project(shop_spec, store=trained_project[0].store).score(PAGES.set_index(["view", "ad"]))
    assert list(scores.reset_index()) == ["view", "ad", "score"]
    np.testing.assert_allclose(scores["score"], expected_scores, atol=1e-6)


def test_rows_with_equal_keys_are_all_scored(trained_project):
    assert trained_project[0].score(pd.concat([PAGES[PAGES["slot"] == 1][:1]] * 2))["score"].notna().sum() == 2


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (PAGES.drop(columns="user"), "^`frame` has no column 'user'"),
        (PAGES.assign(ad="x"), "^Cannot score `frame`: 'ad' has the value 'x'"),
        (PAGES[:0], "^`frame` has no rows"),
        (make_impressions(6, 1), "stale"),
        ([1, 2], "not list"),
    ],
)
def test_invalid_rows_are_refused(frame, message, trained_project):
    with pytest.raises(UserError, match=message):
        trained_project[0].score(frame)


def test_exploded_rows_repeat_their_index_label(tmp_path):
    log = pd.concat(make_impressions(day_index, 50) for day_index in range(3))
    pages = log.groupby("view", sort=False).agg(at=("at", "first"), ads=("ad", list), clicks=("click", list))
    columns = {"view": "string", "at": "timestamp", "ads": "array<long>", "clicks": "array<int>"}
    spec = {
        "tables": {"log": {"columns": columns, "explode": {"ad": "ads", "click": "clicks"}}},
        "impressions": {"from": "log", "key": ["view", "ad"], "time": "at", "label": "click"},
        "history": {"refresh": "1d"},
        "features": {"ad_id": {"category": "ad"}},
    }
    project = clickmill.Project(spec, store=tmp_path, tables={"log": pages})
    project.build_features()
    project.train(model="lr")
    queries = pages[["at", "ads"]][:-3:-1]
    scores = project.score(queries)
    assert list(scores["ad"].items()) == [(view, ad) for view, ads in queries["ads"].items() for ad in sorted(ads)]
    assert scores["score"].between(0, 1).all()
