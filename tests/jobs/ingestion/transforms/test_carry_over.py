"""A changed table definition keeps the rows whose raw files were deleted."""

import pandas as pd
import pytest

from jobs.ingestion.pipeline import retract_rows
from jobs.ingestion.table_plans import build_table_plans
from schemas.errors import UserError
from tests.jobs.ingestion.daily_log import ROW_NUMBER_KEY, assert_rows, make_rows, read_stored_rows

DAYS = [make_rows(day).assign(device="ios") for day in range(4)]


def test_carried_over_rows_are_converted_and_new_columns_are_null(engine, daily_log):
    old_overrides = (*ROW_NUMBER_KEY, "tables.log.derive={doubled: ad * 2, click: 1 - click}")
    for day in range(2):
        daily_log.deliver(f"log/{day}.csv", DAYS[day].drop(columns="device"))
    daily_log.ingest(*old_overrides)
    daily_log.delete("log/0.csv")
    daily_log.deliver("log/2.csv", DAYS[2])
    new_overrides = (
        *ROW_NUMBER_KEY,
        "tables.log.derive={doubled: id * 2, click: 1 - click}",
        "tables.log.columns={id: long, at: timestamp, ad: string, click: int, device: string}",
        "tables.log.null_values='3'",
    )
    stored_rows, raw_rows = read_stored_rows(daily_log.ingest(*new_overrides)).sort_values("row"), pd.concat(DAYS[:3])
    assert list(stored_rows["row"]) == list(range(1, 145))
    assert list(stored_rows["device"].fillna("null")) == ["null"] * 96 + ["ios"] * 48
    assert list(stored_rows["ad"].fillna("null")) == ["null" if ad == 3 else str(ad) for ad in raw_rows["ad"]]
    assert list(stored_rows["click"]) == list(1 - raw_rows["click"])
    assert list(stored_rows["doubled"].dropna()) == [2 * row_id for row_id in raw_rows["id"] if row_id != 3]

    # The old definition inherits a file that was delivered and deleted since it was last ingested.
    daily_log.delete("log/2.csv")
    assert list(read_stored_rows(daily_log.ingest(*old_overrides)).sort_values("row")["id"]) == list(raw_rows["id"])


def test_idle_definition_inherits_corrections_and_reverts_of_deleted_files(daily_log):
    sibling_override, corrected_rows = "tables.log.null_values=none", DAYS[0].head(40)
    daily_log.deliver("log/0.csv", DAYS[0])
    daily_log.ingest()
    daily_log.deliver("log/0.csv", corrected_rows)
    daily_log.ingest(sibling_override)
    daily_log.rename("log/0.csv", "log/0.csv.1")
    daily_log.ingest(sibling_override)
    assert_rows(daily_log.ingest(), corrected_rows)

    daily_log.deliver("log/1.csv", DAYS[1])
    daily_log.ingest()
    daily_log.deliver("log/1.csv", DAYS[1].head(40))
    daily_log.ingest()
    daily_log.ingest(sibling_override)
    daily_log.deliver("log/1.csv", DAYS[1])
    daily_log.ingest(sibling_override)
    daily_log.delete("log/1.csv")
    assert_rows(daily_log.ingest(), corrected_rows, DAYS[1])


def test_incompatible_change_fails_until_rows_are_retracted(daily_log):
    daily_log.deliver("log/0.csv", DAYS[0])
    daily_log.deliver("log/1.csv", DAYS[1])
    daily_log.ingest()
    daily_log.delete("log/0.csv")
    with pytest.raises(UserError, match=r"such as log/0.csv.*tables.log.time_zone has changed"):
        daily_log.ingest("tables.log.time_zone=Asia/Tokyo")
    retract_rows(daily_log.load_spec("tables.log.time_zone=Asia/Tokyo"), daily_log.store, "log", "log/0.csv")
    assert_rows(daily_log.ingest("tables.log.time_zone=Asia/Tokyo"), DAYS[1])


def test_moved_and_renamed_table_keeps_its_history(daily_log):
    daily_log.deliver("log/0.csv", DAYS[0])
    daily_log.ingest()
    daily_log.delete("log/0.csv")
    daily_log.deliver("v2/1.csv", DAYS[1])
    assert_rows(daily_log.ingest("tables.log.path=v2"), *DAYS[:2])
    rename_override = "tables={views: {path: v2, columns: {id: long, at: timestamp, ad: long, click: int}}}"
    assert_rows(daily_log.ingest(rename_override, "impressions.from=views", table="views"), *DAYS[:2])


def test_derive_order_changes_definition_hash_only_if_it_affects_values(daily_log):
    def get_definition_hash(derive):
        return build_table_plans(daily_log.load_spec(f"tables.log.derive={{{derive}}}"))["log"].definition_hash

    assert get_definition_hash("ad: ad + 1, next: ad * 2") != get_definition_hash("next: ad * 2, ad: ad + 1")
    assert get_definition_hash("a: ad + 1, b: ad * 2") == get_definition_hash("b: ad * 2, a: ad + 1")
