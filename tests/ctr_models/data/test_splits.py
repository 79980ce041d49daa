from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pytest

from ctr_models.data.row_filter import RowFilter, scan_rows
from ctr_models.data.splits import make_splits
from schemas.errors import UserError
from schemas.timing import MICROSECONDS_PER_DAY
from schemas.training import SplitConfig
from tests.tables import FIRST_DAY, make_rows, make_table, replace_columns, write_table


def read_column(manifest, row_filter, column, chunk_rows=65_536):
    chunks = scan_rows(manifest, row_filter, [column], chunk_rows)
    return np.array([value for chunk in chunks for value in chunk[column].cast(pa.int64()).to_pylist()])


def read_splits(manifest, column, **split):
    """Return the values of `column` in the training, validation and test rows."""
    splits = make_splits(manifest, SplitConfig(**split))
    return [read_column(manifest, row_filter, column) for row_filter in (splits.train, splits.valid, splits.test)]


def write_table_with_times(directory, microsecond_offsets):
    times = pa.array(FIRST_DAY * MICROSECONDS_PER_DAY + microsecond_offsets, pa.timestamp("us", "UTC"))
    return write_table(directory, replace_columns(make_rows(len(times))[0], _time=times))


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return make_table(tmp_path_factory.mktemp("table"), 3000, unlabelled=0.1)


@pytest.mark.parametrize("method", ["time", "random", "kfold"])
def test_splits_cover_all_labelled_rows_with_disjoint_pages(manifest, method):
    pages_by_split = read_splits(manifest, "_page", method=method, fractions=(0.6, 0.2, 0.2))
    labelled_count = sum(file.labelled for file in manifest.files)
    assert sum(map(len, pages_by_split)) == labelled_count
    assert sum(len(set(pages)) for pages in pages_by_split) == len(set(np.concatenate(pages_by_split)))
    tolerance = 0.001 if method == "time" else 0.04
    assert [len(pages) / labelled_count for pages in pages_by_split] == pytest.approx([0.6, 0.2, 0.2], abs=tolerance)


@pytest.mark.parametrize(("train_fraction", "expected_count"), [(0.44, 400), (0.46, 500), (0.5, 500)])
def test_boundary_rounds_to_the_nearer_end_of_tied_timestamps(tmp_path, train_fraction, expected_count):
    manifest = write_table_with_times(tmp_path, np.arange(1000) // 100)
    train, valid, test = read_splits(manifest, "_time", fractions=(train_fraction, 0.8 - train_fraction, 0.2))
    assert (len(train), len(test)) == (expected_count, 200)
    assert train.max() < valid.min() <= valid.max() < test.min()


def test_date_boundaries_are_at_midnight(manifest):
    times_by_split = read_splits(manifest, "_time", valid_from=date(2015, 5, 7), test_from=date(2015, 5, 8))
    assert [set(times // MICROSECONDS_PER_DAY - FIRST_DAY) for times in times_by_split] == [{0, 1}, {2}, {3}]


def test_each_row_is_in_exactly_one_test_fold(manifest):
    test_ids = np.concatenate([read_splits(manifest, "id", method="kfold", folds=3, fold=fold)[2] for fold in range(3)])
    assert len(test_ids) == len(set(test_ids)) == sum(file.labelled for file in manifest.files)


def test_training_split_without_clicks_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"None of the .* training rows is a click"):
        make_splits(make_table(tmp_path, 300, base_logit=-50), SplitConfig())


@pytest.mark.parametrize("method", ["random", "kfold"])
@pytest.mark.parametrize("null_count", [1, 1500])
def test_split_of_null_pages_is_independent_of_the_chunk_size(tmp_path, method, null_count):
    rows = make_rows(3000)[0]
    pages = pa.array(rows["_page"].to_numpy(), mask=np.arange(3000) < null_count)
    manifest = write_table(tmp_path, replace_columns(rows, _page=pages))
    splits = make_splits(manifest, SplitConfig(method=method, fractions=(0.6, 0.2, 0.2)))
    scans = [(splits.train, 100), (splits.valid, 333), (splits.test, 65_536)]
    ids_by_split = [read_column(manifest, row_filter, "id", chunk_rows) for row_filter, chunk_rows in scans]
    assert sorted(np.concatenate(ids_by_split)) == list(range(3000))
    assert [len(ids) / 3000 for ids in ids_by_split] == pytest.approx([0.6, 0.2, 0.2], abs=0.04)


@pytest.mark.parametrize(
    "values",
    [
        pa.array([2**62 + 1, -5]),
        pa.array([7, -5], pa.int32()),
        pa.array([True, False]),
        pa.array([0.5, 2.0]),
        pa.array(["a", "b"]),
        pa.array([datetime(2024, 3, day, tzinfo=UTC) for day in (1, 2)]),
    ],
    ids=lambda values: str(values.type),
)
def test_null_key_does_not_change_the_split_of_other_rows(manifest, values):
    manifest = manifest.model_copy(update={"has_pages": False, "keys": ["id", "other"]})
    keys = values.take(pa.array([*[0, 1] * 50, *[None] * 20]))
    rows = pa.table({"id": np.arange(120), "other": keys, "label": np.ones(120, np.int8)})
    row_filter = RowFilter(share=(0, 0.5))
    chunked_mask = [*row_filter.compute_mask(manifest, rows[:100]), *row_filter.compute_mask(manifest, rows[100:])]
    assert row_filter.compute_mask(manifest, rows).tolist() == chunked_mask


@pytest.mark.parametrize(
    ("has_pages", "expected_ids"),
    [(True, [0, 1, 2, 3, 4, 5, 12, 13, 14, 21, 22, 23]), (False, [2, 3, 6, 11, 14, 15, 20, 25, 26])],
)
def test_stored_random_splits_select_the_same_rows_as_commit_3492bc0(manifest, has_pages, expected_ids):
    manifest = manifest.model_copy(update={"has_pages": has_pages})
    mask = RowFilter(share=(0, 0.25), seed=3).compute_mask(manifest, make_rows(30)[0])
    assert np.flatnonzero(mask).tolist() == expected_ids


@pytest.mark.parametrize(
    ("tied_count", "message"),
    [(1000, "no validation or test rows: 1,000"), (300, "no validation rows: 300")],
)
def test_tied_timestamps_that_empty_a_split_are_rejected(tmp_path, tied_count, message):
    manifest = write_table_with_times(tmp_path, np.minimum(np.arange(1000), 1000 - tied_count))
    with pytest.raises(UserError, match=f"{message} of the 1,000 labelled rows have the same timestamp"):
        make_splits(manifest, SplitConfig(fractions=(0.75, 0.05, 0.2)))
    assert [len(ids) for ids in read_splits(manifest, "id", fractions=(1, 0, 0))] == [1000, 0, 0]


def test_dates_that_empty_a_requested_split_are_rejected(manifest):
    with pytest.raises(UserError, match=r"no test rows: .* from 2015-05-05 to 2015-05-08"):
        make_splits(manifest, SplitConfig(valid_from=date(2015, 5, 8), test_from=date(2015, 5, 9)))
    assert len(read_splits(manifest, "id", valid_from=date(2015, 5, 8), test_from=date(2015, 5, 8))[1]) == 0
