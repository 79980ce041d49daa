import pytest

from jobs.feature_table.catalog import BuildRecord, DayBuildRecord, JoinCounts
from jobs.feature_table.checks.joins import check_join_misses, check_scoring_joins
from schemas.errors import UserError
from tests.shop import ShopProject


@pytest.fixture
def make_spec(tmp_path):
    def load_spec_with_join(may_miss=False, *overrides):
        table = "tables.ads={path: ads.csv, key: ad, columns: {ad: long, price: double}}"
        return ShopProject(tmp_path).load_spec(
            table, f"impressions.join=[{{table: ads, may_miss: {may_miss}}}]", *overrides
        )

    return load_spec_with_join


def make_counts(miss_counts, row_count=1000):
    return {day: {"ads": JoinCounts(row_count=row_count, miss_count=count)} for day, count in enumerate(miss_counts)}


def make_record(miss_counts, quarantined=()):
    days = {
        day: DayBuildRecord(fingerprint="", delivery="", versions={}, joins=joins)
        for day, joins in make_counts(miss_counts).items()
    }
    return BuildRecord(days=days, quarantined=quarantined)


@pytest.mark.parametrize(
    ("history", "quarantined", "miss_count", "row_count", "should_fail"),
    [
        ([0, 0, 0], [], 240, 800, True),
        ([0, 0, 0], [], 20, 20, True),
        ([0, 0, 0], [], 3, 3, False),
        ([0, 0, 0], [], 4, 20, False),
        ([0, 0, 0], [], 400, 8000, False),
        ([0, 0, 300], [2], 240, 800, True),
        ([0, 0, 300], [], 240, 800, False),
        ([900, 900, 900], [], 730, 800, False),
        ([900, 900, 900], [], 800, 800, True),
        ([900, 900, 900], [], 20, 20, False),
    ],
)
def test_scoring_miss_rate_is_compared_with_trusted_days(
    make_spec, history, quarantined, miss_count, row_count, should_fail
):
    arguments = make_spec(True), make_record(history, quarantined), make_counts([miss_count], row_count)
    if should_fail:
        with pytest.raises(UserError, match=r"find no row in table 'ads'.*--allow-stale"):
            check_scoring_joins(*arguments)
    else:
        check_scoring_joins(*arguments)


def test_scoring_without_recorded_counts_rejects_majority_of_misses(make_spec):
    check_scoring_joins(make_spec(), BuildRecord(), make_counts([400]))
    check_scoring_joins(make_spec(True), BuildRecord(), make_counts([950]))
    with pytest.raises(UserError, match="950 of 1,000"):
        check_scoring_joins(make_spec(), BuildRecord(), make_counts([950]))


def test_day_without_matches_fails_long_backfill(make_spec):
    counts = make_counts([0] * 10 + [1000] + [0] * 10)
    with pytest.raises(UserError, match="on 1970-01-11, 1,000 of 1,000"):
        check_join_misses(make_spec(), counts)
    check_join_misses(make_spec(), counts, quarantined_days=[10])
    check_join_misses(make_spec(False, "exclude.days=[1970-01-11]"), counts)
    check_join_misses(make_spec(True), counts)
    # The oldest days of a log may predate all the rows of the joined table.
    check_join_misses(make_spec(), make_counts([1000, 1000, 600, 200] + [0] * 10))
