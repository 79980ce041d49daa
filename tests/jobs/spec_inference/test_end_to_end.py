"""End-to-end tests: `init`, then `run` with the unedited draft."""

import html
import json
from pathlib import Path

import pandas as pd
import pytest
from jsonschema import validate

from schemas.loading import JSON_SCHEMA_PATH, parse_yaml
from tests.commands import run_clickmill
from tests.jobs.spec_inference.datasets import (
    SPECIAL_CHARACTER_COLUMNS,
    SPECIAL_CHARACTER_SITES,
    write_news_logs,
    write_shop_logs,
    write_spreadsheet_export,
)


@pytest.fixture
def data_directory(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def write_draft(data_directory, *options):
    text = run_clickmill("init", data_directory, *options).text
    assert text.startswith(f"# yaml-language-server: $schema={JSON_SCHEMA_PATH.as_uri()}\n")
    validate(parse_yaml(text, "draft"), json.loads(JSON_SCHEMA_PATH.read_text()))
    spec = data_directory.with_name("spec.yaml")
    spec.write_text(text)
    return spec


def run_pipeline(spec, data_directory, *options):
    """Run `clickmill run`, and return the predictions for the test split."""
    store = data_directory.with_name("store")
    result = run_clickmill("run", spec, "--data", data_directory, "--store", store, "--json", *options).json
    assert result["test"]["auc"] > 0.7, "the oracle AUC is about 0.8"
    assert f"{result['test']['auc']:.4f}" in Path(result["report"]).read_text()
    return pd.read_parquet(result["predictions"])


def assert_labels(predictions, key, clicked):
    assert len(predictions) > 250
    assert predictions["label"].tolist() == [row in clicked for row in predictions[key].itertuples(index=False)]


def test_star_schema_with_daily_files(data_directory):
    clicked = write_shop_logs(data_directory)
    predictions = run_pipeline(write_draft(data_directory), data_directory)
    assert_labels(predictions, ["request_id", "product_id"], clicked)


def test_item_lists(data_directory):
    clicked = write_news_logs(data_directory)
    predictions = run_pipeline(write_draft(data_directory, "--user", "c2"), data_directory)
    assert_labels(predictions, ["c1", "item"], clicked)


def test_special_characters_in_names_and_values_are_preserved(data_directory):
    table = write_spreadsheet_export(data_directory)
    ad, site, bid, _, row = SPECIAL_CHARACTER_COLUMNS
    spec = write_draft(data_directory, "--item", ad, "--key", row, "--key", ad)
    store = data_directory.with_name("store")
    keep_override = f"impressions.keep={json.dumps([site])}"
    predictions = run_pipeline(spec, data_directory, "--set", keep_override)
    assert_labels(predictions, [row, ad], set(table[table["Clicks"] == 1][[row, ad]].itertuples(index=False)))
    evaluation = run_clickmill("evaluate", spec, "--store", store, "--by", site, "--by", "b_site_b", "--json").json
    page = Path(evaluation["report"]).read_text()
    for text in [site, *SPECIAL_CHARACTER_SITES]:
        assert text in html.unescape(page)
    assert "<script>alert" not in page
    assert site not in page

    last_row = table.iloc[-1]
    key = [f"{name}={last_row[name]}" for name in (row, ad)]
    explanation = run_clickmill("explain", spec, "--store", store, "--set", keep_override, "--json", *key).json
    day, time_of_day = pd.to_datetime(last_row["Date"], dayfirst=True), pd.Timedelta(last_row["Time"])
    assert explanation["key"] == {row: 3_000, ad: last_row[ad]}
    assert pd.Timestamp(explanation["time"]) == (day + time_of_day).tz_localize("UTC")
    assert explanation["features"]["bid_max"] == pytest.approx(last_row[bid])
    earlier_clicks = table[(table[ad] == last_row[ad]) & (table["Date"] < last_row["Date"])]["Clicks"]
    counts = explanation["feedback"]["item_ctr"]
    assert (counts["impressions"], counts["clicks"]) == (len(earlier_clicks), earlier_clicks.sum())
