"""The effect of delivering, overwriting, renaming, deleting and retracting raw files on the ingested rows."""

import os
import shutil
from datetime import date

import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake

from jobs.engines import selection
from jobs.ingestion.pipeline import ingest_tables, retract_rows
from jobs.ingestion.records import SourceRows
from jobs.ingestion.transforms.unique_keys import has_disjoint_key_ranges
from schemas.errors import UserError
from tests.commands import run_clickmill
from tests.jobs.ingestion.daily_log import ROW_NUMBER_KEY, SPEC, DailyLog, assert_rows, make_rows, read_stored_rows

ROW_ORDERED = (*ROW_NUMBER_KEY, "impressions.time=null", "history.refresh=50rows")
DAYS = [make_rows(day) for day in range(5)]


def read_ids(table, order_by):
    return list(read_stored_rows(table).sort_values(order_by)["id"])


def test_renames_copies_and_deletions_keep_rows_without_a_job(daily_log, monkeypatch):
    for name, rows in {"log.csv.2": DAYS[0], "log.csv.1": DAYS[1], "log.csv": DAYS[2]}.items():
        daily_log.deliver(f"log/{name}", rows)
    first_version = daily_log.ingest(*ROW_NUMBER_KEY)
    with monkeypatch.context() as patch:
        patch.setattr(selection, "EmbeddedJob", None)
        daily_log.delete("log/log.csv.2", "log/log.csv.1")
        daily_log.deliver("log/log.csv.2.gz", DAYS[1])
        daily_log.rename("log/log.csv", "log/log.csv.1")
        daily_log.deliver("log/copy.csv", DAYS[2])
        assert daily_log.ingest(*ROW_NUMBER_KEY).files == first_version.files
        shutil.rmtree(daily_log.get_path("log"))
        assert daily_log.ingest(*ROW_NUMBER_KEY).files == first_version.files

    late_rows = make_rows(0, 2, seed=1)
    daily_log.deliver("log/log.csv", late_rows, DAYS[3])
    table = daily_log.ingest(*ROW_NUMBER_KEY)
    assert_rows(table, *DAYS[:4], late_rows)
    assert read_ids(table, "row") == list(pd.concat([*DAYS[:3], late_rows, DAYS[3]])["id"])


def test_unchanged_files_are_not_opened(daily_log):
    daily_log.deliver("log/0.csv", DAYS[0])
    daily_log.ingest()
    path = daily_log.get_path("log/0.csv")
    file_stat = path.stat()
    path.write_bytes(b"\0" * file_stat.st_size)
    os.utime(path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    daily_log.deliver("log/1.csv", DAYS[1])
    assert_rows(daily_log.ingest(), *DAYS[:2])


LATE_ROWS = make_rows(0, 3, seed=1)
CORRECTED_ROWS = DAYS[1].iloc[1:].query("ad > 2").assign(click=0)
SHIFTED_ROWS = DAYS[0].head(30).assign(at=lambda rows: rows["at"] + pd.Timedelta("5h"))
OVERWRITES = {
    "correction": (DAYS[:2], [CORRECTED_ROWS], [DAYS[0], CORRECTED_ROWS]),
    "other rows and a new day": (DAYS[:2], [make_rows(1, seed=2), DAYS[2]], [DAYS[0], make_rows(1, seed=2), DAYS[2]]),
    "next day with late rows": ([DAYS[0]], [LATE_ROWS, DAYS[1]], [*DAYS[:2], LATE_ROWS]),
    "next hours with a late row": ([DAYS[0][:24]], [LATE_ROWS[:1], DAYS[0][24:]], [DAYS[0], LATE_ROWS[:1]]),
    "sliding window": (DAYS[:2], [DAYS[0][1:], *DAYS[1:3]], DAYS[:3]),
    "corrected times": ([DAYS[0].head(30)], [SHIFTED_ROWS], [SHIFTED_ROWS]),
}


@pytest.mark.parametrize(("old_content", "new_content", "expected"), OVERWRITES.values(), ids=OVERWRITES)
def test_overwrite_replaces_only_the_covered_days(engine, daily_log, old_content, new_content, expected):
    daily_log.deliver("log/export.csv", *old_content)
    daily_log.ingest()
    daily_log.deliver("log/export.csv", *new_content)
    assert_rows(daily_log.ingest(), *expected)


def test_revert_restores_rows_but_stale_copy_is_ignored(daily_log):
    daily_log.deliver("log/1.csv", DAYS[1])
    daily_log.ingest()
    daily_log.deliver("log/1.csv", CORRECTED_ROWS)
    daily_log.ingest()
    daily_log.deliver("log/restored-copy.csv", DAYS[1])
    assert_rows(daily_log.ingest(), CORRECTED_ROWS)
    daily_log.deliver("log/1.csv", DAYS[1])
    assert_rows(daily_log.ingest(), DAYS[1])
    daily_log.delete("log/1.csv", "log/restored-copy.csv")
    daily_log.ingest()
    daily_log.deliver("log/1.csv", CORRECTED_ROWS)
    assert_rows(daily_log.ingest(), CORRECTED_ROWS)


def test_merged_file_replaces_its_inputs_and_keeps_unrelated_rows(engine, daily_log):
    other_server_rows = make_rows(0, seed=1)
    for name, rows in {"am": DAYS[0][:24], "pm": DAYS[0][24:], "other": other_server_rows}.items():
        daily_log.deliver(f"log/{name}.csv", rows)
    daily_log.ingest(*ROW_NUMBER_KEY)
    daily_log.delete("log/am.csv", "log/other.csv")
    daily_log.deliver("log/merged.csv", DAYS[0])
    assert_rows(daily_log.ingest(*ROW_NUMBER_KEY), DAYS[0], other_server_rows)


def test_identical_rows_in_two_formats_are_stored_once(daily_log):
    daily_log.deliver("log/0.csv", DAYS[0])
    pd.concat(DAYS[:2]).to_parquet(daily_log.get_path("log/export.parquet"), index=False)
    assert_rows(daily_log.ingest(), *DAYS[:2])


def test_row_numbers_are_stable_after_append_and_unique_after_overwrite(daily_log):
    daily_log.deliver("log/log.csv", DAYS[0])
    first_version = daily_log.ingest(*ROW_NUMBER_KEY)
    daily_log.deliver("log/log.csv", *DAYS[:2])
    assert first_version.days.items() < daily_log.ingest(*ROW_NUMBER_KEY).days.items()
    daily_log.deliver("log/log.csv", DAYS[2])
    assert list(read_stored_rows(daily_log.ingest(*ROW_NUMBER_KEY)).sort_values("at")["row"]) == list(range(1, 145))


def append_to_delta(daily_log, rows):
    write_deltalake(daily_log.get_path("log"), pa.Table.from_pandas(rows, preserve_index=False), mode="append")
    return DeltaTable(daily_log.get_path("log"))


def test_delta_source_ignores_compaction_and_retention_and_applies_updates(daily_log):
    for rows in DAYS[:3]:
        source = append_to_delta(daily_log, rows)
    daily_log.ingest()
    source.optimize.compact()
    source.delete(f"id < {DAYS[1]['id'][1]}")
    source.update({"click": "0"}, predicate=f"id >= {DAYS[2]['id'][0]}")
    assert_rows(daily_log.ingest(), *DAYS[:2], DAYS[2].assign(click=0))


def test_row_ordered_delta_source_is_read_in_commit_order(daily_log):
    for rows in DAYS:
        source = append_to_delta(daily_log, rows)
    assert read_ids(daily_log.ingest(*ROW_ORDERED), "_at") == list(pd.concat(DAYS)["id"])
    source.optimize.compact()
    source.delete("id < 10")
    source = append_to_delta(daily_log, later_rows := make_rows(5))
    for overrides in (ROW_ORDERED, (*ROW_ORDERED, "tables.log.null_values=none")):
        assert read_ids(daily_log.ingest(*overrides), "_at") == list(pd.concat([*DAYS, later_rows])["id"])
    source.update({"click": "0"})
    with pytest.raises(UserError, match="row order is no longer chronological"):
        daily_log.ingest(*ROW_ORDERED)


def test_retracted_content_is_excluded_until_undo(daily_log):
    daily_log.deliver("log/a.csv", *DAYS[:2])
    daily_log.deliver("log/b.csv", DAYS[3])
    daily_log.ingest()
    spec, second_day = daily_log.load_spec(), date(2024, 3, 2)
    assert retract_rows(spec, daily_log.store, "log", second_day) == 48
    assert retract_rows(spec, daily_log.store, "log", str(daily_log.get_path("log/b.csv"))) == 48
    with pytest.raises(UserError, match=r"Did you mean 'log/b\.csv'"):
        retract_rows(spec, daily_log.store, "log", "logs/b.csv")

    daily_log.deliver("log/a.csv", *DAYS[:3])
    daily_log.rename("log/b.csv", "log/b.csv.1")
    assert_rows(daily_log.ingest(), DAYS[0], DAYS[2])
    assert_rows(daily_log.ingest("tables.log.null_values=none"), DAYS[0], DAYS[2])

    retract_rows(spec, daily_log.store, "log", second_day, undo=True)
    retract_rows(spec, daily_log.store, "log", "log/b.csv.1", undo=True)
    assert_rows(daily_log.ingest(), *DAYS[:4])


def test_joined_table_keeps_rows_of_deleted_files_until_keys_are_redelivered(engine, daily_log):
    join = ("impressions.join=[ads]", "tables.ads={path: ads, key: ad, columns: {ad: long, price: long}}")
    daily_log.deliver("log/0.csv", DAYS[0])
    daily_log.deliver("ads/part-a.csv", pd.DataFrame({"ad": [1, 2], "price": 10}))
    daily_log.deliver("ads/extra.csv", pd.DataFrame({"ad": [7, 8], "price": 10}))
    daily_log.ingest(*join)
    daily_log.delete("ads/part-a.csv")
    daily_log.deliver("ads/part-b.csv", pd.DataFrame({"ad": [2, 3], "price": 20}))
    daily_log.deliver("ads/extra.csv", pd.DataFrame({"ad": [7], "price": 20}))
    expected = pd.DataFrame({"ad": [1, 2, 3, 7], "price": [10, 20, 20, 20]})
    assert_rows(daily_log.ingest(*join, table="ads"), expected, columns=["ad", "price"])


def test_store_is_bound_to_its_data_directory(daily_log, tmp_path_factory):
    daily_log.deliver("log/0.csv", DAYS[0])
    daily_log.ingest()
    other_log = DailyLog(tmp_path_factory.mktemp("other"))
    other_log.deliver("log/1.csv", DAYS[1])
    for overrides in ([], ["name=copy"], ["tables.log.null_values=none"]):
        with pytest.raises(UserError, match="clickmill rebind"):
            ingest_tables(daily_log.load_spec(*overrides), other_log.data_directory, daily_log.store)
    moved_log = DailyLog(shutil.copytree(daily_log.root, other_log.root / "moved"))
    assert_rows(moved_log.ingest(), DAYS[0])

    (spec_file := daily_log.root / "shop.yaml").write_text(SPEC)
    arguments = [spec_file, "--store", daily_log.store.root, "--json"]
    assert run_clickmill("rebind", *arguments, "--data", other_log.data_directory).json == {
        "data": other_log.data_directory
    }
    assert run_clickmill("ingest", *arguments, "--data", other_log.data_directory).json["tables"]["log"]["kept"] == 96
    assert run_clickmill("retract", *arguments, "--table", "log", "--day", "2024-03-01").json["removed"] == 48


def test_only_disjoint_key_ranges_prove_uniqueness():
    def is_disjoint(new_ranges, old_ranges):
        return has_disjoint_key_ranges([SourceRows(key_spans=new_ranges)], [SourceRows(key_spans=old_ranges)])

    assert is_disjoint([(5, 6), (7, 9)], [(1, 4), (2, 3)])
    assert not is_disjoint([(5, 7), (7, 9)], [])
    assert not is_disjoint([(4, 6)], [(1, 4)])
    assert not is_disjoint([None], [])
