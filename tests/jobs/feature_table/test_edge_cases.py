"""Hash values, skewed keys, duplicate rows and invalid input."""

import numpy as np
import pandas as pd
import pytest

from jobs.feature_table.catalog import load_row_counts
from jobs.storage.store import Store
from schemas.errors import UserError
from tests.jobs.feature_table.random_logs import START, make_spec, read_table
from tests.jobs.feature_table.reference import hash_value

SPEC = """
tables:
  log:
    path: log.parquet
    columns: {id: long, view: long, at: timestamp, user: long, ad: long, click: int}
impressions: {from: log, key: id, time: at, user: user, item: ad, page: view, label: click}
history: {refresh: 1s}
features:
  ad_id: {category: ad}
  ad_ctr: {feedback: ad}
contexts: {clicked: 2, unclicked: 2, fields: [ad_id]}
"""


def make_log(row_count):
    """Return one user's pages of two rows, a second apart. Ad 7 is on each page, and is clicked on every other."""
    ids = np.arange(row_count)
    columns = {"id": ids, "view": ids // 2, "at": START + pd.to_timedelta(ids // 2, "s"), "user": 1}
    return pd.DataFrame(columns | {"ad": np.where(ids % 2, ids % 1000 + 10, 7), "click": (ids % 4 == 0).astype(int)})


@pytest.fixture
def build_from_rows(build_table, tmp_path):
    def run_build(rows, *overrides):
        (tmp_path / "data").mkdir(exist_ok=True)
        rows.to_parquet(tmp_path / "data/log.parquet")
        return build_table(make_spec(*overrides, text=SPEC), partition_count=2)

    return run_build


def test_documented_hashes_are_independent_of_id_type(build_from_rows):
    features = {name: f"{{category: 'CAST(ad AS {name})'}}" for name in ("int", "double", "string")}
    features |= {"words": """{text: "'Шина!'"}""", "pair": "{cross: [ad, user]}"}
    rows = read_table(
        build_from_rows(make_log(4), *(f"features.as_{name}={config}" for name, config in features.items()))
    )
    row = rows[2,]
    assert {row["ad_id"], row["as_int"], row["as_double"], row["as_string"]} == {-7434725489921472031}
    assert row["_context_clicked"][0]["ad_id"] == -7434725489921472031
    assert (row["as_words"], row["as_pair"]) == ([3735109232002650224], 4829767944139479447)


def test_skewed_user_and_ad_with_a_million_impressions(build_from_rows):
    manifest = build_from_rows(make_log(1_000_000))
    rows = pd.read_parquet(manifest.files[-1].path).set_index("id")
    assert manifest.row_count == 1_000_000
    assert rows.loc[999_998, ["ad_ctr_impressions", "ad_ctr_clicks"]].tolist() == [499_999, 250_000]
    assert [len(rows.loc[999_998, f"_context_{name}"]) for name in ("clicked", "unclicked")] == [2, 2]


def test_duplicate_impression_counts_once_and_keeps_its_click(build_from_rows, tmp_path):
    rows = make_log(8)
    table = read_table(build_from_rows(pd.concat([rows, rows[:1].assign(click=0), rows[1:2]])))
    assert [table[id_,]["label"] for id_ in range(8)] == rows["click"].tolist()
    assert table[6,]["ad_ctr_impressions"] == 3
    counts = load_row_counts(make_spec(text=SPEC), Store(str(tmp_path / "store")))
    assert counts == {"read": 10, "set aside: duplicate impression": 2, "kept": 8}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": 1}, "does not identify an impression"),
        ({"view": 1}, "has 10,002 rows, and the limit is 10,000"),
        ({"click": 2}, "'click' is neither 0 nor 1"),
    ],
)
def test_invalid_key_page_or_label_is_rejected(build_from_rows, change, message):
    with pytest.raises(UserError, match=message):
        build_from_rows(make_log(10_002).assign(**change))


def test_invalid_expression_raises_user_error_without_java_stack_trace(build_from_rows, caplog):
    with pytest.raises(UserError, match=r"features\.cost: 'price \* 2' is neither a column"):
        build_from_rows(make_log(4), "features.cost={number: price * 2}")
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_join_with_majority_of_misses_requires_may_miss(build_from_rows, tmp_path):
    (tmp_path / "data").mkdir()
    pd.DataFrame({"ad": [11], "price": [2.5]}).to_parquet(tmp_path / "data/ads.parquet")
    overrides = (
        "tables.ads={path: ads.parquet, key: ad, columns: {ad: long, price: double}}",
        "features.cost={number: price}",
    )
    texts = {
        "price_text": "string(price)",
        "or_seven": "nvl(string(price), '7')",
        "with_user": "concat(user, ' ', price)",
    }
    overrides += tuple(f'features.{name}={{text: "{source}"}}' for name, source in texts.items())
    with pytest.raises(UserError, match="399 of 400 impressions find no row in table 'ads'"):
        build_from_rows(make_log(400), *overrides, "impressions.join=[ads]")
    table = read_table(build_from_rows(make_log(400), *overrides, "impressions.join=[{table: ads, may_miss: true}]"))
    assert {key: row["cost"] for key, row in table.items() if row["cost"]} == {(1,): 2.5}
    hash_1, hash_2, hash_5, hash_7 = map(hash_value, (1, 2, 5, 7))
    assert [table[1,][name] for name in texts] == [[hash_2, hash_5], [hash_2, hash_5], [hash_1, hash_2, hash_5]]
    assert [table[0,][name] for name in texts] == [None, [hash_7], None]
