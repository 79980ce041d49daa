"""Builds that depend on earlier ones: snapshot bindings, attribution windows, page times and lost files."""

from datetime import date

import pandas as pd
import pyarrow.parquet as pq
import pytest

from jobs.feature_table.builder import build_features
from jobs.feature_table.catalog import load_build_record
from jobs.feature_table.freshness import HistoryFreshness, describe_staleness
from jobs.feature_table.snapshots import vacuum_ingested_tables
from jobs.ingestion.history.catalog import load_ingested_tables
from tests.jobs.ingestion.daily_log import ROW_NUMBER_KEY, START_TIME, DailyLog, make_rows

ADS_OVERRIDES = (
    "impressions.join=[ads]",
    "tables.ads={path: ads.csv, key: ad, columns: {ad: long, total: double}}",
    "features.total_clicks={number: total}",
)


@pytest.fixture
def daily_log(tmp_path):
    return DailyLog(tmp_path)


def build_rows(daily_log, *overrides, **options):
    manifest = build_features(daily_log.load_spec(*overrides), daily_log.data_directory, daily_log.store, **options)
    rows = pd.concat([pq.ParquetFile(file.path).read().to_pandas() for file in manifest.files])
    return rows.assign(day=(rows["_time"].dt.tz_localize(None) - START_TIME).dt.days)


def get_values_by_day(rows, name):
    return {day: set(values.fillna(-1)) for day, values in rows.groupby("day")[name]}


def test_day_keeps_its_snapshot_until_rebuild_from(daily_log):
    for day in (0, 2, 3):
        daily_log.deliver("ads.csv", pd.DataFrame({"ad": range(10), "total": day, "rank": day}))
        late_rows = [make_rows(0, 1, seed=1), make_rows(1)] if day == 3 else []
        daily_log.deliver(f"log/{day}.csv", make_rows(day), *late_rows)
        rows = build_rows(daily_log, *ADS_OVERRIDES)
    expected_totals = {0: {0}, 1: {2}, 2: {2}, 3: {3}}
    assert get_values_by_day(rows, "total_clicks") == expected_totals

    vacuum_ingested_tables(daily_log.load_spec(*ADS_OVERRIDES), daily_log.store, horizon=2**40)
    extended_overrides = (
        *ADS_OVERRIDES,
        "tables.ads.columns.rank=double",
        "features.ad_rank={number: rank}",
        "name=experiment",
    )
    rows = build_rows(daily_log, *extended_overrides)
    assert get_values_by_day(rows, "total_clicks") == expected_totals
    assert get_values_by_day(rows, "ad_rank") == {0: {-1}, 1: {-1}, 2: {-1}, 3: {3}}

    rows = build_rows(daily_log, *extended_overrides, rebuild_from=date(2024, 3, 3))
    assert get_values_by_day(rows, "ad_rank") == {0: {-1}, 1: {-1}, 2: {3}, 3: {3}}


def test_attribution_window_closes_only_where_click_table_is_complete(daily_log):
    overrides = (
        "impressions.label=null",
        "impressions.clicks={table: clicks, on: id, window: 2h}",
        "tables.clicks={path: clicks, time: at, columns: {id: long, at: timestamp}}",
        "features.ad_ctr={feedback: ad}",
    )
    log = pd.concat([make_rows(day, 200) for day in range(5)], ignore_index=True)
    clicks = log.query("click == 1").assign(at=lambda rows: rows["at"] + pd.Timedelta("1h"))
    click_days = (clicks["at"] - START_TIME) / pd.Timedelta("1D")
    outlier = clicks.tail(1).assign(id=-1, at=START_TIME + pd.Timedelta("9D"))
    daily_log.deliver("log/log.csv", log, outlier)
    daily_log.deliver("clicks/0.csv", clicks[(click_days // 1 != 2) & (click_days < 4.5)], outlier)

    def assert_labels(open_intervals):
        rows = log.merge(build_rows(daily_log, *overrides), on="id")
        starts = (rows["at"] - START_TIME) / pd.Timedelta("1D")
        is_open = sum((starts + 2 / 24 >= start) & (starts < end) for start, end in open_intervals) > 0
        assert list(rows["label"].isna()) == list(is_open)
        assert list(rows["label"].dropna()) == list(rows["click"][~is_open])

    watermark = click_days[click_days < 4.5].max()
    assert_labels([(2, 3), (watermark, 9)])
    spec = daily_log.load_spec(*overrides)
    freshness = HistoryFreshness(
        spec, load_build_record(spec, daily_log.store)[1], load_ingested_tables(spec, daily_log.store)
    )
    assert (
        describe_staleness(freshness.schedules, freshness.history_end, pd.Timestamp("2024-03-05 23:00").value // 1_000)
        is None
    )
    assert "stale" in describe_staleness(
        freshness.schedules, freshness.history_end, pd.Timestamp("2024-03-06 01:00").value // 1_000
    )

    daily_log.deliver("clicks/1.csv", clicks[(click_days // 1 == 2) | click_days.between(4.5, 5)])
    assert_labels([(5, 9)])


def test_page_spans_files_and_reused_page_id_starts_new_page(daily_log):
    overrides = (
        *ROW_NUMBER_KEY,
        "impressions.page=id",
        "features={size: {page: size}, ad_ctr: {feedback: ad}}",
    )

    def make_page(page, *times):
        return pd.DataFrame(
            {"id": page, "at": [START_TIME + pd.Timedelta(time) for time in times], "ad": page, "click": 1}
        )

    # Page 1 spans midnight, and its later rows arrive first.
    daily_log.deliver("log/b.csv", make_page(1, "1D 1s", "1D 2s"), make_page(2, "1D 9h", "2D 9h", "2D 9h 5s"))
    build_rows(daily_log, *overrides)
    daily_log.deliver("log/a.csv", make_page(1, "23h 59m"))
    rows = build_rows(daily_log, *overrides).sort_values("row")
    assert list(rows["day"]) == [0, 0, 1, 2, 2, 0]
    assert list(rows["size"]) == [3, 3, 1, 2, 2, 3]
    assert list(rows["ad_ctr_clicks"]) == [0, 0, 0, 1, 1, 0]


def test_may_miss_does_not_change_definition_hash(daily_log):
    spec_with_may_miss = daily_log.load_spec(*ADS_OVERRIDES, "impressions.join=[{table: ads, may_miss: true}]")
    assert spec_with_may_miss.definition_hash == daily_log.load_spec(*ADS_OVERRIDES).definition_hash


def test_lost_file_or_reordered_derive_triggers_rebuild(daily_log):
    log = pd.concat([make_rows(0), make_rows(1)])
    daily_log.deliver("log/log.csv", log)
    overrides = (
        "features={value: {number: twice}, ad_ctr: {feedback: ad}}",
        "tables.log.derive={ad: ad + 1, twice: ad * 2}",
    )
    expected = build_rows(daily_log, *overrides)
    assert list(expected.sort_values("id")["value"]) == list(2 * log["ad"] + 2)
    next((daily_log.root / "store/features").glob("*/2024-03-02/*.parquet")).unlink()
    next((daily_log.root / "store/features").glob("*/_state/*/*.parquet")).unlink()
    pd.testing.assert_frame_equal(build_rows(daily_log, *overrides), expected)
    reordered = build_rows(daily_log, overrides[0], "tables.log.derive={twice: ad * 2, ad: ad + 1}")
    assert list(reordered.sort_values("id")["value"]) == list(2 * log["ad"])
