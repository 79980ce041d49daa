"""Trains small models, and compares the Ranker with `clickmill score`."""

from datetime import timedelta

import numpy as np
import pandas as pd

from jobs.feature_table.builder import build_features
from jobs.serving.exporter import export_model
from jobs.serving.ranker import Ranker
from jobs.training.runs import train_model
from tests.commands import run_clickmill
from tests.jobs.feature_table.random_logs import START

CONTEXT_MODEL = "model={name: dcin-pooling, size: 4}"
QUICK_TRAINING = "train={epochs: 1, batch_size: 256, learning_rate: 0.01, precision: fp32}"


def train_and_export(spec, data_directory, store, output_directory, through=None):
    """Return the Ranker of a new model of `spec`."""
    train_model(spec, store, build_features(spec, str(data_directory), store, through))
    export_model(spec, store, output_directory)
    return Ranker.load(output_directory)


def score_in_batch(spec_arguments, input_path, output_directory):
    output_path = output_directory / "scores.parquet"
    assert run_clickmill("score", *spec_arguments, "--input", input_path, "--output", output_path).text
    return pd.read_parquet(output_path)


def score_page(ranker, rows, shared_columns):
    """Send one page's `rows` as Python values."""
    return ranker.score(rows[shared_columns].to_dict("records")[0], rows.drop(columns=shared_columns).to_dict("list"))


def assert_same_scores(rows, scores, expected):
    """`expected` is the output of `clickmill score` for `rows`, which omits the rows that `scores` has as NaN."""
    actual = rows.assign(actual=scores).dropna(subset="actual")
    key = [name for name in expected if name != "score"]
    merged = actual.merge(expected.drop_duplicates(key), on=key)
    assert len(merged) == len(actual) == len(expected)
    assert merged["score"].nunique() > len(merged) / 4
    np.testing.assert_allclose(merged["actual"], merged["score"], rtol=0, atol=1e-5)


def make_request():
    """Return the page and the candidates of a request for the `shop` fixture."""
    page = {"view": 1, "viewer": "ann", "at": START + timedelta(days=4, hours=9), "query": "red bike", "paid": 1}
    return page, {"ad": [7, 100, 101, 2**53 + 1], "slot": [2, 0, 1, 3]}
