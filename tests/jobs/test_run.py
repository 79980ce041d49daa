"""The built-in specs, from raw files to test metrics."""

import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from tests.commands import run_clickmill
from tests.manual import read_code_blocks

KEY = ["SearchID", "AdID", "Position"]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    return directory, run_clickmill("demo", "--dir", directory, "--rows", 40_000, "--set=train.epochs=1", "--json").json


def read_stream(data):
    return pd.read_csv(data / "trainSearchStream.tsv", sep="\t", dtype={"IsClick": "Int64"})


def test_the_demo_trains_dcin_on_two_workers(demo):
    directory, result = demo
    assert (result["model"], result["workers"]) == ("dcin-attention", 2)
    assert 0.62 < result["test"]["auc"] < result["ceiling_auc"]
    rows = pd.read_parquet(result["predictions"]).merge(read_stream(directory / "data"), on=KEY, validate="1:1")
    assert (len(rows), rows["label"].tolist()) == (result["test"]["rows"], rows["IsClick"].tolist())
    assert roc_auc_score(rows["label"], rows["score"]) == pytest.approx(result["test"]["auc"])
    assert Path(result["report"]).is_file()


def test_the_manuals_python_call_gives_the_same_scores(demo):
    directory, result = demo
    table = next((directory / "store/features").iterdir())
    names = {"bundle": result["bundle"], "table": table, "rows_file": next(table.glob("2015-05-20/*.parquet"))}
    exec(read_code_blocks("operations.md", "python")[0], names)
    rows = pd.read_parquet(names["rows_file"]).merge(pd.read_parquet(result["predictions"]), on=KEY, how="left")
    np.testing.assert_allclose(names["scores"], rows["score"], atol=1e-6)


def test_explain_shows_values_from_the_raw_files(demo):
    data, store = demo[0] / "data", demo[0] / "store"
    searches = pd.read_csv(data / "SearchInfo.tsv", sep="\t", quoting=3, parse_dates=["SearchDate"])
    impressions = read_stream(data).merge(searches, on="SearchID").sort_values(["SearchDate", *KEY], ascending=False)
    user_rows = impressions[impressions["UserID"] == impressions["UserID"].mode()[0]]
    row = user_rows[user_rows["ObjectType"] == 3].iloc[0]
    history = user_rows[user_rows["SearchDate"] < row["SearchDate"].normalize()].dropna(subset="IsClick")
    page = user_rows[
        (user_rows["SearchID"] == row["SearchID"]) & (user_rows["Position"] != row["Position"])
    ].sort_values("Position")
    explanation = run_clickmill(
        "explain", "avito", "--store", store, "--json", *(f"{name}={row[name]}" for name in KEY)
    ).json
    assert explanation["contexts"]["page"] == page["AdID"].tolist()
    for name, outcome in {"clicked": 1, "unclicked": 0}.items():
        assert explanation["contexts"][name] == history[history["IsClick"] == outcome]["AdID"].tolist()[:20] != []
    counts = explanation["feedback"]["user_ctr"]
    assert (counts["impressions"], counts["clicks"]) == (len(history), history["IsClick"].sum())
    assert "exactly one is needed" in run_clickmill("explain", "avito", "--store", store, "Position=1").error_message


OUTCOME_OVERRIDES = [
    "tables.stream.columns.Dwell=double",
    "impressions.outcomes=Dwell",
    "contexts.numbers=Dwell",
    "contexts.fields=[ad, ad_vector]",
    "features.ad_vector={vector: 'array(double(ads.AdID % 7), double(ads.AdID % 5))'}",
    "features.dwell_sum={sum: Dwell, by: [UserID, AdID], window: [1s, 1d]}",
    "features.dwell_mean={mean: Dwell, by: UserID, half_life: 1h}",
    "features.dwell_min={min: Dwell * IsClick, by: AdID, window: 10m, refresh: 1m}",
    "features.dwell_max={max: Dwell, by: SearchID}",
    "features.visited_price={mean: Price, by: UserID, of: visited, window: 1h}",
    "features.recent_ctr={feedback: [UserID, AdID], window: [1m, 1d]}",
    "features.recent_visits={count: UserID, of: visited, window: 1h}",
]


@pytest.mark.parametrize("leak", [False, True])
def test_redrawn_labels_and_outcomes_cannot_be_predicted_unless_a_feature_leaks(demo, tmp_path, leak):
    data = shutil.copytree(demo[0] / "data", tmp_path / "data")
    stream = read_stream(data)
    random_labels = np.random.default_rng(0).random(len(stream)) < stream["IsClick"].mean()
    stream["IsClick"] = stream["IsClick"] * 0 + random_labels
    # The outcome reveals the label of its own row.
    stream["Dwell"] = 30 * random_labels + np.random.default_rng(1).exponential(size=len(stream))
    if leak:
        # A common leak: each ad's CTR over the whole log.
        stream["HistCTR"] = stream.groupby("AdID")["IsClick"].transform("mean")
    stream.to_csv(data / "trainSearchStream.tsv", sep="\t", index=False)
    arguments = ["--data", data, "--store", tmp_path / "store", "--model=gbdt", "--set=history.refresh=1s", "--json"]
    arguments += [f"--set={override}" for override in OUTCOME_OVERRIDES if not leak]
    test = run_clickmill("run", "avito", *arguments).json["test"]
    standard_error = math.sqrt((test["rows"] + 1) / (12 * test["clicks"] * (test["rows"] - test["clicks"])))
    assert (abs(test["auc"] - 0.5) > 3 * standard_error) == leak


@pytest.mark.parametrize(("name", "key"), [("criteo", ["row"]), ("zhihu", [])])
def test_a_sample_runs_under_its_built_in_spec(tmp_path, name, key):
    sample = run_clickmill("sample", name, tmp_path / "data", "--rows", 12_000, "--json").json
    path_options = ["--data", tmp_path / "data", "--store", tmp_path / "store"]
    result = run_clickmill("run", name, *path_options, "--set=train.epochs=2", "--json").json
    assert 0.58 < result["test"]["auc"] < sample["ceiling_auc"] + 0.03
    assert {*key, "label", "score"} <= set(pd.read_parquet(result["predictions"]))


def test_ebnerds_pages_become_rows_with_hourly_history(tmp_path):
    times = pd.to_datetime(["2023-05-18 07:10", "2023-05-18 07:50", "2023-05-18 08:05"])
    pages = pd.DataFrame({"impression_id": [1, 2, 3], "impression_time": times, "user_id": 5, "session_id": 6})
    pages = pages.assign(article_id=np.nan, device_type=1, is_sso_user=True, is_subscriber=False, gender=0.0, age=30.0)
    (tmp_path / "train").mkdir()
    lists = {"article_ids_inview": [[10, 11], [11, 12], [11, 10]], "article_ids_clicked": [[11], [12], [10]]}
    pages.assign(**lists).to_parquet(tmp_path / "train/behaviors.parquet")
    store = ["--store", tmp_path / "store", "--json"]
    assert run_clickmill("features", "ebnerd", "--data", tmp_path, *store).json["rows"] == 6
    for page, expected in {2: (0, 0), 3: (2, 1)}.items():
        explanation = run_clickmill("explain", "ebnerd", *store, f"impression_id={page}", "item=11").json
        counts = explanation["feedback"]["item_ctr"]
        assert (explanation["label"], counts["impressions"], counts["clicks"]) == (0, *expected)


def test_a_missing_file_column_or_key_is_named(demo, tmp_path):
    data = shutil.copytree(demo[0] / "data", tmp_path / "data")
    run = ["run", "avito", "--data", data, "--store", tmp_path / "store"]
    assert "unknown key 'epoch'" in run_clickmill(*run, "--set=train.epoch=1").error_message
    read_stream(data).drop(columns="HistCTR").to_csv(data / "trainSearchStream.tsv", sep="\t", index=False)
    assert "HistCTR" in run_clickmill(*run).error_message
    (data / "trainSearchStream.tsv").unlink()
    assert "trainSearchStream" in run_clickmill(*run).error_message
