"""Which engine runs a spec, as seen through the command line."""

import subprocess
import sys

import pandas as pd
import pytest

from jobs.engines import selection
from jobs.feature_table.catalog import load_manifest
from jobs.storage.store import Store
from schemas.loading import load_spec
from tests.commands import run_clickmill
from tests.jobs.feature_table.random_logs import START, read_table

# `levenshtein` is not on the allowlist. The features use it before a join, after one, and on a row without a match.
SPEC = """
tables:
  log:
    path: log.parquet
    columns: {id: long, at: timestamp, ad: long, query: string, click: int}
    derive: {distance: "levenshtein(query, 'red')"}
  ads: {path: ads.parquet, key: ad, columns: {ad: long, title: string, size: int}}
impressions: {from: log, join: [ads], key: id, time: at, label: click}
history: {refresh: 1d}
features:
  distance: {number: distance}
  title_distance: {number: "coalesce(levenshtein(title, 'red'), -1)"}
  query_distance: {number: "levenshtein(query, ads.title) * size"}
"""


@pytest.fixture
def arguments(tmp_path):
    log = {"id": range(4), "at": START, "ad": [1, 2, 3, 1], "query": ["red", "bed", "reds", None], "click": 0}
    pd.DataFrame(log).to_parquet(tmp_path / "log.parquet")
    pd.DataFrame({"ad": [1, 2], "title": ["rod", "bed"], "size": [10, 20]}).to_parquet(tmp_path / "ads.parquet")
    (tmp_path / "ads.yaml").write_text(SPEC)
    selection._log_fallback.cache_clear()
    return [tmp_path / "ads.yaml", "--data", tmp_path, "--store", tmp_path / "store"]


def test_auto_takes_spark_for_an_expression_outside_the_allowlist_and_says_why(arguments, tmp_path):
    result = run_clickmill("features", *arguments)
    assert "4  " in result.text
    assert "Using Spark for features.query_distance: `levenshtein`" in result.stderr
    table = read_table(load_manifest(load_spec(str(tmp_path / "ads.yaml")), Store(str(tmp_path / "store"))))
    values = [[table[index,][name] for index in range(4)] for name in ("distance", "title_distance", "query_distance")]
    assert values == [[0, 1, 1, None], [1, 1, -1, 1], [10, 0, None, None]]


def test_failure_in_a_spark_expression_names_its_key(arguments):
    override = "--set=features.small={number: \"tinyint(levenshtein(query, '') * 50)\"}"
    assert run_clickmill("features", *arguments, override).error_message.startswith("features.small: `tinyint(")


def test_embedded_refuses_an_expression_outside_the_allowlist(arguments):
    message = run_clickmill("features", *arguments, "--engine=embedded").error_message
    assert message.startswith("tables.log.derive.distance: the embedded engine cannot evaluate this: `levenshtein`")


@pytest.mark.parametrize("name", ["avito", "criteo", "zhihu"])
def test_builtin_spec_builds_without_importing_spark(name, tmp_path):
    assert run_clickmill("sample", name, tmp_path / "data", "--rows=3000").text
    script = "import sys; sys.modules['pyspark'] = None; from jobs.cli import main; main()"
    command = [sys.executable, "-c", script, "features", name, "--data=data", "--store=store"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
