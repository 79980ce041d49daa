"""Unusual but valid specs on the embedded engine, compared with worked values."""

from datetime import date

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobs.engines.selection import use_engine
from jobs.feature_table.catalog import load_row_counts
from jobs.storage.store import Store
from schemas.errors import UserError
from tests.jobs.feature_table.random_logs import make_spec, read_table
from tests.jobs.feature_table.reference import hash_value

SPEC = """
tables:
  log:
    path: log.parquet
    key: id
    columns:
      {id: long, at: timestamp, user: long, ad: int, other.ad: string, raw: string, click: int, sizes: array<int>}
  ads: {path: ads.parquet, key: ad, columns: {ad: long, Price: double}}
impressions: {from: log, key: id, time: at, user: user, item: ad, label: click, join: [ads]}
history: {refresh: 1h}
features:
  ad_id: {category: ad}
"""
LOG = {
    "id": [1, 2, 3],
    "at": pd.date_range("2024-03-01", periods=3, tz="UTC"),
    "user": [1, 1, 1],
    "ad": [7, 8, 9],
    "other.ad": ["8", None, "7"],
    "raw": ["1", "x", "0"],
    "click": [1, 0, 0],
    "sizes": [[1], None, [2, 3]],
}


@pytest.fixture
def build_log(build_table, tmp_path):
    """A function that builds `SPEC` with overrides, and returns the manifest."""
    (tmp_path / "data").mkdir()
    pq.write_table(pa.table(LOG), tmp_path / "data/log.parquet")
    pq.write_table(pa.table({"ad": [7, 8], "Price": [0.5, 2.0]}), tmp_path / "data/ads.parquet")
    with use_engine("embedded"):
        yield lambda *overrides, **options: build_table(make_spec(*overrides, text=SPEC), **options)


def read_column(manifest, name):
    return [row[name] for _, row in sorted(read_table(manifest).items())]


def test_first_of_two_aliases_that_differ_in_case_is_the_struct(build_log):
    joins = "impressions.join=[{table: ads, as: p}, {table: ads, as: P, 'on': other.ad}]"
    manifest = build_log(joins, "features.first={number: P.price + 1}", "features.second={number: P.Price}")
    assert read_column(manifest, "first") == [1.5, 3.0, None]
    assert read_column(manifest, "second") == [2.0, None, 0.5]


def test_expression_of_a_joined_table_is_evaluated_on_nulls_for_a_miss(build_log):
    manifest = build_log("features.cost={number: 'coalesce(price, -1)'}", "impressions.keep=[ads.Price, sizes]")
    assert read_column(manifest, "cost") == [0.5, 2.0, -1.0]
    assert read_column(manifest, "ads.Price") == [0.5, 2.0, None]
    assert read_column(manifest, "sizes") == LOG["sizes"]


@pytest.mark.parametrize(("source", "text"), [("1.0", "1"), ("1.50", "1.50"), ("true", "true"), ("null", None)])
def test_constant_is_hashed_as_its_id_string(build_log, source, text):
    manifest = build_log(f"features.constant={{category: '{source}'}}")
    assert read_column(manifest, "constant") == [text and hash_value(text)] * 3


def test_self_join_does_not_multiply_duplicate_impressions(build_log, tmp_path):
    pq.write_table(pa.table(LOG).take([0, 0, 1, 2]), tmp_path / "data/log.parquet")
    join = "impressions.join=[{table: log, as: twin}]"
    build_log(join)
    counts = load_row_counts(make_spec(join, text=SPEC), Store(str(tmp_path / "store")))
    assert counts == {"read": 4, "set aside: duplicate impression": 1, "kept": 3}


@pytest.mark.parametrize(
    ("override", "expected"), [("impressions.predict=id != 2", [1, 0]), ("exclude.where=id = 2", [1, None, 0])]
)
def test_label_may_fail_on_a_row_that_needs_none(build_log, override, expected):
    label = "impressions.label=cast(raw AS int)"
    with pytest.raises(UserError, match=r"impressions\.label: .* cannot convert"):
        build_log(label)
    assert read_column(build_log(label, override), "label") == expected


@pytest.mark.parametrize("source", ["sizes", "'null'"])
def test_position_that_cannot_be_sorted_is_rejected(build_log, source):
    with pytest.raises(UserError, match=r"impressions\.position: .* cannot be sorted"):
        build_log(f"impressions.position={source}")


def test_item_files_with_a_required_version_column_are_extended(build_log):
    contexts = "contexts={unclicked: 2, fields: [ad_id]}"
    (path,) = build_log(contexts, through=date(2024, 3, 1)).item_files
    assert not pq.read_schema(path).field("_version").nullable
    build_log(contexts, through=date(2024, 3, 2))
    last_context = read_column(build_log(contexts), "_context_unclicked")[-1]
    assert [item["_item"] for item in last_context] == ["8"]
