import pytest

from jobs.feature_table.builder import build_features
from jobs.feature_table.retrieval import retrieve_features
from jobs.ingestion.pipeline import ingest_tables, read_scoring_input
from jobs.storage.store import Store
from schemas.errors import UserError
from tests.jobs.feature_table.random_logs import (
    AGGREGATE_OVERRIDES,
    CLICK_TABLE_OVERRIDES,
    START,
    add_values,
    assert_same_rows,
    get_date,
    make_random_log,
    make_spec,
    read_files,
)


def retrieve_rows(spec, store, tables, input_location, output_directory, model_columns=None):
    rows = read_scoring_input(spec, input_location, tables, f"{output_directory}-input")
    return read_files(retrieve_features(spec, store, tables, rows, [], str(output_directory), False, model_columns))


@pytest.mark.parametrize(
    "overrides", [["history={refresh: 1h, lag: 10m}", *CLICK_TABLE_OVERRIDES], ["history={refresh: 1d}"]]
)
def test_retrieved_features_match_built_features(tmp_path, overrides):
    spec, store = make_spec(*AGGREGATE_OVERRIDES, *overrides), Store(str(tmp_path))
    data_directory = add_values(make_random_log(8)).write_files(tmp_path / "data")
    build_features(spec, data_directory, store, through=get_date(3))
    tables = ingest_tables(spec, data_directory, store)
    # Days 1 and 3 are built. Day 4 is not, so its intraday history comes from the ingested tables.
    actual = retrieve_rows(spec, store, tables, f"{data_directory}/impressions-[13].parquet", tmp_path / "built_days")
    actual |= retrieve_rows(spec, store, tables, f"{data_directory}/impressions-4.parquet", tmp_path / "next_day")
    built_rows = read_files(build_features(spec, data_directory, store))
    expected = {key: row for key, row in built_rows.items() if (row["_time"] - START).days in (1, 3, 4)}
    assert_same_rows(actual, expected, ignored_columns=["label", "_outcome_dwell"])


@pytest.mark.parametrize("override", ["history.refresh=1h", "features.ad_ctr.refresh=1h"])
def test_hourly_history_that_ends_on_previous_day_is_stale(tmp_path, override):
    spec, store, log = make_spec(override), Store(str(tmp_path)), make_random_log(9, day_count=2)
    data_directory = log.write_files(tmp_path / "data", day_indices=[0])
    input_directory = log.write_files(tmp_path / "input", day_indices=[1])
    build_features(spec, data_directory, store)
    tables = ingest_tables(spec, data_directory, store)
    with pytest.raises(UserError, match="stale"):
        retrieve_rows(spec, store, tables, f"{input_directory}/impressions-1.parquet", tmp_path / "output")
    fresh_columns = ["ad_id"] if override.startswith("history") else ["viewer_ctr", "_context_clicked"]
    assert retrieve_rows(
        spec, store, tables, f"{input_directory}/impressions-1.parquet", tmp_path / "fresh", fresh_columns
    )
