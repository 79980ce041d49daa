import json
import re

import numpy as np
import pandas as pd
import pytest

from jobs.ingestion.discovery import find_raw_files
from jobs.ingestion.formats.detection import resolve_file_schemas
from jobs.ingestion.pipeline import ingest_tables
from jobs.ingestion.table_plans import build_table_plans
from jobs.ingestion.transforms.snapshots import read_ingested_table
from jobs.spec_inference.draft import infer_spec
from jobs.spec_inference.roles import InferenceOptions
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.loading import parse_yaml
from schemas.spec import Spec

START_TIME = pd.Timestamp("2024-03-01")


def infer_and_parse(directory, **options):
    """Return the inferred spec and its YAML, after checking that its tables match the files."""
    text = infer_spec(str(directory), InferenceOptions(**options))
    spec = Spec.from_dict(parse_yaml(text, "draft"), "draft")
    for name, table_plan in build_table_plans(spec).items():
        raw_files = find_raw_files(str(directory), table_plan.table.path)
        assert raw_files
        resolve_file_schemas(name, table_plan.table, raw_files)
    return spec, text


def get_kinds_by_source(spec):
    """Map the source of each single-source feature to the feature's kind."""
    features, kinds = spec.to_dict()["features"].values(), ("category", "number", "tags", "text")
    return {feature[kind]: kind for feature in features for kind in kinds if kind in feature}


def ingest_directory(spec, directory):
    return ingest_tables(spec, str(directory), Store(str(directory / "store")))


def make_flat_log(row_count=2_000):
    rng = np.random.default_rng(0)
    clicked = rng.random(row_count) < 0.2
    return pd.DataFrame(
        {
            "Shown At": (START_TIME + pd.to_timedelta(np.arange(row_count) * 13, "min")).strftime("%d/%m/%Y %H:%M"),
            "Banner ID": [f"{number:04}" for number in rng.integers(60, size=row_count)],
            'Bid `max` "€".v2': rng.gamma(2, size=row_count).round(2),
            "on": rng.choice(["web", "app"], row_count),
            "keywords": ["|".join(rng.choice(list("abcdef"), 2)) for _ in range(row_count)],
            "headline": [" ".join(rng.choice(["red", "big", "new", "car", "hat"], 4)) for _ in range(row_count)],
            "trace": [f"t{number}" for number in range(row_count)],
            "cost": np.where(clicked, rng.gamma(2, size=row_count).round(2), 0),
            "dwell_time": rng.integers(99, size=row_count),
            "Clicked": clicked,
        }
    )


def write_flat_log(directory):
    make_flat_log().to_csv(directory / "export.csv", sep=";", decimal=",", index=False)
    (directory / "README.txt").write_text("About these files")


def write_star_schema(directory):
    rng = np.random.default_rng(1)
    pd.DataFrame({"id": range(50), "country": rng.choice(["de", "fr"], 50)}).to_parquet(directory / "users.parquet")
    (directory / "impressions").mkdir()
    for day in range(7):
        date, pages = START_TIME + pd.Timedelta(days=day), np.repeat(np.arange(100), 3)
        shown = pd.DataFrame(
            {
                "id": day * 300 + np.arange(300),
                "request_id": day * 100 + pages,
                "ts": int(date.timestamp()) * 1000 + pages * 600_000,
                "user_id": rng.integers(50, size=100)[pages],
                "ad_id": rng.integers(40, size=300),
                "slot": np.tile([1, 2, 3], 100),
            }
        )
        shown.to_csv(directory / f"impressions/{date:%Y-%m-%d}.csv.gz", index=False)
        clicked = shown[rng.random(300) < 0.2]
        clicks = pd.DataFrame({"impression_id": clicked["id"], "click_time": clicked["ts"] + 900_000})
        clicks.to_json(directory / f"clicks_{date:%Y%m%d}.jsonl", orient="records", lines=True)
        ads = {"ad_id": range(40), "price": rng.gamma(2, size=40), "brand": np.arange(40) % 4}
        pd.DataFrame(ads | {"total_clicks": rng.integers(99, size=40)}).to_csv(
            directory / f"ads_{date:%F}.csv", index=False
        )


def write_list_log(directory, as_objects=False):
    rng = np.random.default_rng(2)
    with open(directory / "views.jsonl", "w") as file:
        for page in range(600):
            shown = [f"n{item}" for item in rng.choice(40, rng.integers(2, 6), replace=False)]
            clicked = [item for item in shown if rng.random() < 0.2]
            row = {
                "time": f"{START_TIME + pd.Timedelta(minutes=20 * page):%FT%T}+01:00",
                "reader": f"r{rng.integers(30)}",
            }
            objects = [{"id": item, "clicked": item in clicked, "price": rng.random()} for item in shown]
            print(
                json.dumps(row | ({"slate": objects} if as_objects else {"shown": shown, "clicked": clicked})),
                file=file,
            )
    pd.DataFrame({"sku": [f"n{item}" for item in range(40)], "section": list("ab") * 20}).to_csv(
        directory / "catalogue.tsv", sep="\t", index=False
    )


def test_flat_table_without_users(tmp_path):
    write_flat_log(tmp_path)
    spec, text = infer_and_parse(tmp_path)
    impressions = spec.impressions
    assert (impressions.label, impressions.time, impressions.item, impressions.user, impressions.key) == (
        "Clicked",
        "Shown At",
        "Banner ID",
        None,
        ["row"],
    )
    assert get_kinds_by_source(spec) == {
        "Banner ID": "category", 'Bid `max` "€".v2': "number", "on": "category", "keywords": "tags", "headline": "text",
    }  # fmt: skip
    assert re.search("cost: possible label leak: .*AUC", text)
    assert "dwell_time: possible label leak: its name" in text
    assert "pass --user" in text
    assert spec.tables["export"].columns["Banner ID"] == "string"
    assert (spec.tables["export"].decimal, spec.tables["export"].time_format) == (",", {"Shown At": "%d/%m/%Y %H:%M"})


def test_star_schema_with_daily_files_and_click_table(tmp_path):
    write_star_schema(tmp_path)
    spec, text = infer_and_parse(tmp_path)
    assert {name: table.path for name, table in spec.tables.items()} == {
        "impressions": "impressions/*.csv", "clicks": "clicks_*.jsonl", "ads": "ads_*.csv", "users": "users.parquet",
    }  # fmt: skip
    impressions = spec.impressions
    assert (impressions.key, impressions.time, impressions.user, impressions.item) == (["id"], "ts", "user_id", "ad_id")
    assert (impressions.page, impressions.position, impressions.clicks.on, impressions.clicks.window) == (
        "request_id",
        "slot",
        ["id"],
        "30m",
    )
    assert get_kinds_by_source(spec).keys() == {"user_id", "ad_id", "slot", "price", "brand", "country"}
    assert "total_clicks: possible label leak" in text
    assert spec.context_lengths.keys() == {"page", "clicked", "unclicked"}
    snapshots = ingest_directory(spec, tmp_path)
    assert infer_and_parse(tmp_path)[0] == spec, "a store inside the data directory must be ignored"
    assert [summary.row_count for summary in snapshots["impressions"].days.values()] == [300] * 7
    assert snapshots["ads"].days.keys() == snapshots["impressions"].days.keys()


@pytest.mark.parametrize("as_objects", [False, True])
def test_item_lists_are_exploded(tmp_path, as_objects):
    write_list_log(tmp_path, as_objects)
    spec, _ = infer_and_parse(tmp_path)
    impressions = spec.impressions
    assert (impressions.key, impressions.page, impressions.user, impressions.item) == (
        ["page", "item"],
        "page",
        "reader",
        "item",
    )
    assert {"section", "item", "reader"} <= get_kinds_by_source(spec).keys()
    assert len(get_kinds_by_source(spec)) == 3 + as_objects
    pages = [json.loads(line) for line in (tmp_path / "views.jsonl").read_text().splitlines()]
    clicked = [
        [item["id"] for item in row["slate"] if item["clicked"]] if as_objects else row["clicked"] for row in pages
    ]
    rows = read_ingested_table(ingest_directory(spec, tmp_path)["views"]).collect().to_pylist()
    assert {(row["page"], row["item"]) for row in rows if row[impressions.label]} == {
        (page, item) for page, items in enumerate(clicked, 1) for item in items
    }


def test_ambiguous_input_names_the_option_to_pass(tmp_path):
    log = make_flat_log(300).rename(columns={"Clicked": "outcome"}).drop(columns="cost")
    log.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(UserError, match=r"--label.*Binary columns: outcome"):
        infer_and_parse(tmp_path)
    with pytest.raises(UserError, match="Did you mean 'outcome'"):
        infer_and_parse(tmp_path, label="outcom")
    with pytest.raises(UserError, match="--time-format '%d/%m/%Y %H:%M' or --time-format '%m/%d/%Y %H:%M'"):
        infer_and_parse(tmp_path, label="outcome")
    spec, _ = infer_and_parse(tmp_path, label="outcome", time_format="%d/%m/%Y %H:%M", user="on", key=("trace",))
    assert (spec.impressions.user, spec.impressions.key, spec.history.refresh) == ("on", ["trace"], "1h")


def test_log_without_header_or_timestamps_uses_row_order(tmp_path):
    make_flat_log()[["Clicked", "dwell_time", "on"]].astype({"Clicked": int}).to_csv(
        tmp_path / "t.txt", header=False, index=False
    )
    spec, _ = infer_and_parse(tmp_path, label="c1")
    assert (spec.tables["t"].header, spec.history.refresh, get_kinds_by_source(spec)) == (
        False,
        "100rows",
        {"c2": "number", "c3": "category"},
    )


def test_zero_padded_foreign_key_joins_an_integer_key(tmp_path):
    log = make_flat_log()[["Clicked", "Banner ID"]].rename(columns={"Banner ID": "shop_id"})
    log.to_csv(tmp_path / "log.csv", index=False)
    pd.DataFrame({"id": range(60), "region": list("abc") * 20}).to_csv(tmp_path / "shops.csv", index=False)
    spec, _ = infer_and_parse(tmp_path)
    assert spec.tables["log"].columns["shop_id"] == "long"
    assert get_kinds_by_source(spec) == {"shop_id": "category", "region": "category"}


def test_directory_without_tables_is_rejected(tmp_path):
    (tmp_path / "log.csv").write_text("")
    with pytest.raises(UserError, match=r"log\.csv: it has no rows"):
        infer_and_parse(tmp_path)
