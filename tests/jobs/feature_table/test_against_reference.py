"""Compares builds of a random log with the brute-force reference implementation."""

from datetime import timedelta

import pytest

from jobs.engines import embedded, joins
from jobs.engines.selection import use_engine
from jobs.feature_table import state
from tests.jobs.feature_table.random_logs import (
    AGGREGATE_OVERRIDES,
    CLICK_TABLE_OVERRIDES,
    START,
    add_values,
    assert_same_rows,
    get_date,
    make_random_log,
    make_spec,
    read_table,
)
from tests.jobs.feature_table.reference import compute_reference_table


def get_paths_before(manifest, day_index):
    return {file.path for file in manifest.files if file.day < manifest.files[0].day + day_index}


@pytest.mark.parametrize(
    ("seed", "partition_count", "overrides"),
    [
        (1, 1, ["history={refresh: 1s}"]),
        (2, 7, ["history={refresh: 1h, lag: 30m, expiry: 1d}"]),
        (3, 2, ["history={refresh: 1d}"]),
        (4, 2, ["history={refresh: 1s}", *CLICK_TABLE_OVERRIDES]),
    ],
)
def test_every_feature_kind_matches_reference(engine, build_table, tmp_path, seed, partition_count, overrides):
    spec, log = make_spec(*AGGREGATE_OVERRIDES, *overrides), add_values(make_random_log(seed))
    log.write_files(tmp_path / "data")
    assert_same_rows(read_table(build_table(spec, partition_count)), compute_reference_table(spec, log))


@pytest.mark.parametrize(
    ("overrides", "engines"),
    [
        (["history={refresh: 1d, lag: 2h}"], ["embedded", "spark"]),
        (["history={refresh: 1h, expiry: 2d}", *CLICK_TABLE_OVERRIDES], ["spark", "embedded"]),
    ],
)
def test_incremental_builds_on_alternating_engines_match_reference(
    build_table, tmp_path, monkeypatch, overrides, engines
):
    monkeypatch.setattr(state, "SNAPSHOT_INTERVAL_DAYS", 2)
    spec, log = make_spec(*AGGREGATE_OVERRIDES, *overrides), add_values(make_random_log(5))
    first_day_paths = []
    for day_index, partition_count, engine in zip([1, 2, 3, 9], [2, 3, 1, 2], engines * 2, strict=True):
        log.write_files(tmp_path / "data", day_indices=range(day_index + 2))
        with use_engine(engine):
            manifest = build_table(spec, partition_count, through=get_date(day_index))
        first_day_paths.append(get_paths_before(manifest, 1))
    assert first_day_paths[0] == first_day_paths[-1], "the first day was rebuilt"
    assert_same_rows(read_table(manifest), compute_reference_table(spec, log))
    assert build_table(spec).version == manifest.version


def test_shuffled_joins_and_spilled_blocks_match_reference(build_table, tmp_path, monkeypatch):
    monkeypatch.setattr(joins, "_collect_if_small", lambda *_: None)
    monkeypatch.setattr(joins, "choose_partition_count", lambda *_: 3)
    monkeypatch.setattr(embedded, "_BUFFERED_BYTES_PER_THREAD", 0)
    spec, log = make_spec("history={refresh: 1h}", *CLICK_TABLE_OVERRIDES), make_random_log(9)
    log.write_files(tmp_path / "data")
    assert_same_rows(read_table(build_table(spec, 3)), compute_reference_table(spec, log))


def test_late_day_and_new_exclusions_rebuild_only_from_first_affected_day(build_table, tmp_path):
    spec, log = make_spec(*AGGREGATE_OVERRIDES, "history={refresh: 1h}"), add_values(make_random_log(6))
    for row in log.impressions:
        if row["viewer"] == "a" and row["at"] >= START + timedelta(days=3, minutes=1):
            row["viewer"] = "bot"

    log.write_files(tmp_path / "data", day_indices=[0, 1, 3, 4])
    incomplete = build_table(spec)
    log.write_files(tmp_path / "data", day_indices=[2], table_names=["impressions", "visits"])
    complete = build_table(spec)
    assert get_paths_before(complete, 2) == get_paths_before(incomplete, 2)
    assert_same_rows(read_table(complete), compute_reference_table(spec, log))

    exclude = f"exclude={{days: [{get_date(4)}], users: [bot], where: viewer = 'bot' AND slot = 0}}"
    spec = make_spec(*AGGREGATE_OVERRIDES, "history={refresh: 1h}", exclude)
    with_exclusions = build_table(spec)
    assert get_paths_before(with_exclusions, 3) == get_paths_before(complete, 3)
    expected = compute_reference_table(
        spec, log, lambda row: row["viewer"] == "bot" or row["time"].date() == get_date(4)
    )
    assert_same_rows(read_table(with_exclusions), expected)
    assert len(read_table(incomplete)) < len(read_table(complete)), "a pinned version changed"


def test_labels_do_not_leak_into_their_page_or_earlier_rows(build_table, tmp_path):
    spec, log = make_spec(*AGGREGATE_OVERRIDES, "history={refresh: 1s}"), add_values(make_random_log(7))
    log.write_files(tmp_path / "data")
    before = read_table(build_table(spec))
    flip_time = START + timedelta(days=2, hours=7)
    flipped_views = {key[0] for key, row in before.items() if row["_time"] == flip_time}
    for row in log.impressions:
        if row["view"] in flipped_views and row["click"] is not None:
            row["click"], row["dwell"] = 1 - row["click"], 99.0
    log.write_files(tmp_path / "data")
    after = read_table(build_table(spec))

    def select_until_flip(table):
        return {key: row for key, row in table.items() if row["_time"] <= flip_time}

    flipped_keys = {key for key in before if before[key]["label"] != after[key]["label"]}
    assert flipped_keys
    assert flipped_keys <= select_until_flip(after).keys()
    assert_same_rows(select_until_flip(after), select_until_flip(before), ignored_columns=["label", "_outcome_dwell"])
    assert any(after[key]["ad_ctr_clicks"] != before[key]["ad_ctr_clicks"] for key in before)
