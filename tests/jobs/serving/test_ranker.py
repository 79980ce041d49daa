import subprocess
import sys
import weakref
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from jobs.serving.ranker import Ranker
from jobs.serving.request_features import StaleExportError
from schemas.errors import UserError
from tests.jobs.feature_table.random_logs import START
from tests.jobs.serving.exports import make_request


def score_with(ranker, page_values=None, candidate_values=None, omitted=()):
    page, candidates = make_request()
    arguments = page | (page_values or {}), candidates | (candidate_values or {})
    return ranker.score(*({name: part[name] for name in part if name not in omitted} for part in arguments))


def test_scores_follow_the_order_of_the_candidates(shop):
    page, candidates = make_request()
    scores = shop.ranker.score(page, candidates)
    assert (scores.dtype, len(set(scores))) == (np.float64, 4)
    reversed_scores = shop.ranker.score(page, {name: values[::-1] for name, values in candidates.items()})
    np.testing.assert_allclose(reversed_scores[::-1], scores, atol=1e-6)


@pytest.mark.parametrize(
    ("page_values", "candidate_values"),
    [
        ({"at": "2024-03-01 09:00:00", "viewer": " ann ", "paid": "1"}, {"ad": ["7", "100", "101", str(2**53 + 1)]}),
        ({"at": "2024-03-01T10:00:00+01:00", "paid": True}, {"slot": [2.0, 0.0, 1.0, 3.0]}),
        ({"at": 1_709_283_600_000, "paid": np.int8(1)}, {"slot": np.array([2, 0, 1, 3], np.uint8)}),
        ({"at": pd.Timestamp("2024-03-01 09:00")}, {"slot": pd.Series([2, 0, 1, 3], [9, 8, 7, 6], "category")}),
        ({"at": np.datetime64("2024-03-01T09:00:00"), "click": "?", "other": {}}, {"slot": (2, 0, 1, 3)}),
        ({"at": np.datetime64("2024-03-01T09:00"), "paid": np.array(1)}, {"ad": [7, "100", 101.0, 2**53 + 1]}),
    ],
)
def test_spellings_of_a_value_give_the_same_scores(shop, page_values, candidate_values):
    np.testing.assert_array_equal(score_with(shop.ranker, page_values, candidate_values), score_with(shop.ranker))


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pa.table, lambda columns: pd.DataFrame(columns).set_index("ad")])
def test_candidates_may_be_a_frame(shop, make_frame):
    page, candidates = make_request()
    np.testing.assert_array_equal(shop.ranker.score(page, make_frame(candidates)), score_with(shop.ranker))


def test_frame_with_a_repeated_column_and_a_single_column_are_refused(shop):
    page, _ = make_request()
    with pytest.raises(UserError, match="2 columns named 'ad'"):
        shop.ranker.score(page, pd.DataFrame([[7, 100, 1]], columns=["ad", "ad", "slot"]))
    with pytest.raises(UserError, match="candidates has type ChunkedArray"):
        shop.ranker.score(page, pa.chunked_array([[7]]))


def test_list_column_may_be_a_matrix(shop):
    weights, topics = np.arange(1.0, 9.0).reshape(4, 2), {"topics": ["p|q"] * 4}
    expected = score_with(shop.ranker, {}, topics | {"topic_scores": weights.tolist()})
    np.testing.assert_array_equal(score_with(shop.ranker, {}, topics | {"topic_scores": weights}), expected)


def test_replaced_ranker_is_freed_without_a_garbage_collection(shop):
    ranker = Ranker.load(shop.directory / "export")
    score_with(ranker)
    reference = weakref.ref(ranker)
    del ranker
    assert reference() is None


def test_page_id_is_optional_and_candidates_may_have_the_shared_columns(shop):
    page, candidates = make_request()
    np.testing.assert_array_equal(score_with(shop.ranker, omitted=["view"]), score_with(shop.ranker))
    repeated = {name: [value] * 4 for name, value in page.items() if name != "view"}
    np.testing.assert_allclose(shop.ranker.score({}, candidates | repeated), score_with(shop.ranker), atol=1e-6)


def test_unseen_and_missing_values_get_probabilities(shop):
    for viewer in ("new", None, float("nan"), pd.NA):
        scores = score_with(
            shop.ranker, {"viewer": viewer, "query": None}, {"ad": [-9, None, 7, 7], "slot": [None] * 4}
        )
        assert ((scores > 0) & (scores < 1)).all()


def test_rows_outside_predict_are_nan_and_no_candidates_give_no_scores(shop):
    page, candidates = make_request()
    del page["paid"]
    scores = shop.ranker.score(page, candidates | {"paid": [1, 0, None, 1]})
    np.testing.assert_allclose(scores, score_with(shop.ranker) * [1, np.nan, np.nan, 1], atol=1e-6)
    assert np.isnan(score_with(shop.ranker, {"paid": 0})).all()
    for empty in ({}, {"ad": [], "slot": []}, pd.DataFrame(candidates)[:0]):
        assert shop.ranker.score(page, empty).shape == (0,)


@pytest.mark.parametrize(
    ("page_values", "candidate_values", "omitted", "message"),
    [
        ({}, {}, ["viewer"], "lacks the column 'viewer'"),
        ({}, {}, ["ad"], "lacks the column 'ad'"),
        ({}, {}, ["at"], "lacks the column 'at'"),
        ({"at": None}, {}, [], "'at' is the time"),
        ({"at": "03/01/2024"}, {}, [], "'at' has the value '03/01/2024', whose day and month"),
        ({"paid": [1, 1]}, {}, [], "'paid' has the value"),
        ({"slot": 1}, {}, [], "'slot' twice"),
        ({}, {"ad": [1, 2, 3, "x"]}, [], "'ad' has the value 'x'"),
        ({}, {"ad": [1, 2, 3, object()]}, [], "'ad' has values"),
        ({}, {"ad": list("123x")}, [], "'ad' has the value 'x'"),
        ({}, {"ad": [1, 2, 3, 2**70]}, [], f"'ad' has the value '{2**70}'"),
        ({}, {"slot": [1, 2, 3, 2**40]}, [], "'slot' has the value"),
        ({}, {"slot": [1, 2, 3, 4.5]}, [], "'slot' has the value '4.5'"),
        ({}, {"slot": [1, 2]}, [], "'slot' has 2 values"),
        ({}, {"slot": "1234"}, [], "'slot' has the single value"),
        ({}, {"slot": 1}, [], "'slot' has the single value"),
        ({}, {"Title": list("abcd")}, [], "Did you mean 'title'"),
        ({}, {"topic_scores": [["x"]] * 4}, [], "'topic_scores' has the value"),
        ({}, {"ad": [1] * 10_001, "slot": [1] * 10_001}, [], "limit is 10,000"),
        ({"at": np.datetime64("20000-01-01T00:00:00")}, {}, [], "'at' is after 9999"),
        ({"at": START}, {}, [], "'at' is before 2024-02-29"),
    ],
)
def test_invalid_request_is_refused_by_name(shop, page_values, candidate_values, omitted, message):
    with pytest.raises(UserError, match=message):
        score_with(shop.ranker, page_values, candidate_values, omitted)


def test_stale_request_is_refused_unless_allowed(shop):
    page, candidates = make_request()
    expiry = START + timedelta(days=5)
    assert shop.ranker.valid_until == expiry
    assert len(shop.ranker.score(page | {"at": expiry - timedelta(microseconds=1)}, candidates)) == 4
    with pytest.raises(StaleExportError, match="ends at 2024-03-01 00:00:00"):
        shop.ranker.score(page | {"at": expiry}, candidates)
    page["at"] = expiry + timedelta(days=400)
    scores = shop.ranker.score(page, candidates, allow_stale=True)
    assert np.isfinite(scores).all()
    np.testing.assert_array_equal(Ranker.load(shop.directory / "export", True).score(page, candidates), scores)


def test_ranker_is_safe_in_a_server_process(shop):
    script = Path(__file__).with_name("server_process.py")
    environment = {"PYTHONPATH": str(Path(__file__).parents[3])}
    result = subprocess.run(
        [sys.executable, script, shop.directory / "export"],
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(np.array(result.stdout.split(), float), score_with(shop.ranker), atol=1e-6)
