"""A model with several targets gives the same predictions in every way of scoring."""

import numpy as np
import pandas as pd
import pytest

import clickmill
from tests.commands import run_clickmill

SPEC = """
tables:
  log:
    path: log.parquet
    columns: {id: long, ad: long, at: timestamp, click: int, bought: boolean, cost: double, importance: double}
impressions: {from: log, key: id, time: at, label: click, predict: ad > 0, weight: importance, outcomes: [bought, cost]}
history: {refresh: 1d}
features: {advert: {category: ad}}
model: {name: mmoe, size: 4, hidden: [8], targets: [{name: bought, after_click: true}, cost]}
train: {epochs: 1, batch_size: 256, half_life: 1d, precision: fp32}
submission: {id: id, score: IsClick}
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("targets"), np.random.default_rng(0)
    log = pd.DataFrame({"id": np.arange(1000), "ad": rng.integers(6, size=1000), "click": rng.integers(2, size=1000)})
    log["at"] = pd.Timestamp("2024-03-01") + pd.to_timedelta(log["id"] * 4, "min")
    log["bought"], log["cost"], log["importance"] = rng.random(1000) < 0.3, log["ad"] * 2.5, rng.random(1000)
    (directory / "data").mkdir()
    log.to_parquet(directory / "data/log.parquet")
    (directory / "spec.yaml").write_text(SPEC)
    return directory


def test_project_command_and_ranker_agree_on_every_target(directory):
    project = clickmill.Project(directory / "spec.yaml", data=directory / "data", store=directory / "store")
    project.build_features()
    project.train()
    page, candidates = {"at": pd.Timestamp("2024-03-04 09:00")}, {"id": [1003, 1001, 1002], "ad": [5, 0, 2]}
    frame = pd.DataFrame(page | candidates)
    expected = project.score(frame)
    assert list(expected) == ["id", "score", "score_bought", "score_cost"]
    assert list(expected["id"]) == candidates["id"]
    assert list(expected["score_cost"].isna()) == [False, True, False]

    frame.to_parquet(directory / "input.parquet")
    options = [f"--{name}={directory / name}" for name in ("data", "store")]
    options += [f"--input={directory}/input.parquet", f"--output={directory}/scores.csv"]
    assert run_clickmill("score", directory / "spec.yaml", *options).text
    actual = pd.read_csv(directory / "scores.csv").sort_values("id")
    np.testing.assert_allclose(actual, expected.dropna().sort_values("id"), rtol=1e-5)
    project.score_file(directory / "input.parquet", directory / "submission.csv", submission=True)
    assert list(pd.read_csv(directory / "submission.csv")) == ["id", "IsClick"]

    project.export(directory / "export")
    ranker = clickmill.Ranker.load(directory / "export")
    scores = ranker.score_targets(page, candidates)
    assert list(scores) == ["score", *ranker.target_names] == ["score", "bought", "cost"]
    np.testing.assert_allclose(pd.DataFrame(scores), expected.drop(columns="id"), rtol=1e-5)
    np.testing.assert_allclose(ranker.score(page, candidates), scores["score"], rtol=1e-6)
    assert [len(values) for values in ranker.score_targets(page, {"id": [], "ad": []}).values()] == [0, 0, 0]
    assert np.isnan(ranker.score_targets(page, {"id": [1], "ad": [0]})["cost"]).all()
