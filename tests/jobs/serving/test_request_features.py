"""The Ranker's features equal those that the feature table later has for the same rows."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ctr_models.bundle import load_bundle
from ctr_models.inference.batch_prediction import predict_batches
from jobs.feature_table.builder import build_features
from jobs.serving import mapped_tables
from jobs.serving.exporter import export_model
from jobs.serving.ranker import Ranker
from jobs.storage.store import Store
from jobs.training.runs import get_latest_bundle
from schemas.errors import UserError
from tests.jobs.feature_table.random_logs import (
    AGGREGATE_OVERRIDES,
    CLICK_TABLE_OVERRIDES,
    START,
    add_values,
    get_date,
    make_random_log,
    make_spec,
)
from tests.jobs.serving.exports import (
    CONTEXT_MODEL,
    QUICK_TRAINING,
    assert_same_scores,
    make_request,
    score_page,
    train_and_export,
)


def score_built_rows(spec, data_directory, store, first_day):
    """Build all days, and score the table's rows from its `first_day` on."""
    manifest = build_features(spec, str(data_directory), store)
    day = sorted({file.day for file in manifest.files})[first_day]
    manifest.files = [file for file in manifest.files if file.day >= day]
    scorer = load_bundle(get_latest_bundle(spec, store))
    return pa.concat_tables(predict_batches(scorer, manifest, None, manifest.keys)).to_pandas()


@pytest.mark.parametrize(
    "overrides",
    [
        ["history={refresh: 1h, lag: 10m}", *CLICK_TABLE_OVERRIDES],
        ["history={refresh: 1s, expiry: 1d}"],
        ["history={refresh: 2d, lag: 3h, expiry: 2d}", "impressions.position=null"],
    ],
)
def test_scores_match_the_feature_table_for_any_schedule(tmp_path, monkeypatch, overrides):
    monkeypatch.setattr("jobs.feature_table.plan.choose_partition_count", lambda *_: 3)
    spec, store = (
        make_spec(CONTEXT_MODEL, QUICK_TRAINING, *AGGREGATE_OVERRIDES, *overrides),
        Store(str(tmp_path / "store")),
    )
    data_directory = add_values(make_random_log(2)).write_files(tmp_path / "data")
    ranker = train_and_export(spec, data_directory, store, tmp_path / "export", through=get_date(3))
    rows = pd.concat(pd.read_parquet(f"{data_directory}/impressions-{day}.parquet") for day in (3, 4))
    rows = rows.sample(frac=1, random_state=0)
    assert_same_scores(rows, ranker.score_pages(rows), score_built_rows(spec, data_directory, store, 3))


@pytest.mark.parametrize(("features", "hours"), [("[ad_id, hourly_ctr, ad_ctr]", 1), ("[ad_id, ad_ctr]", 24)])
def test_export_expires_with_the_finest_schedule_that_the_model_reads(tmp_path, features, hours):
    overrides = ["features.hourly_ctr={feedback: ad, refresh: 1h}", f"model={{name: fm, features: {features}}}"]
    spec, store = make_spec(QUICK_TRAINING, *overrides), Store(str(tmp_path / "store"))
    log = make_random_log(2)
    log.impressions = [row for row in log.impressions if row["at"] < START + timedelta(days=4)]
    data_directory = log.write_files(tmp_path / "data")
    ranker = train_and_export(spec, data_directory, store, tmp_path / "export", through=get_date(3))
    page, candidates = make_request()
    assert ranker.valid_until == START + timedelta(days=4, hours=hours)
    ranker.score(page | {"at": ranker.valid_until - timedelta(seconds=1)}, candidates)
    with pytest.raises(UserError, match="stale"):
        ranker.score(page | {"at": ranker.valid_until}, candidates)


def test_columns_of_a_request_replace_the_lookup(tmp_path):
    """The reference is the feature table after the joined tables have changed in the same way."""
    overrides = ["tables.ads.derive={topic: \"substring_index(topics, ' | ', 1)\"}", "features.topic={category: topic}"]
    spec, store = make_spec(CONTEXT_MODEL, QUICK_TRAINING, *overrides), Store(str(tmp_path / "store"))
    log = make_random_log(4)
    data_directory = log.write_files(tmp_path / "data")
    ranker = train_and_export(spec, data_directory, store, tmp_path / "export", through=get_date(3))
    log.ads.append({"ad": 109, "title": None, "section": None, "topics": None, "topic_scores": [1.0]})
    for index, ad in enumerate(log.ads):
        ad.update(title=f"sofa {'red' * (index % 2)}", topics="pqrs"[index % 4], topic_scores=[index / 4])
    log.write_files(tmp_path / "data", table_names=["ads"])

    rows = pd.read_parquet(f"{data_directory}/impressions-4.parquet")
    stale_scores = ranker.score_pages(rows)
    rows = rows.merge(pd.DataFrame(log.ads).drop(columns="section"), on="ad").rename(columns={"title": "ads.title"})
    scores = ranker.score_pages(rows)
    assert_same_scores(rows, scores, score_built_rows(spec, data_directory, store, 4))
    assert np.nanmax(np.abs(scores - stale_scores)) > 1e-4

    # The days before stay joined with the old table, also where a new export replays them.
    export_model(spec, store, tmp_path / "export")
    np.testing.assert_allclose(Ranker.load(tmp_path / "export").score_pages(rows.iloc[:, :8]), scores, atol=1e-6)


EXPLODED_SPEC = """
tables:
  views:
    path: views-*.parquet
    columns: {view: long, at: timestamp, user: long, shown: array<long>, clicked: array<long>}
    explode: {ad: shown}
    element_number: slot
    derive: {user: user % 5, click: "array_contains(clicked, ad)", behind: array_max(shown) - ad + size(shown)}
impressions: {from: views, key: [view, ad], time: at, user: user, item: ad, page: view, position: slot, label: click}
history: {refresh: 1d}
features: {behind: {number: behind}, slot: {category: slot}, user_ctr: {feedback: user}, ad_id: {category: ad}}
model: {name: fm}
"""


def test_candidates_imply_an_exploded_list_and_its_element_numbers(tmp_path):
    rng, spec = np.random.default_rng(0), make_spec(QUICK_TRAINING, text=EXPLODED_SPEC)
    shown = [rng.permutation(9)[:3].tolist() for _ in range(200)]
    views = pd.DataFrame({"view": range(200), "at": pd.date_range("2024-02-26", periods=200, freq="864s")})
    views = views.assign(user=rng.integers(50, size=200), shown=shown, clicked=[ads[:1] for ads in shown])
    (tmp_path / "data").mkdir()
    views.to_parquet(tmp_path / "data/views-0.parquet")
    store = Store(str(tmp_path / "store"))
    ranker = train_and_export(spec, tmp_path / "data", store, tmp_path / "export", through=get_date(0))
    rows = views[100:110].explode("shown").rename(columns={"shown": "ad"}).astype({"ad": int})
    scores = [score_page(ranker, page_rows, ["at", "user"]) for _, page_rows in rows.groupby("view")]
    expected = score_built_rows(spec, tmp_path / "data", store, 1).query("view < 110")
    assert_same_scores(rows, np.concatenate(scores), expected)
    page = {"at": "2024-02-27", "user": 1}
    np.testing.assert_array_equal(ranker.score(page | {"ad": 3}, {"slot": [1, 2]}), ranker.score(page, {"ad": [3, 3]}))
    with pytest.raises(UserError, match=r"tables\.views\.derive\.behind: .*overflow"):
        ranker.score(page, {"ad": [2**62, -(2**62)]})


DERIVED_SPEC = """
tables:
  log:
    path: log-*.parquet
    columns: {.view: long, ad: long, logged: string, origin: string, cost: double, click: int}
    derive:
      at: logged
      hour_text: substr(at, 11, 3)
      origin: concat(origin, substr(_file, 1, 3))
      origin_cost: length(origin) * cost
impressions: {from: log, key: [.view, ad], time: at, page: .view, label: click}
history: {refresh: 1d}
features: {hour: {category: hour_text}, weighted: {number: origin_cost}, ad_ctr: {feedback: ad}}
model: {name: fm}
"""


def test_derived_columns_equal_those_of_ingestion(tmp_path):
    rng, spec = np.random.default_rng(0), make_spec(QUICK_TRAINING, text=DERIVED_SPEC)
    times = pd.date_range("2024-02-26", periods=100, freq="1728s").repeat(2).strftime("%Y-%m-%dT%H:%M:%S")
    rows = pd.DataFrame({".view": np.arange(200) // 2, "ad": np.arange(200) % 7, "logged": times, "origin": "a"})
    rows = rows.assign(cost=rng.random(200), click=rng.integers(2, size=200))
    (tmp_path / "data").mkdir()
    rows.to_parquet(tmp_path / "data/log-0.parquet")
    store = Store(str(tmp_path / "store"))
    ranker = train_and_export(spec, tmp_path / "data", store, tmp_path / "export", through=get_date(0))
    assert {column.name for column in ranker.input_columns if column.is_required} == {"ad", "logged", "origin", "cost"}
    # A column that is derived from `_file` is passed, and any other one is computed.
    rows = rows[100:].assign(origin="alog", origin_cost=-1.0)
    assert_same_scores(rows, ranker.score_pages(rows), score_built_rows(spec, tmp_path / "data", store, 1))


ROW_ORDERED_SPEC = """
tables: {log: {path: log-*.csv, row_number: row, columns: {view: long, ad: long, click: int}}}
impressions: {from: log, key: row, page: view, label: click}
history: {refresh: 100rows}
features:
  ad: {category: ad}
  ad_ctr: {feedback: ad, half_life: 200rows, recency: true}
  recent_ctr: {mean: click, by: ad, window: 130rows, refresh: 200rows}
model: {name: fm}
"""


def test_request_of_a_log_without_times_follows_the_last_block(tmp_path):
    rng, spec = np.random.default_rng(0), make_spec(QUICK_TRAINING, text=ROW_ORDERED_SPEC)
    rows = pd.DataFrame({"ad": rng.integers(30, size=650), "click": rng.integers(2, size=650)})
    rows["view"] = np.arange(650) // 3
    (tmp_path / "data").mkdir()
    rows[:402].to_csv(tmp_path / "data/log-0.csv", index=False)
    store = Store(str(tmp_path / "store"))
    # The last sample page of this export continues past the end of its block.
    assert train_and_export(spec, tmp_path / "data", store, tmp_path / "export").valid_until is None
    rows[402:600].to_csv(tmp_path / "data/log-1.csv", index=False)
    build_features(spec, str(tmp_path / "data"), store)
    export_model(spec, store, tmp_path / "export")
    ranker = Ranker.load(tmp_path / "export")
    rows[600:].to_csv(tmp_path / "data/log-2.csv", index=False)
    expected = score_built_rows(spec, tmp_path / "data", store, 6)
    assert_same_scores(rows[600:].assign(row=range(601, 651)), ranker.score({}, rows[600:]), expected)


def test_columns_with_64_bit_offsets_give_the_same_scores(shop, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_tables, "MAX_NARROW_BYTES", 0)
    export_model(shop.spec, shop.store, tmp_path)
    np.testing.assert_array_equal(Ranker.load(tmp_path).score(*make_request()), shop.ranker.score(*make_request()))
