"""Rows that share an impression key, across users, partitions and days."""

import numpy as np
import pandas as pd
import pytest

from jobs.feature_table.catalog import load_row_counts
from jobs.storage.store import Store
from schemas.errors import UserError
from tests.jobs.feature_table.random_logs import START, get_date, make_spec

SPEC = """
tables:
  log:
    path: log.parquet
    columns: {id: long, at: timestamp, user: long, ad: long, click: int}
impressions: {from: log, key: id, time: at, user: user, item: ad, label: click, keep: [user, at]}
history: {refresh: 1d}
features:
  ad_id: {category: ad}
"""


def make_day(day_index, first_id, row_count=96):
    """One row every 15 minutes, each with a distinct user."""
    offsets = np.arange(row_count)
    times = START + pd.Timedelta(days=day_index) + pd.to_timedelta(15 * offsets, "min")
    return pd.DataFrame({"id": first_id + offsets, "at": times, "user": 100 * day_index + offsets, "ad": 7, "click": 0})


def delay_rows(rows, duration):
    return rows.assign(at=rows["at"] + pd.Timedelta(duration))


def write_log(directory, *frames):
    (directory / "data").mkdir()
    pd.concat(frames).sample(frac=1, random_state=0).to_parquet(directory / "data/log.parquet")


def list_rows(rows):
    return sorted(rows[["id", "at", "user"]].itertuples(index=False, name=None))


def test_full_and_incremental_builds_drop_the_same_duplicates(build_table, tmp_path, caplog):
    day0, day1 = make_day(0, first_id=0), make_day(1, first_id=100)
    # The ids restart on day 2, and one of its rows equals a row of the previous day by chance.
    day2 = make_day(2, first_id=100)
    day2.loc[40, "user"] = day1.loc[40, "user"]
    duplicates = [
        day0[:1],
        delay_rows(day0[-1:], "20min"),
        delay_rows(day0[10:11], "1D"),
        delay_rows(day1[-1:], "20min"),
    ]
    other_users, other_ad = delay_rows(day0[20:28].assign(user=np.arange(900, 908)), "1s"), day0[30:31].assign(ad=8)
    write_log(tmp_path, day0, day1, day2[:-1], *duplicates, other_users, delay_rows(other_ad, "1s"))
    spec = make_spec(text=SPEC)

    manifests = {"full": build_table(spec, partition_count=4, store_name="full")}
    build_table(spec, partition_count=1, store_name="daily", through=get_date(0))
    manifests["daily"] = build_table(spec, partition_count=1, store_name="daily")
    for store_name, manifest in manifests.items():
        built_rows = pd.concat(pd.read_parquet(file.path) for file in manifest.files)
        assert list_rows(built_rows) == list_rows(pd.concat([day0, day1, day2[:-1]]))
        assert load_row_counts(spec, Store(str(tmp_path / store_name))) == {
            "read": 300,
            "set aside: duplicate impression": 4,
            "set aside: conflicting impression": 9,
            "kept": 287,
        }
    assert caplog.text.count("9 rows were dropped because they share ['id']") == 2


def test_conflicts_are_summed_across_partitions(build_table, tmp_path):
    rows = make_day(0, first_id=0)
    write_log(tmp_path, rows, rows[:12].assign(user=np.arange(900, 912)))
    with pytest.raises(UserError, match=r"does not identify an impression\. 12 of 108 rows"):
        build_table(make_spec(text=SPEC), partition_count=4)
