"""Ingestion of several tables: joined times, pages, unique keys, row numbers and scoring input."""

import gzip
import signal
import threading
import time
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from jobs.engines import selection
from jobs.ingestion.formats import readers
from jobs.ingestion.history.catalog import load_ingested_tables, load_table_version
from jobs.ingestion.pipeline import ingest_tables, read_scoring_input, retract_rows
from jobs.ingestion.records import MIN_TIME
from jobs.ingestion.transforms import scanning
from jobs.ingestion.transforms.snapshots import read_ingested_table
from jobs.ingestion.writer import PartitionWriter, WriteResult
from jobs.storage.delta import RecordedTable
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.spec import Spec
from schemas.timing import MICROSECONDS_PER_DAY, MICROSECONDS_PER_SECOND

SECOND, HOUR, DAY = MICROSECONDS_PER_SECOND, 3_600 * MICROSECONDS_PER_SECOND, MICROSECONDS_PER_DAY
on_all_engines = pytest.mark.parametrize("engine", ["embedded", "shuffled", "spark"], indirect=True)


def make_spec(tables, refresh="1d", **impressions):
    raw_spec = {"tables": tables, "impressions": {"from": "log", "label": "click", **impressions}}
    return Spec.from_dict(raw_spec | {"history": {"refresh": refresh}, "features": {"f": {"category": "ad"}}}, "test")


def make_time_join_spec():
    """Return a spec whose `log` takes its times from the joined table `searches`."""
    log = {"path": "log*.csv", "columns": {"search": "long", "ad": "long", "click": "int"}}
    searches = {"path": "searches*.csv", "key": "search", "columns": {"search": "long", "at": "timestamp"}}
    tables = {"log": log, "searches": searches}
    return make_spec(tables, join=["searches"], key=["search", "ad"], time="at", page="search")


def write_csv_files(directory, **contents):
    """Write `NAME.csv` for each keyword, with " / " as the line separator. Returns the directory as a string."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (directory / f"{name}.csv").write_text(content.replace(" / ", "\n") + "\n")
    return str(directory)


def read_stored_columns(snapshot, *names):
    """Read columns through the Delta log, independently of the table's record, as sorted tuples."""
    rows = pa.table(DeltaTable(snapshot.path, version=snapshot.version).scan()).to_pylist()
    return sorted(tuple(row[name] for name in names) for row in rows)


def collect_tuples(rows):
    return [tuple(row.values()) for row in rows.collect().to_pylist()]


def get_file_paths(snapshot):
    return {file.path for file in snapshot.files}


@on_all_engines
def test_special_characters_page_times_and_rejected_rows(engine, tmp_path):
    special_name = 'a.b `c` "d"'
    log = {
        "path": "log.csv",
        "max_unreadable": 0.5,
        "columns": {"page": "long", "ad": "long", "when": "string", "click": "int", special_name: "string"},
        "derive": {"at": "`when`", "origin": "_file"},
    }
    prices = {"path": "prices.csv", "key": "ad", "valid_from": "since", "columns": {"ad": "long", "since": "timestamp"}}
    absent = {"path": "none*.csv", "optional": True, "key": "ad", "columns": {"ad": "long", "tags": "array<string>"}}
    tables = {"log": log, "prices": prices, "absent": absent}
    spec = make_spec(tables, join=["prices", "absent"], key=["page", "ad"], time="at", page="page")
    data_directory = write_csv_files(
        tmp_path / "da[t]a",
        log='page,ad,when,click,"a.b `c` ""d""" / 1,7,1970-01-02 00:00:01,true,=1+1 / 1,8,1970-01-01 23:59:59,0,x'
        " / 2,7,1970-01-02T03:00:00+02:00,,y / 2,,1970-01-01,0,y / 3,7,soon,0,y / 4,7",
        prices="ad,since / 7, / 7,1970-01-03",
    )
    store = Store(str(tmp_path / "st[o]re x=1"))
    snapshots = ingest_tables(spec, data_directory, store)

    log = snapshots["log"]
    assert read_stored_columns(log, "page", "ad", "click", special_name, "origin", "_at", "_time", "_day") == [
        (1, 7, 1, "=1+1", "log.csv", DAY + SECOND, DAY - SECOND, 0),
        (1, 8, 0, "x", "log.csv", DAY - SECOND, DAY - SECOND, 0),
        (2, 7, None, "y", "log.csv", DAY + HOUR, DAY + HOUR, 1),
    ]
    assert read_stored_columns(log, "at")[-1] == (datetime(1970, 1, 2, 1, tzinfo=UTC),)
    assert (log.input_row_count, log.row_count, log.rejected_counts) == (6, 3, {"unreadable": 3})
    assert {day: summary.row_count for day, summary in log.days.items()} == {0: 2, 1: 1}
    rejected_rows = [row for path in log.rejected_row_files for row in pq.ParquetFile(path).read().to_pylist()]
    assert {row["detail"] for row in rejected_rows} == {
        "'ad' is empty", "'at' is derived as 'soon', which is not a time", "it has 2 fields, not 5",
    }  # fmt: skip
    assert {(row["file"], row["text"]) for row in rejected_rows} >= {("log.csv", "4,7")}

    assert collect_tuples(read_ingested_table(log, range(1, 5), ["ad", "page"])) == [(7, 2)]
    assert read_stored_columns(snapshots["prices"], "_at") == [(MIN_TIME,), (2 * DAY,)]
    assert collect_tuples(read_ingested_table(snapshots["prices"], range(0, 9), ["ad"])) == [(7,)]
    empty_rows = read_ingested_table(snapshots["absent"])
    assert empty_rows.collect() == pa.schema({"ad": pa.int64(), "tags": pa.list_(pa.string())}).empty_table()
    assert load_ingested_tables(spec, store) == snapshots


def test_joined_times_follow_late_corrected_and_retracted_rows(engine, tmp_path, monkeypatch):
    spec, data_directory, store = make_time_join_spec(), tmp_path / "data", Store(str(tmp_path / "store"))
    write_csv_files(
        data_directory, log1="search,ad,click / 1,7,0 / 1,8,1 / 3,7,0", searches1="search,at / 1,1970-01-02 10:00"
    )
    first_version = ingest_tables(spec, str(data_directory), store)["log"]
    assert (first_version.row_count, first_version.rejected_counts) == (2, {"no time": 1})
    with monkeypatch.context() as patch:
        patch.setattr(selection, "EmbeddedJob", None)
        patch.setattr(selection, "SparkJob", None)
        assert ingest_tables(spec, str(data_directory), store)["log"] == first_version

    # A new day rewrites no existing file, although one of its rows belongs to the previous day.
    write_csv_files(data_directory, log2="search,ad,click / 2,7,0 / 1,9,0", searches2="search,at / 2,1970-01-03 10:00")
    second_version = ingest_tables(spec, str(data_directory), store)["log"]
    assert get_file_paths(first_version) < get_file_paths(second_version)
    assert read_stored_columns(second_version, "search", "ad", "_day") == [(1, 7, 1), (1, 8, 1), (1, 9, 1), (2, 7, 2)]

    # The missing search arrives, and the time of another search is corrected.
    write_csv_files(
        data_directory, searches3="search,at / 3,1970-01-05 10:00", searches2="search,at / 2,1970-01-04 10:00"
    )
    third_version = ingest_tables(spec, str(data_directory), store)["log"]
    expected = [(1, 7, 1), (1, 8, 1), (1, 9, 1), (2, 7, 3), (3, 7, 4)]
    assert read_stored_columns(third_version, "search", "ad", "_day") == expected
    assert (third_version.rejected_counts, third_version.days[1]) == ({}, second_version.days[1])
    reloaded_version = load_table_version(store, first_version.directory_name, first_version.version)
    assert read_stored_columns(reloaded_version, "ad") == [(7,), (8,)]

    # The same rows give the same digests in one file, in another order and with an undeclared column.
    merged_directory = write_csv_files(
        tmp_path / "merged",
        log="x,ad,search,click / a,7,3,0 / b,7,2,0 / c,9,1,0 / d,8,1,1 / e,7,1,0",
        searches="search,at / 3,1970-01-05 10:00 / 2,1970-01-04 10:00 / 1,1970-01-02 10:00",
    )
    merged_log = ingest_tables(spec, merged_directory, Store(str(tmp_path / "merged_store")))["log"]
    assert merged_log.days == third_version.days

    # The oldest files are deleted, a newer one is retracted, and a label is corrected.
    (data_directory / "searches1.csv").unlink()
    (data_directory / "log1.csv").unlink()
    assert retract_rows(spec, store, "searches", "searches3.csv") == 1
    write_csv_files(data_directory, log2="search,ad,click / 2,7,1 / 1,9,0")
    snapshots = ingest_tables(spec, str(data_directory), store)
    assert read_stored_columns(snapshots["searches"], "search") == [(1,), (2,)]
    assert (snapshots["log"].rejected_counts, set(snapshots["log"].days)) == ({"no time": 1}, {1, 3})
    assert snapshots["log"].days[1] == third_version.days[1]
    assert snapshots["log"].days[3].digest != third_version.days[3].digest

    # A row gets its time even if its raw file has been deleted.
    write_csv_files(data_directory, searches4="search,at / 3,1970-01-06 10:00")
    last_version = ingest_tables(spec, str(data_directory), store)["log"]
    assert read_stored_columns(last_version, "search", "ad", "click", "_day")[-1] == (3, 7, 0, 5)


def test_joined_key_must_be_unique_and_failed_ingestion_commits_nothing(engine, tmp_path):
    spec, data_directory, store = make_time_join_spec(), tmp_path / "data", Store(str(tmp_path / "store"))
    write_csv_files(
        data_directory,
        log="search,ad,click / 1,7,0 / 2,7,0",
        searches1="search,at / 1,1970-01-02 / 2,1970-01-02 / 1,1970-01-02",
    )
    snapshots = ingest_tables(spec, str(data_directory), store)
    assert (snapshots["searches"].rejected_counts, snapshots["log"].row_count) == ({"duplicate": 1}, 2)

    write_csv_files(data_directory, searches2="search,at / 2,1970-01-03")
    with pytest.raises(UserError, match="Table 'searches' has different rows for the key search=2"):
        ingest_tables(spec, str(data_directory), store)
    write_csv_files(
        data_directory, searches2="search,at / 2,1970-01-02 / 3,1970-01-03", log2="search,ad,click / 3,7,0 / 3,eight,0"
    )
    message = r"1 of 2 rows of table 'log'.*log2.csv, 'ad' has the value 'eight'.*max_unreadable"
    with pytest.raises(UserError, match=message):
        ingest_tables(spec, str(data_directory), store)
    assert load_ingested_tables(spec, store) == snapshots
    assert not list((tmp_path / "store").glob("ingested/*/v1"))

    (data_directory / "log2.csv").unlink()
    assert ingest_tables(spec, str(data_directory), store)["searches"].rejected_counts == {"duplicate": 2}
    # A rejected duplicate is restored when the accepted copy is removed.
    write_csv_files(data_directory, searches1="search,at / 1,1970-01-02")
    snapshots = ingest_tables(spec, str(data_directory), store)
    assert (read_stored_columns(snapshots["searches"], "search"), snapshots["log"].row_count) == ([(1,), (2,), (3,)], 2)


def test_row_numbers_continue_across_files_interruptions_and_scoring(tmp_path, monkeypatch):
    log = {"path": "day*.csv", "header": False, "row_number": "row", "columns": {"click": "int", "ad": "string"}}
    spec = make_spec({"log": log}, "2rows", key="row")
    data_directory, store = tmp_path / "data", Store(str(tmp_path / "store"))
    write_csv_files(data_directory, day2="0,a /  / 1,b / 0,c", day10="1,d")
    first_version = ingest_tables(spec, str(data_directory), store)["log"]
    expected = [(1, "a", 0, 0), (2, "b", 1, 0), (3, "c", 2, 1), (4, "d", 3, 1)]
    assert read_stored_columns(first_version, "row", "ad", "_at", "_day") == expected

    (data_directory / "day2.csv").unlink()
    (data_directory / "day11.csv.gz").write_bytes(gzip.compress(b"0,e\n"))
    with monkeypatch.context() as patch:
        patch.setattr(RecordedTable, "commit", lambda *_: exit("killed"))
        with pytest.raises(SystemExit):
            ingest_tables(spec, str(data_directory), store)
    snapshots = ingest_tables(spec, str(data_directory), store)
    assert read_stored_columns(snapshots["log"], "row", "ad") == list(enumerate("abcde", 1))
    assert get_file_paths(first_version) < get_file_paths(snapshots["log"])
    assert len(list((tmp_path / "store").glob("ingested/*/v1/*"))) == 1

    write_csv_files(tmp_path, test="x / y")
    rows = read_scoring_input(spec, str(tmp_path / "test.csv"), snapshots, str(tmp_path / "scratch"))
    assert collect_tuples(rows) == [(None, "x", 1, 6, 3, 6), (None, "y", 2, 7, 3, 7)]

    (data_directory / "day12.csv.gz").write_bytes(gzip.compress(b"0,f\n" * 500_000)[:-20])
    with pytest.raises(UserError, match=r"Cannot read .*day12.csv"):
        ingest_tables(spec, str(data_directory), store)


@on_all_engines
def test_scoring_input_has_the_main_table_schema(engine, tmp_path):
    spec = make_time_join_spec()
    data_directory = write_csv_files(tmp_path, log="search,ad,click", searches="search,at / 1,1970-01-02")
    snapshots = ingest_tables(spec, data_directory, Store(str(tmp_path / "store")))
    write_csv_files(
        tmp_path, valid="ID,search,ad / 007,1,7", untimed="search,ad / 2,7", incomplete="search,click / 1,0"
    )
    rows = read_scoring_input(
        spec, str(tmp_path / "valid.csv"), snapshots, str(tmp_path / "scratch"), extra_columns=["ID"]
    )
    assert rows.schema == read_ingested_table(snapshots["log"]).schema.append(pa.field("ID", pa.string()))
    assert collect_tuples(rows) == [(1, 7, None, DAY, 1, DAY, "007")]
    with pytest.raises(UserError, match="table 'searches' has no row with its search"):
        read_scoring_input(spec, str(tmp_path / "untimed.csv"), snapshots, str(tmp_path / "scratch"))
    with pytest.raises(UserError, match="no column 'ad'"):
        read_scoring_input(spec, str(tmp_path / "incomplete.csv"), snapshots, str(tmp_path / "scratch"))


def test_missing_file_or_column_is_reported_without_a_job(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "EmbeddedJob", None)
    data_directory, store = write_csv_files(tmp_path, log="search,ad,click"), Store(str(tmp_path / "store"))
    with pytest.raises(UserError, match=r"no file searches\*.csv"):
        ingest_tables(make_time_join_spec(), data_directory, store)
    write_csv_files(tmp_path, searches="search,time")
    with pytest.raises(UserError, match=r"searches.csv has no column 'at'"):
        ingest_tables(make_time_join_spec(), data_directory, store)
    with pytest.raises(UserError, match="clickmill ingest"):
        load_ingested_tables(make_time_join_spec(), store)


@on_all_engines
def test_digests_and_rejected_rows_equal_those_of_spark_sql(engine, tmp_path):
    """Spark SQL's `xxhash64` and `to_json` computed the expected values, as they did those in existing stores."""
    log = {
        "path": "log*.csv",
        "max_unreadable": 0.9,
        "columns": {"s": "string", "ad": "long", "click": "string", "x": "double", "l": "array<int>"},
        "derive": {
            "big": "int(ad) * 1000000000",
            "o": "concat(_file, X)",
            "d": "try_cast(x as decimal(5,2))",
            "n": "size(l)",
        },
    }
    searches = {"path": "se.csv", "key": "s", "columns": {"s": "long", "at": "timestamp", "v": "double"}}
    spec = make_spec({"log": log, "se": searches}, join=["se"], key=["s", "ad"], time="at", page="ad")
    data_directory = write_csv_files(
        tmp_path / "data",
        log1='s,ad,click,x,l / 1,1,yes,1e10,"1,2" / 2,1,0,0.5, / 2,5,1,1, / 01,1,0,,',
        se="s,at,v / 1,2020-01-01 23:59:00.123456,1 / 2,2020-01-02 00:10, / 1,2020-01-01 23:59:00.123456,1",
    )
    snapshots = ingest_tables(spec, data_directory, Store(str(tmp_path / "store")))
    digests = {name: [summary.digest for summary in table.days.values()] for name, table in snapshots.items()}
    assert digests == {"se": ["e2888a9b3e5c5dca", "8d663fc96c461fad"], "log": ["c5ceeb2865e862c1"]}
    assert snapshots["se"].rejected_counts == {"duplicate": 1}
    paths = snapshots["log"].rejected_row_files
    rejected_rows = {row["reason"]: row for path in paths for row in pq.ParquetFile(path).read().to_pylist()}
    assert rejected_rows["no time"]["text"] == '{"s":"01","ad":1,"click":"0","big":1000000000,"n":-1}'
    assert rejected_rows["no time"]["key"] == -7327023237482441725
    assert rejected_rows["unreadable"]["detail"].startswith("tables.log.derive.big: `int(ad) * 1000000000` overflows")


def test_scoring_input_aligns_pages_and_reports_the_first_invalid_row(engine, tmp_path):
    log = {"path": "log.csv", "columns": {"page": "long", "ad": "long", "at": "timestamp", "click": "int"}}
    spec = make_spec({"log": log}, key=["page", "ad"], time="at", page="page")
    data_directory = write_csv_files(
        tmp_path,
        log="page,ad,at,click / 1,7,1970-01-01,0",
        valid="page,ad,at / 2,7,1970-01-02 01:00 / 3,7,1970-01-02 02:00 / 2,8,1970-01-01 23:00",
        invalid="page,ad,at / 2,7,1970-01-02 / 2,z,1970-01-02 / 2,x,1970-01-02",
    )
    snapshots = ingest_tables(spec, data_directory, Store(str(tmp_path / "store")))
    rows = read_scoring_input(spec, str(tmp_path / "valid.csv"), snapshots, str(tmp_path / "scratch"))
    (tmp_path / "valid.csv").unlink()
    expected = [(2, 7, 23 * HOUR, 0), (2, 8, 23 * HOUR, 0), (3, 7, 26 * HOUR, 1)]
    assert sorted(collect_tuples(rows.select(["page", "ad", "_time", "_day"]))) == expected
    with pytest.raises(UserError, match=r"invalid.csv: 'ad' has the value 'z'.*The row: '2,z,1970-01-02'"):
        read_scoring_input(spec, str(tmp_path / "invalid.csv"), snapshots, str(tmp_path / "scratch"))


def test_gzipped_files_are_striped_and_keep_their_row_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "SPLIT_BYTES", 4_000)
    monkeypatch.setattr(readers, "_BOUNDARY_MARGIN_BYTES", 100)
    monkeypatch.setattr(scanning, "SPLIT_BYTES", 1_000)
    monkeypatch.setattr(scanning, "_MIN_TASK_BYTES", 1_000)
    monkeypatch.setattr(scanning, "get_parallelism", lambda: 6)
    for day in range(2):
        lines = [f"{ad},0\n" + "\n,\n" * (ad % 2_000 == 0) for ad in range(day * 5_000, (day + 1) * 5_000)]
        (tmp_path / f"day{day}.csv.gz").write_bytes(gzip.compress("".join(["ad,click\n", *lines]).encode()))
    log = {"path": "day*.csv", "row_number": "row", "columns": {"ad": "long", "click": "int"}}
    spec = make_spec({"log": log}, "10000rows", key="row")
    snapshot = ingest_tables(spec, str(tmp_path), Store(str(tmp_path / "store")))["log"]
    assert all(len(source.files) > 1 for source in snapshot.record.sources.values())
    assert read_stored_columns(snapshot, "row", "ad") == list(enumerate(range(10_000), 1))


def test_keyboard_interrupt_cancels_tasks_and_discards_staged_files(tmp_path, monkeypatch):
    write_tables, has_timed_out = PartitionWriter.__call__, threading.Event()

    def write_until_cancelled(writer, tables):
        yield from write_tables(writer, tables)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            yield 0, WriteResult()
        has_timed_out.set()

    monkeypatch.setattr(PartitionWriter, "__call__", write_until_cancelled)
    data_directory = write_csv_files(tmp_path, log="search,ad,click / 1,7,0", searches="search,at / 1,1970-01-02")
    with pytest.raises(KeyboardInterrupt):
        ingest_tables(make_time_join_spec(), data_directory, Store(str(tmp_path / "store")))
    assert not has_timed_out.is_set()
    assert not list((tmp_path / "store").rglob("*.parquet"))
