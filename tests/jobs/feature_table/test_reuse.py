"""A table with changed features, started from the columns of another table."""

import logging
from datetime import timedelta

import pytest

from jobs.feature_table import state
from tests.jobs.feature_table.random_logs import (
    CLICK_TABLE_OVERRIDES,
    START,
    assert_same_rows,
    get_date,
    make_random_log,
    make_spec,
    read_table,
)

WINDOWED = "features.windowed={mean: click, by: ad, window: [5h, 2d], refresh: 1h}"
ADDED = ["features.added={feedback: [viewer, slot], recency: true}", "features.late={category: minute(impressions.at)}"]


@pytest.fixture
def log(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(state, "SNAPSHOT_INTERVAL_DAYS", 2)
    caplog.set_level(logging.INFO, "clickmill")
    log = make_random_log(10)
    log.write_files(tmp_path / "data")
    return log


def assert_equals_new_build(build_table, manifest, spec):
    assert_same_rows(read_table(manifest), read_table(build_table(spec, store_name="new")))


@pytest.mark.parametrize("overrides", [[], CLICK_TABLE_OVERRIDES], ids=["label", "clicks"])
def test_reused_table_and_its_later_days_equal_a_new_build(build_table, log, caplog, overrides):
    for day_index, partition_count in [(1, 3), (2, 1)]:
        build_table(make_spec(*overrides, WINDOWED), partition_count, through=get_date(day_index))
    spec = make_spec(*overrides, WINDOWED, *ADDED, "features.decayed_ctr={feedback: ad, window: 30h}")
    build_table(spec, 2, through=get_date(3))
    assert f"Reusing {len(spec.features) - 3} of {len(spec.features)} features" in caplog.text
    assert_equals_new_build(build_table, build_table(spec, 2), spec)


def test_removed_feature_needs_no_computed_column(engine, build_table, log, caplog):
    build_table(make_spec(*ADDED), 2)
    manifest = build_table(make_spec())
    assert "Adding the reused columns" in caplog.text
    assert_equals_new_build(build_table, manifest, make_spec())


@pytest.mark.parametrize(
    "override", ["history={refresh: 2h}", "exclude={users: [a]}", "contexts.clicked=2", "features.cost={number: slot}"]
)
def test_other_changes_reuse_nothing(build_table, log, caplog, override):
    build_table(make_spec())
    build_table(make_spec(*ADDED, override))
    assert "Reusing" not in caplog.text


def test_days_from_a_correction_on_are_computed(build_table, log, tmp_path, caplog):
    build_table(make_spec())
    for row in log.impressions:
        if row["at"] >= START + timedelta(days=2, hours=6) and row["click"] is not None:
            row["click"] = 1 - row["click"]
    log.write_files(tmp_path / "data")
    manifest = build_table(make_spec(*ADDED))
    assert "Adding the reused columns" in caplog.text
    assert_equals_new_build(build_table, manifest, make_spec(*ADDED))


def test_rows_that_conflict_only_in_a_new_feature_are_computed(build_table, log, tmp_path, caplog):
    noon_rows = (row for row in log.impressions if row["at"].hour == 12 and row["click"] is not None)
    log.impressions.append((row := next(noon_rows)) | {"at": row["at"] + timedelta(minutes=1)})
    log.write_files(tmp_path / "data")
    build_table(make_spec())
    manifest = build_table(make_spec(*ADDED))
    assert "Reusing" in caplog.text
    assert "Adding the reused columns" not in caplog.text
    assert_equals_new_build(build_table, manifest, make_spec(*ADDED))
