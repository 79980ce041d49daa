"""The checks on feature values, from generated columns."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobs.refreshing.day_validation import profiles
from jobs.refreshing.day_validation.checks.baseline import BaselineDay
from jobs.refreshing.day_validation.checks.features import check_feature
from jobs.refreshing.day_validation.feature_sources import describe_feature
from tests.shop import ShopProject


def make_profile(values):
    """Profile floats as a numeric feature, with NaN for null, and integers as ids, with -1 for null."""
    if values.dtype.kind == "f":
        return profiles.profile_numbers(pa.chunked_array([pa.array(values, from_pandas=True)]))
    return profiles.profile_ids(pa.chunked_array([pa.array(hash_ids(values), mask=values == -1)]))


def hash_ids(values):
    return pd.util.hash_array(values).view(np.int64)


def check_day(feature, day, row_count=3000, corrupt=None, baseline_days=None):
    def generate_values(index):
        return GENERATORS[feature](np.random.default_rng([index, row_count]), index, row_count)

    baseline = [BaselineDay(index, make_profile(generate_values(index))) for index in baseline_days or range(day)[-7:]]
    failure = check_feature(
        day, make_profile(corrupt(generate_values(day)) if corrupt else generate_values(day)), baseline
    )
    return failure and failure.reason


GENERATORS = {
    "price": lambda rng, day, size: rng.lognormal(2, 1, size),
    "fixed_price": lambda rng, day, size: np.full(size, 1.5),
    "sparse_discount": lambda rng, day, size: rng.lognormal(0, 1, size) * (rng.random(size) < 0.2),
    "mostly_null": lambda rng, day, size: np.where(rng.random(size) < 0.85, np.nan, rng.random(size)),
    "cumulative_count": lambda rng, day, size: rng.poisson(20 * day + 1, size) * 1.0,
    "age_in_days": lambda rng, day, size: rng.integers(0, 5, size) + day * 1.0,
    "weekday_number": lambda rng, day, size: np.full(size, day % 7 + 1.0),
    "device": lambda rng, day, size: rng.choice(3, size, p=[0.6, 0.3, 0.1] if day % 7 < 5 else [0.3, 0.6, 0.1]),
    "ad": lambda rng, day, size: rng.integers(0, 60, size),
    "user": lambda rng, day, size: rng.integers(0, 8000, size),
    "article": lambda rng, day, size: rng.integers(0, 100, size) + 60 * day,
    "campaign": lambda rng, day, size: rng.integers(0, 100, size) + 10 * day,
    "session": lambda rng, day, size: rng.integers(0, 10**12, size),
    "local_date": lambda rng, day, size: day + (rng.random(size) < 0.3),
    "weekend_flag": lambda rng, day, size: np.full(size, int(day % 7 >= 5)),
}


@pytest.mark.parametrize("feature", GENERATORS)
@pytest.mark.parametrize("row_count", [12, 150, 3000])
def test_natural_drift_passes(feature, row_count):
    assert [day for day in range(1, 15) if check_day(feature, day, row_count)] == []


@pytest.mark.parametrize("feature", GENERATORS)
@pytest.mark.parametrize("baseline_days", [range(1, 3), range(1, 8)])
def test_natural_drift_passes_after_a_week_of_quarantine(feature, baseline_days):
    assert not check_day(feature, baseline_days[-1] + 8, baseline_days=baseline_days)


@pytest.mark.parametrize(
    ("feature", "corrupt", "expected"),
    [
        ("price", lambda values: values * 100, "distribution_shift"),
        ("price", lambda values: values / 10, "distribution_shift"),
        ("price", lambda values: -values, "distribution_shift"),
        ("price", lambda values: values * 0, "distribution_shift"),
        ("fixed_price", lambda values: values * 100, "distribution_shift"),
        ("sparse_discount", lambda values: values * 100, "distribution_shift"),
        ("price", lambda values: np.where(np.arange(len(values)) % 3, values, np.nan), "null_rate"),
        ("mostly_null", lambda values: values * np.nan, "null_rate"),
        ("session", lambda values: values * 0 - 1, "null_rate"),
        ("device", lambda values: values * 0, "distribution_shift"),
        ("session", lambda values: values * 0, "distribution_shift"),
        ("device", lambda values: values + 1000, "unseen_ids"),
        ("ad", lambda values: values + 1000, "unseen_ids"),
        ("ad", lambda values: np.where(values < 40, values + 1000, values), "distribution_shift"),
        ("user", lambda values: values + 10**6, "unseen_ids"),
    ],
)
@pytest.mark.parametrize("day", [7, 12])
def test_corrupted_feature_fails_with_or_without_a_gap_after_the_baseline(feature, corrupt, expected, day):
    assert check_day(feature, day, corrupt=corrupt, baseline_days=range(7)) == expected


@pytest.mark.parametrize(
    ("baseline_rates", "rate", "expected"),
    [([0, 0.9, 0.99], 0, "unseen_ids"), ([0, 0.9, 0.99], 0.6, None), ([0, 0.2, 0.2], 0, None)],
)
def test_feedback_keys_without_history(baseline_rates, rate, expected):
    def make_history_profile(value):
        return profiles.profile_history(pa.chunked_array([(np.arange(1000) < 1000 * value) * 5.0]))

    baseline = [BaselineDay(day, make_history_profile(value)) for day, value in enumerate(baseline_rates)]
    failure = check_feature(3, make_history_profile(rate), baseline)
    assert (failure and failure.reason) == expected


def test_sampled_profile_omits_user_specific_ids(tmp_path):
    features = "features={person: {category: user}, topics: {tags: view}, hour: {calendar: hour}}"
    spec, users = ShopProject(tmp_path).load_spec(features, "contexts={}"), np.arange(2 * profiles.MAX_SAMPLE_ROWS)
    topics = pa.ListArray.from_arrays(np.arange(len(users) + 1) // 2, users % 5)
    table = pa.table({"_user": users, "person": hash_ids(users), "topics": topics})
    pq.write_table(table, tmp_path / "day.parquet", row_group_size=10_000)
    result = profiles.compute_profiles(spec, [str(tmp_path / "day.parquet")])
    assert list(result) == ["person", "topics"]
    assert (result["person"].row_count, result["person"].id_sketch) == (profiles.MAX_SAMPLE_ROWS, [])
    assert (result["topics"].null_rate, result["topics"].id_sketch) == (0.5, [0, 1, 2, 3, 4])


def test_feature_description_names_raw_columns(tmp_path):
    spec = ShopProject(tmp_path).load_spec(
        "tables.shown.derive={rank: slot + 1}", "features.inverse={number: 1 / rank}"
    )
    assert describe_feature(spec, "inverse") == "feature 'inverse' (from shown.rank, shown.slot)"
