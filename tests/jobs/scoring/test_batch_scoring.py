import csv

import numpy as np
import pandas as pd
import pytest

from jobs.feature_table import plan
from tests.commands import run_clickmill
from tests.shop import ShopProject, get_date, make_impressions


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    """A project with a trained model, and its predictions for the test split, which is day 3."""
    shop = ShopProject(tmp_path_factory.mktemp("shop"))
    for day_index in range(4):
        shop.write_day(day_index)
    split = f"split={{valid_from: {get_date(2)}, test_from: {get_date(3)}}}"
    result = run_clickmill("run", *shop.cli_arguments, "--set", split, "--json")
    return shop, pd.read_parquet(result.json["predictions"])


@pytest.fixture
def trained_shop(training_run):
    return training_run[0]


def run_score(shop, rows, output_path, *options):
    input_path = output_path.with_name("input.csv")
    rows.drop(columns="click").to_csv(input_path, index=False)
    return run_clickmill("score", *shop.cli_arguments, "--input", input_path, "--output", output_path, *options)


def test_scores_match_evaluation_and_store_is_unchanged(training_run, tmp_path, monkeypatch):
    shop, predictions = training_run
    monkeypatch.setattr(plan, "choose_partition_count", lambda *_: 3)
    modification_times = shop.get_modification_times()
    assert run_score(shop, make_impressions(3), tmp_path / "scores.parquet", "--json").json["rows"] == 1800
    scores = pd.read_parquet(tmp_path / "scores.parquet")
    assert list(scores) == ["view", "ad", "score"]
    merged = scores.merge(predictions, on=["view", "ad"], validate="1:1")
    assert len(merged) == 1800
    np.testing.assert_allclose(merged["score_x"], merged["score_y"], atol=1e-6)
    assert shop.get_modification_times() == modification_times


def test_extreme_ids_get_finite_scores_and_csv_formulas_are_escaped(trained_shop, tmp_path):
    rows = make_impressions(4, page_count=2).assign(
        view=["=1+1"] * 3 + ['a "b", c'] * 2 + ["-5"],
        ad=[-1, 2**62, 5, 1, 2, 3],
        user=pd.array([None, None, None, -7, -7, 2**60], "Int64"),
    )
    assert run_score(trained_shop, rows, tmp_path / "scores.csv").exit_status == 0
    with open(tmp_path / "scores.csv", newline="") as file:
        scores = {(row["view"], int(row["ad"])): float(row["score"]) for row in csv.DictReader(file)}
    assert scores.keys() == set(zip(["'=1+1"] * 3 + list(rows["view"][3:]), rows["ad"], strict=True))
    assert all(0 < score < 1 for score in scores.values())


def test_stale_history_is_rejected_without_allow_stale(trained_shop, tmp_path):
    rows, output_path = make_impressions(5, page_count=5).assign(ID=range(101, 116)), tmp_path / "submission.csv"
    message = run_score(trained_shop, rows, output_path).error_message
    assert "stale" in message
    assert f"{get_date(4)} 00:00:00" in message
    assert not output_path.exists()
    assert run_score(trained_shop, rows, output_path, "--allow-stale", "--submission").exit_status == 0
    submission = pd.read_csv(output_path)
    assert list(submission) == ["ID", "Clicked"]
    assert sorted(submission["ID"]) == list(range(101, 116))


def test_output_directory_is_not_overwritten(trained_shop, tmp_path):
    (tmp_path / "existing").mkdir()
    result = run_score(trained_shop, make_impressions(3, page_count=1), tmp_path / "existing")
    assert "is a directory" in result.error_message
