"""The commands on a store of commit 3492bc0."""

import pandas as pd
import pytest

from ctr_models.bundle import read_bundle_info
from ctr_models.data.row_filter import scan_rows
from jobs.feature_table.catalog import load_manifest
from tests.commands import run_clickmill
from tests.jobs.feature_table.random_logs import assert_same_rows
from tests.release.archive import (
    DAY_COUNT,
    IMPRESSIONS_PER_DAY,
    NEXT_DATE,
    QUARANTINED_DATE,
    VISITS_PER_DAY,
    unpack_release,
)

KEY = ["request", "ad"]


def get_status(release):
    return run_clickmill("status", *release.store_arguments, "--json").json


def assert_features_match(release, expected_name):
    expected = release.read_expected(expected_name)
    manifest = load_manifest(release.load_spec(), release.store)
    actual_rows = [row for rows in scan_rows(manifest, None, expected.column_names) for row in rows.to_pylist()]
    actual = {(row["request"], row["ad"]): row for row in actual_rows}
    assert len(actual) == len(actual_rows)
    assert_same_rows(actual, {(row["request"], row["ad"]): row for row in expected.to_pylist()})


def assert_scores_match(release, version):
    output = release.root / "scores.parquet"
    options = ["--input", release.root / "requests.csv", "--output", output, "--json"]
    assert run_clickmill("score", *release.arguments, *options).json["champion"] == version
    expected = release.read_expected(f"scores_version_{version}").to_pandas().sort_values(KEY, ignore_index=True)
    actual = pd.read_parquet(output).sort_values(KEY, ignore_index=True)
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=1e-5)


def test_status_shows_the_versions_and_the_quarantined_day(release):
    status = get_status(release)
    assert status["champion"] == 2
    assert [version["version"] for version in status["versions"]] == [1, 2]
    assert list(status["quarantined"]) == [QUARANTINED_DATE]
    assert status["features"]["rows"] == DAY_COUNT * IMPRESSIONS_PER_DAY


@pytest.mark.parametrize("preserve_raw_mtimes", [True, False])
def test_ingest_and_features_keep_every_row_and_value(preserve_raw_mtimes, tmp_path):
    release = unpack_release(tmp_path, preserve_raw_mtimes)
    tables = run_clickmill("ingest", *release.arguments, "--json").json["tables"]
    assert tables["impressions"]["kept"] == DAY_COUNT * IMPRESSIONS_PER_DAY
    assert tables["visits"]["kept"] == DAY_COUNT * VISITS_PER_DAY
    assert run_clickmill("features", *release.arguments, "--json").json["rows"] == DAY_COUNT * IMPRESSIONS_PER_DAY
    assert_features_match(release, "features")
    assert list(get_status(release)["quarantined"]) == [QUARANTINED_DATE]


def test_scores_match_before_and_after_rollback(release):
    assert_scores_match(release, version=2)
    assert run_clickmill("rollback", *release.store_arguments, "--json").json["champion"] == 1
    assert_scores_match(release, version=1)


@pytest.mark.parametrize("engine_name", ["embedded", "spark"])
def test_each_engine_extends_the_table_without_rebuilding_it(release, engine_name):
    old_files = load_manifest(release.load_spec(), release.store).files
    release.deliver_next_day()
    assert run_clickmill("features", *release.arguments, "--engine", engine_name, "--json").json["version"]
    assert load_manifest(release.load_spec(), release.store).files[0] == old_files[0]
    assert_features_match(release, "features_after_next_day")


def test_refresh_adds_a_day_and_warm_starts_from_the_champion(release):
    release.deliver_next_day()
    result = run_clickmill("refresh", *release.arguments, "--date", NEXT_DATE, "--json").json
    assert (result["promoted"], result["champion"]) == (True, 3)

    status = get_status(release)
    bundles = {version["version"]: version["bundle"] for version in status["versions"]}
    assert read_bundle_info(bundles[3]).warm_start == bundles[2]
    assert list(status["quarantined"]) == [QUARANTINED_DATE]
    assert_features_match(release, "features_after_next_day")
    for bundle in release.get_bundles().values():
        assert (bundle / "bundle.json").exists(), "retention removed a bundle made by `train`"
