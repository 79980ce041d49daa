"""The training, validation and gate slices of consecutive refreshes."""

import numpy as np
import pyarrow as pa
import pytest

from jobs.refreshing.splits import TooFewRowsError, make_refresh_splits
from schemas.operations import RefreshConfig
from schemas.timing import MICROSECONDS_PER_DAY, MICROSECONDS_PER_SECOND
from tests.tables import FIRST_DAY, write_table


def write_log(directory, row_counts, resolution=MICROSECONDS_PER_SECOND):
    """Return the manifest, times and labels of a log with `row_counts[i]` rows on day i."""
    rng = np.random.default_rng(0)
    days = np.repeat(FIRST_DAY + np.arange(len(row_counts)), row_counts)
    times = days * MICROSECONDS_PER_DAY + rng.integers(MICROSECONDS_PER_DAY // resolution, size=len(days)) * resolution
    labels = (rng.random(len(days)) < 0.1).astype(np.int8)
    rows = pa.table({"_time": pa.array(times, pa.timestamp("us", "UTC")), "label": labels})
    return write_table(directory, rows), times, labels


def make_mask(times, row_filter):
    return (times >= row_filter.start) & (times < row_filter.end)


@pytest.mark.parametrize(
    ("row_counts", "resolution", "skippable_days"),
    [
        ([3000] * 6, MICROSECONDS_PER_DAY, []),
        ([3000] * 6, MICROSECONDS_PER_DAY // 2, []),
        ([3000] * 6, MICROSECONDS_PER_DAY // 24, []),
        ([8000, 8000, 8000, 5500, 3700, 2500, 1700, 1200, 800, 800], MICROSECONDS_PER_SECOND, []),
        ([8000, 8000, 8000, 5500, 3700, 2500, 1700, 1200, 800, 800], MICROSECONDS_PER_DAY, []),
        ([8000, 8000, 8000, 800, 800, 800], MICROSECONDS_PER_SECOND, []),
        ([3000, 3000, 3000, 3, 2, 3000, 3000], MICROSECONDS_PER_SECOND, [3, 4]),
        ([3000, 3000, 3000, 3, 2, 3000, 3000], MICROSECONDS_PER_DAY, [3, 4]),
    ],
)
def test_warm_starts_train_on_each_row_once_and_gate_on_unfitted_rows(row_counts, resolution, skippable_days, tmp_path):
    manifest, times, labels = write_log(tmp_path, row_counts, resolution)
    champion_splits, training_counts = None, np.zeros(len(times), int)
    for index in range(2, len(row_counts)):
        start = (champion_splits.valid.end, champion_splits.train.end) if champion_splits else ()
        try:
            splits = make_refresh_splits(manifest, FIRST_DAY + index, RefreshConfig(), *start)
        except TooFewRowsError:
            assert index in skippable_days
            continue
        train, valid, gate = (make_mask(times, row_filter) for row_filter in (splits.train, splits.valid, splits.test))
        assert times[train].max() < times[valid].min() <= times[valid].max() < times[gate].min()
        assert times[gate].max() // MICROSECONDS_PER_DAY == FIRST_DAY + index
        for mask in (valid, gate):
            assert mask.sum() >= 200
            assert labels[mask].sum() >= 20
        assert not champion_splits or not (gate & (times < champion_splits.valid.end)).any()
        champion_splits = splits
        training_counts += train
    np.testing.assert_array_equal(training_counts, times < champion_splits.train.end)


@pytest.mark.parametrize("day_count", [1, 2])
def test_fewer_than_three_timestamps_are_rejected(day_count, tmp_path):
    manifest, _, _ = write_log(tmp_path, [3000] * day_count, MICROSECONDS_PER_DAY)
    with pytest.raises(TooFewRowsError, match="needs three days"):
        make_refresh_splits(manifest, FIRST_DAY + day_count - 1, RefreshConfig())


@pytest.mark.parametrize("resolution", [MICROSECONDS_PER_SECOND, MICROSECONDS_PER_DAY])
@pytest.mark.parametrize("row_counts", [[3000] * 4, [3000] * 4 + [0] * 40 + [3]])
def test_one_day_window_has_training_rows(row_counts, resolution, tmp_path):
    manifest, times, _ = write_log(tmp_path, row_counts, resolution)
    splits = make_refresh_splits(manifest, FIRST_DAY + len(row_counts) - 1, RefreshConfig(window_days=1))
    assert 1500 < make_mask(times, splits.train).sum() <= 3000
