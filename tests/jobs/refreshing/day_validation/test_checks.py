"""The checks on a day's counts and labels, as pure functions."""

from datetime import date

import numpy as np
import pytest

from jobs.refreshing.day_validation.checks.baseline import BaselineDay, find_negligible_days
from jobs.refreshing.day_validation.checks.hours import check_hours
from jobs.refreshing.day_validation.checks.labels import check_auc, check_ctr, check_unmatched_clicks
from jobs.refreshing.day_validation.checks.volume import check_click_volume, check_volume
from schemas.impressions import ClicksConfig
from schemas.operations import RefreshConfig
from schemas.timing import to_epoch_day

CONFIG = RefreshConfig()
MONDAY = to_epoch_day(date(2024, 3, 4))
WEEKLY_PATTERN = [1, 1, 1, 1, 1, 0.5, 0.5]


def get_reason(failure):
    return failure and failure.reason


def replay_volumes(counts, first_day=MONDAY, accepted=()):
    """Return the indices of the days that fail. Those in `accepted` enter the baseline even if they fail."""
    baseline, failed_indices = [], []
    for index, count in enumerate(counts):
        failure = check_volume(first_day + index, round(count), baseline[-21:], CONFIG)
        failed_indices += [index] if failure else []
        if not failure or index in accepted:
            baseline.append(BaselineDay(first_day + index, round(count), bool(failure)))
    return failed_indices


@pytest.mark.parametrize("start", range(7))
@pytest.mark.parametrize("growth", [0.93, 1, 1.08])
@pytest.mark.parametrize("pattern", [[1] * 7, WEEKLY_PATTERN])
def test_weekly_pattern_with_trend_passes_and_halved_day_fails(start, growth, pattern):
    noise = np.random.default_rng(start).normal(1, 0.02, 35)
    counts = [50_000 * growth**index * pattern[(start + index) % 7] * noise[index] for index in range(35)]
    assert replay_volumes(counts, MONDAY + start) == []
    for index in range(8, 35):
        halved = [count / 2 if other == index else count for other, count in enumerate(counts)]
        assert replay_volumes(halved, MONDAY + start) == [index]


@pytest.mark.parametrize("change_index", range(3, 17))
@pytest.mark.parametrize("factor", [0.2, 8])
@pytest.mark.parametrize("pattern", [[1] * 7, WEEKLY_PATTERN])
def test_one_accept_makes_a_permanent_change_the_baseline(change_index, factor, pattern):
    counts = [10_000 * pattern[index % 7] * (factor if index >= change_index else 1) for index in range(40)]
    assert replay_volumes(counts, accepted=[change_index]) == [change_index]


@pytest.mark.parametrize(
    ("counts", "accepted", "expected"),
    [
        ([1000, 1000, 400, 200, 400], [2], [2, 3]),
        ([1000, 1000, 4000, 2000, 4000], [2], [2, 3]),
        ([1000, 1000, 5000, 5000, 1000], [2], [2]),
        ([1000, 1000, 200, 1000, 500], [2], [2, 4]),
        ([1000, 1000, 2500, 1000, 1000], [], []),
        ([1000, 1000, 1000, 1000, 1000, 200], [], [5]),
        ([100, 4000], [], []),
        ([20, 24, 9, 30, 14], [], []),
        ([1000, 1000, 1000, 1000, 400, 1000, 1000] * 4, [4], [4]),
    ],
)
def test_volume_after_anomalies(counts, accepted, expected):
    assert replay_volumes(counts, accepted=accepted) == expected


@pytest.mark.parametrize(
    ("counts", "checked_days", "expected"),
    [
        ({0: 1, 500: 2, 997: 3, 1000: 2000}, [], {0, 500, 997}),
        ({999: 2_000, 1000: 200_000, 1001: 200_000, 1002: 5_000, 1003: 4}, [], {999, 1003}),
        ({1000: 2000, 1001: 2000, 1002: 900_000}, [], set()),
        ({1000: 2000, 1001: 50}, [1001], set()),
        ({1000: 20, 1001: 12}, [], set()),
    ],
)
def test_find_negligible_days(counts, checked_days, expected):
    assert find_negligible_days(counts, checked_days) == expected


HOURS = np.arange(24)
FLAT_HOURS, QUIET_NIGHTS = np.ones(24), 1.05 + np.cos((HOURS - 14) * np.pi / 12)
OPENING_HOURS, DATES_ONLY = ((HOURS >= 9) & (HOURS < 21)) * 1.0, (HOURS == 0) * 1.0


def sample_hour_counts(profile, page_count, page_size=4, seed=0, day_count=8):
    rng = np.random.default_rng(seed)
    return [page_size * rng.multinomial(page_count, profile / profile.sum()) for _ in range(day_count)]


def check_last_day(days, first_day=MONDAY):
    baseline = [BaselineDay(first_day + index, list(counts)) for index, counts in enumerate(days[:-1])]
    return check_hours("log", first_day + len(baseline), days[-1], baseline)


@pytest.mark.parametrize("profile", [FLAT_HOURS, QUIET_NIGHTS, OPENING_HOURS, DATES_ONLY])
@pytest.mark.parametrize(("page_count", "page_size"), [(10, 1), (15, 4), (60, 20), (500, 4), (100_000, 10)])
def test_complete_days_have_no_missing_hours(profile, page_count, page_size):
    for seed in range(30):
        assert not check_last_day(sample_hour_counts(profile, page_count, page_size, seed, day_count=3 + seed % 7))


@pytest.mark.parametrize("profile", [FLAT_HOURS, QUIET_NIGHTS, OPENING_HOURS])
@pytest.mark.parametrize("hours", [slice(19, 24), slice(11, 14), slice(0, 12)])
@pytest.mark.parametrize("page_count", [600, 100_000])
def test_missing_hours_fail_despite_a_few_late_rows(profile, hours, page_count):
    days = sample_hour_counts(profile, page_count)
    days[-1][hours] //= 50
    assert get_reason(check_last_day(days)) == "missing_hours"


def test_opening_hours_may_move_with_daylight_saving_time_and_on_weekends():
    days = sample_hour_counts(OPENING_HOURS, 5000)
    assert not check_last_day([*days[:-1], np.roll(days[-1], -1)])
    assert not check_last_day([*days[:5], days[5] * (HOURS < 14)])
    assert check_last_day([*days[:4], days[4] * (HOURS < 14)])


@pytest.mark.parametrize(
    ("click_count", "row_count", "ratios", "expected"),
    [
        (0, 2000, [0.1, 0.1], "missing_clicks"),
        (5, 2000, [0.1, 0.1], "missing_clicks"),
        (0, 2000, [], "missing_clicks"),
        (150, 2000, [0.1, 0.1], None),
        (0, 2000, [0.001, 0.002], None),
    ],
)
def test_check_click_volume(click_count, row_count, ratios, expected):
    assert get_reason(check_click_volume("clicks", click_count, row_count, ratios)) == expected


@pytest.mark.parametrize(
    ("rate", "click_count", "expected"), [(0.5, 300, "unmatched_clicks"), (0.08, 9000, None), (0.5, 6, None)]
)
def test_check_unmatched_clicks(rate, click_count, expected):
    clicks = ClicksConfig(table="clicks", on=["view"], window="1h")
    assert get_reason(check_unmatched_clicks(clicks, rate, click_count, [0.02, 0.03])) == expected


@pytest.mark.parametrize(
    ("labelled_count", "click_count", "expected"),
    [
        (0, 0, "no_labels"),
        (10_000, 0, "no_clicks"),
        (10_000, 500, "ctr_shift"),
        (10_000, 9_000, "ctr_shift"),
        (10_000, 800, None),
        (40, 2, None),
        (10, 0, None),
    ],
)
def test_check_ctr(labelled_count, click_count, expected):
    assert get_reason(check_ctr(labelled_count, click_count, [0.1] * 3, CONFIG)) == expected


@pytest.mark.parametrize(
    ("auc", "click_count", "expected"), [(0.52, 500, "auc_drop"), (0.66, 500, None), (0.52, 3, None)]
)
def test_check_auc(auc, click_count, expected):
    assert get_reason(check_auc(auc, click_count, 5_000, [0.75], CONFIG)) == expected
