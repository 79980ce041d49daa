"""Runs the examples of docs/serving.md on the spec that docs/spec.md starts with."""

import json
import re

import numpy as np
import pandas as pd
from mlflow.pyfunc.scoring_server import invocations

from tests.commands import run_clickmill
from tests.jobs.serving.exports import QUICK_TRAINING
from tests.manual import read_code_blocks
from tests.shop import make_impressions


def test_export_ranker_and_mlflow_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop.yaml").write_text(read_code_blocks("spec.md", "yaml")[0])
    (tmp_path / "data/impressions").mkdir(parents=True)
    rows = pd.concat(make_impressions(day_index, page_count=100) for day_index in range(4))
    rows.rename(columns={"view": "request", "click": "clicked"}).to_csv("data/impressions/log.csv", index=False)
    pd.DataFrame({"ad": range(30), "title": "Red bike", "price": np.arange(30.0)}).to_parquet("data/ads.parquet")
    assert run_clickmill("features", "shop.yaml", "--data", "data", "--store", "store").text
    bundle = run_clickmill("train", "shop.yaml", "--store", "store", "--set", QUICK_TRAINING, "--json").json["bundle"]

    assert "until 2024-03-06" in run_clickmill(*read_code_blocks("serving.md", "sh")[0].split()[1:]).text
    variables = {}
    exec(read_code_blocks("serving.md", "python")[0], variables)
    assert ((variables["scores"] > 0) & (variables["scores"] < 1)).tolist() == [True, True]

    assert run_clickmill("promote", "shop.yaml", "--store", "store", "--bundle", bundle, "--force").text
    expected = variables["ranker"].score(variables["page"], {"ad": [3, 9], "slot": [1, 2]})
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store/mlflow.db")
    exec(read_code_blocks("serving.md", "python")[-1], variables)
    np.testing.assert_allclose(variables["scores"], expected)
    model, body = variables["model"], re.search("--json '(.*)'", read_code_blocks("serving.md", "sh")[-1], re.S)[1]
    response = invocations(body, "application/json", model, model.metadata.get_input_schema()).response
    np.testing.assert_allclose(json.loads(response)["predictions"], expected)
