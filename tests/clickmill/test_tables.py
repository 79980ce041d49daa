"""DataFrames as tables. The ingested rows are read back with deltalake."""

from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

import clickmill
from clickmill import UserError
from tests.shop import get_date, make_impressions

DAYS = [make_impressions(day_index, 20) for day_index in range(3)]
JOINED_SPEC = {
    "tables": {
        "log": {"columns": {"id": "long", "at": "timestamp", "ad": "long", "click": "int"}},
        "ads": {"key": "ad", "columns": {"ad": "long", "size": "int"}},
    },
    "impressions": {"from": "log", "join": ["ads"], "key": "id", "time": "at", "label": "click"},
    "history": {"refresh": "1d"},
    "features": {"size": {"number": "size"}},
}
LOG = pd.DataFrame({"id": [1, 2], "at": pd.Timestamp("2024-03-01"), "ad": [1, 2], "click": [0, 1]})


def read_rows(table, *columns):
    rows = pa.concat_tables(
        pq.read_table(uri, columns=list(columns), partitioning=None) for uri in DeltaTable(table.table).file_uris()
    )
    return sorted(zip(*rows.to_pydict().values(), strict=True), key=lambda row: row[:2])


def get_clicks(*frames):
    return sorted(pd.concat(frames)[["view", "ad", "click"]].itertuples(index=False, name=None))


def test_frames_extend_and_correct_the_log_without_duplicates(shop_spec, tmp_path, caplog):
    def ingest(*frames):
        return clickmill.Project(shop_spec, store=tmp_path, tables={"shown": pd.concat(frames)}).ingest()["shown"]

    first = ingest(DAYS[0], DAYS[1])
    assert ingest(DAYS[0].copy(), DAYS[1]) == first
    assert clickmill.Project(shop_spec, store=tmp_path).ingest()["shown"] == first
    assert read_rows(ingest(DAYS[2]), "view", "ad", "click") == get_clicks(*DAYS)
    corrected = DAYS[1].assign(click=1 - DAYS[1]["click"])[3:]
    assert read_rows(ingest(corrected), "view", "ad", "click") == get_clicks(DAYS[0], corrected, DAYS[2])
    shuffled = pd.concat(DAYS).sample(frac=1, random_state=0)
    assert read_rows(ingest(shuffled), "view", "ad", "click") == get_clicks(*DAYS)
    assert not list((tmp_path / "scratch").iterdir())
    assert "There is no file" not in caplog.text


def test_equal_rows_in_another_order_rebuild_no_features(tmp_path):
    ads = pd.DataFrame({"ad": [1, 2], "size": [10, 20]})
    result = clickmill.Project(JOINED_SPEC, store=tmp_path, tables={"log": LOG, "ads": ads}).build_features()
    project = clickmill.Project(JOINED_SPEC, store=tmp_path, tables={"log": LOG[::-1], "ads": ads[::-1]})
    assert project.build_features() == result


def test_retracted_day_of_a_frame_stays_excluded(shop_spec, tmp_path):
    project = clickmill.Project(shop_spec, store=tmp_path, tables={"shown": pd.concat(DAYS)})
    project.ingest()
    assert project.retract("shown", day=get_date(1)).removed == len(DAYS[1])
    assert read_rows(project.ingest()["shown"], "view", "ad", "click") == get_clicks(DAYS[0], DAYS[2])


def test_new_column_is_read_from_the_frame_and_is_null_for_earlier_frames(shop_spec, tmp_path):
    project = clickmill.Project(shop_spec, store=tmp_path, tables={"shown": DAYS[0]})
    project.ingest()
    project.tables["shown"] = DAYS[1].assign(price=2.5)
    project.ingest()
    table = project.with_overrides({"tables.shown.columns.price": "double"}).ingest()["shown"]
    assert [price for *_, price in read_rows(table, "view", "ad", "price")] == [None] * 60 + [2.5] * 60


def test_frame_replaces_the_file_of_its_table_and_other_files_are_read(tmp_path):
    (tmp_path / "data").mkdir()
    LOG.to_csv(tmp_path / "data/log", index=False)
    pd.DataFrame({"ad": [1, 2, 3], "size": 0}).to_csv(tmp_path / "data/ads", index=False)
    project = clickmill.Project(JOINED_SPEC, data=tmp_path / "data", store=tmp_path / "store")
    project.tables["ads"] = pd.DataFrame({"size": [10, 20]}, index=pd.Index([1, 2], name="ad"))
    tables = project.ingest()
    assert (tables["log"].kept, read_rows(tables["ads"], "ad", "size")) == (2, [(1, 10), (2, 20)])
    project.tables["ads"] = pl.DataFrame({"ad": [2], "size": [21]})
    assert read_rows(project.ingest()["ads"], "ad", "size") == [(2, 21)]


def test_log_without_times_is_replaced_by_a_longer_frame(tmp_path):
    spec = JOINED_SPEC | {"impressions": {"from": "log", "key": "id", "label": "click"}}
    spec |= {"tables": {"log": JOINED_SPEC["tables"]["log"]}, "features": {"ad": {"category": "ad"}}}
    project = clickmill.Project(spec, store=tmp_path, tables={"log": LOG[:1]}, overrides=["history.refresh=10rows"])
    project.ingest()
    project.tables["log"] = LOG
    assert read_rows(project.ingest()["log"], "id", "_at") == [(1, 0), (2, 1)]


BERLIN_TIMES = pd.to_datetime(["2024-03-01 13:00", None]).tz_localize("Europe/Berlin")
TYPED_COLUMNS = {"id": [1, 2], "at": ["2024-03-01", "2024-03-01"], "click": [True, False]}


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(
            TYPED_COLUMNS
            | {
                "user": pd.array([2**60 + 1, None], "Int64"),
                "site": pd.Categorical(["a", None]),
                "price": [1.5, np.nan],
                "seen": BERLIN_TIMES.as_unit("ns"),
                "tags": [np.array(["x", "y"]), np.nan],
                "code": [7, "b"],
                "unused": [object(), 1j],
                0: 0,
            }
        ),
        pl.DataFrame(
            TYPED_COLUMNS
            | {
                "user": pl.Series([2**60 + 1, None], dtype=pl.UInt64),
                "site": pl.Series(["a", None], dtype=pl.Categorical),
                "price": [Decimal("1.5"), None],
                "seen": pl.Series(BERLIN_TIMES),
                "tags": pl.Series([["x", "y"], None], dtype=pl.List(pl.Categorical)),
                "code": pl.Series(["7", "b"], dtype=pl.Enum(["b", "7"])),
                "unused": [{"text": "a"}, None],
                "nulls": [None, None],
            }
        ),
    ],
    ids=["pandas", "polars"],
)
def test_library_types_keep_their_values(frame, tmp_path):
    columns = {"user": "long", "site": "string", "price": "double", "seen": "timestamp"}
    columns |= {"tags": "array<string>", "code": "string"}
    spec = JOINED_SPEC | {
        "tables": {"log": {"columns": {"id": "long", "at": "timestamp", "click": "int"} | columns}},
        "impressions": {"from": "log", "key": "id", "time": "at", "label": "click"},
        "features": {"site": {"category": "site"}},
    }
    table = clickmill.Project(spec, store=tmp_path, tables={"log": frame}).ingest()["log"]
    assert read_rows(table, "id", "click", *columns) == [
        (1, 1, 2**60 + 1, "a", 1.5, datetime(2024, 3, 1, 12, tzinfo=UTC), ["x", "y"], "7"),
        (2, 0, None, None, None, None, None, "b"),
    ]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"logs": LOG}, "no table 'logs'. Did you mean 'log'"),
        ({"log": LOG}, "Table 'ads' has no input"),
        ({"log": "log.csv"}, r"tables\['log'\]: expected a pandas, .* not str"),
        ({"log": pl.LazyFrame({"id": [1]})}, r"Pass its `collect\(\)`"),
        ({"log": pa.table(LOG).to_reader()}, "can be read only once"),
        ({"log": LOG[["id", "id"]]}, "2 columns named 'id'"),
        ({"log": LOG.drop(columns="at"), "ads": LOG}, r"^tables\['log'\] has no column 'at'"),
    ],
)
def test_invalid_tables_are_named(tables, message, tmp_path):
    with pytest.raises(UserError, match=message):
        clickmill.Project(JOINED_SPEC, store=tmp_path, tables=tables).ingest()


def test_spec_inferred_from_frames_builds(tmp_path):
    tables = {"shown": pd.concat(make_impressions(day_index, 100) for day_index in range(2))}
    spec = clickmill.infer_spec(tables, label="click", key=["view", "ad"])
    assert clickmill.Project(spec.to_dict(), store=tmp_path, tables=tables).build_features().rows == 600
