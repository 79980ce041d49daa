"""Watermarks, the rejection of implausible dates, and the limit on unreadable rows."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobs.ingestion.history.rejections import find_rejected_days
from jobs.ingestion.history.watermarks import compute_watermark, get_current_time
from jobs.ingestion.records import IngestedFile, IngestionRecord, PartialDaySummary, SourceFileRecord, TableSnapshot
from schemas.errors import UserError
from schemas.timing import MICROSECONDS_PER_DAY
from tests.jobs.ingestion.daily_log import assert_rows, make_rows

FIRST_DAY = 19_000


def write_snapshot(directory, *times_in_days):
    """Write a table with one row for each time, in days since `FIRST_DAY`, and return its snapshot."""
    times, source = (
        ((FIRST_DAY + np.concatenate(times_in_days)) * MICROSECONDS_PER_DAY).astype(np.int64),
        SourceFileRecord(id="", name=""),
    )
    for day in np.unique(times // MICROSECONDS_PER_DAY).tolist():
        day_times = times[times // MICROSECONDS_PER_DAY == day]
        pq.write_table(pa.table({"_at": day_times}), directory / f"{day}.parquet")
        source.files.append(IngestedFile(path=f"{day}.parquet", size=0, rows=len(day_times), day=day))
        source.days.append(
            PartialDaySummary(day=day, rows=len(day_times), hash_sum=0, first=day_times.min(), last=day_times.max())
        )
    return TableSnapshot("log", str(directory), 0, IngestionRecord(spark_schema="", sources={"": source}))


def make_traffic(start, end, rows_per_day=1_000):
    return np.linspace(start, end, round((end - start) * rows_per_day), endpoint=False)


WATERMARKS = {
    "complete days": ([make_traffic(0, 3)], 3),
    "ends at noon": ([make_traffic(0, 2.5)], 2.5),
    "ends at noon, with a row at night": ([make_traffic(0, 2.5), [2.99]], 2.5),
    "ends at noon, with rows on later days": ([make_traffic(0, 2.5), [3.01, 4.5, 9.9]], 2.5),
    "the first minutes of a day": ([make_traffic(0, 3.01)], 3.01),
    "opening hours": ([make_traffic(day + 0.4, day + 0.7) for day in range(3)], 3),
    "dates only": ([[0] * 50, [1] * 50], 2),
    "a lasting drop in traffic": ([make_traffic(0, 7, 10_000), make_traffic(7, 13, 100)], 13),
}


@pytest.mark.parametrize(("times", "expected"), WATERMARKS.values(), ids=WATERMARKS)
def test_watermark_is_the_end_of_continuous_traffic(tmp_path, times, expected):
    assert compute_watermark(write_snapshot(tmp_path, *times)) / MICROSECONDS_PER_DAY - FIRST_DAY == pytest.approx(
        expected, abs=0.002
    )


def test_only_small_isolated_days_and_future_days_are_rejected(tmp_path):
    future_day = get_current_time() // MICROSECONDS_PER_DAY + 5 - FIRST_DAY
    times = [-FIRST_DAY] * 500, [-100, -99, -20], make_traffic(0, 9), make_traffic(60, 61), [200, future_day]
    days = write_snapshot(tmp_path, *times).days
    rejected = {day - FIRST_DAY: reason for day, reason in find_rejected_days(days, []).items()}
    assert rejected == dict.fromkeys([-FIRST_DAY, -100, -99, 200], "stray date") | {future_day: "future date"}
    assert FIRST_DAY - 100 not in find_rejected_days(days, [FIRST_DAY - 99])


def test_outlier_dates_are_listed_and_accepted_once_nearby_days_arrive(daily_log):
    early_rows = make_rows(50, 1)
    extreme_rows = make_rows(0, 2, seed=1).assign(at=["0001-01-01 00:00:00", "9999-12-31 23:59:59"])
    daily_log.deliver("log/0.csv", make_rows(0), early_rows, extreme_rows)
    table = daily_log.ingest("tables.log.time_zone=America/New_York")
    assert (table.row_count, table.rejected_counts) == (48, {"stray date": 2, "future date": 1})
    assert sorted(pq.read_table(table.rejected_row_files)["reason"].to_pylist()) == ["future date", *["stray date"] * 2]
    daily_log.deliver("log/1.csv", make_rows(51))
    assert_rows(daily_log.ingest("tables.log.time_zone=America/New_York"), make_rows(0), early_rows, make_rows(51))


def test_unreadable_rows_concentrated_in_a_day_or_in_clicks_fail(daily_log):
    rows = pd.concat([make_rows(day, 40) for day in range(120)], ignore_index=True).astype({"at": str, "ad": str})
    rows["click"] = (rows.index % 150 == 0).astype(int)
    is_one_day, is_click = rows.index // 40 == 7, rows["click"] == 1
    for column, is_corrupted, message in [("at", is_one_day, "of one day"), ("ad", is_click, "32 of the 32 clicks")]:
        daily_log.deliver("log/log.csv", rows.assign(**{column: rows[column].mask(is_corrupted, "?")}))
        with pytest.raises(UserError, match=message):
            daily_log.ingest()
    daily_log.deliver("log/log.csv", rows.assign(ad=rows["ad"].mask(rows.index % 149 == 1, "?")))
    assert daily_log.ingest().rejected_counts == {"unreadable": 33}
