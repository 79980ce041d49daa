"""Division of a feature table into training, validation and test rows."""

from collections import Counter
from itertools import pairwise

import numpy as np
from pydantic import BaseModel

from ctr_models.data.row_filter import RowFilter, get_timestamps, scan_rows
from schemas.errors import UserError
from schemas.manifest import LABEL_COLUMN, TIME_COLUMN, Manifest
from schemas.timing import MICROSECONDS_PER_DAY, from_epoch_day, to_epoch_day
from schemas.training import SplitConfig

_HISTOGRAM_BINS = 1 << 19


class Splits(BaseModel, frozen=True):
    train: RowFilter
    valid: RowFilter
    test: RowFilter
    # If `train` has only the rows that are new to a warm start: the rows for a member that starts from scratch.
    window: RowFilter | None = None

    @property
    def is_random(self) -> bool:
        """Whether the split ignores time, so that training rows can be later than validation and test rows."""
        return self.train.share is not None


def make_splits(manifest: Manifest, split: SplitConfig, seed: int = 0, allow_empty: bool = False) -> Splits:
    """Resolve the spec's `split` section against a table.

    Raise UserError if the training rows lack either label or, unless `allow_empty`, if a requested split has no rows.
    """
    if not any(file.labelled for file in manifest.files):
        raise UserError("The feature table has no labelled rows. Check impressions.label, .predict and `exclude`.")
    splits = _split_by_time(manifest, split) if split.method == "time" else _split_by_hash(split, seed)
    if not allow_empty:
        _require_non_empty_splits(manifest, split, splits)
    row_count = click_count = 0
    for chunk in scan_rows(manifest, splits.train, [LABEL_COLUMN]):
        row_count += len(chunk)
        click_count += int(chunk[LABEL_COLUMN].to_numpy().sum())
        if 0 < click_count < row_count:
            break
    require_both_labels(row_count, click_count)
    return splits


def _require_non_empty_splits(manifest: Manifest, split: SplitConfig, splits: Splits) -> None:
    _, valid_fraction, test_fraction = split.effective_fractions
    requested = {"training": splits.train}
    if valid_fraction and (split.valid_from is None or split.valid_from != split.test_from):
        requested["validation"] = splits.valid
    if test_fraction or split.method == "kfold":
        requested["test"] = splits.test
    empty_names = [
        name
        for name, row_filter in requested.items()
        if next(scan_rows(manifest, row_filter, [LABEL_COLUMN]), None) is None
    ]
    if empty_names:
        raise UserError(f"The split leaves no {' or '.join(empty_names)} rows: {_explain_empty_split(manifest, split)}")


def _explain_empty_split(manifest: Manifest, split: SplitConfig) -> str:
    row_count = sum(file.labelled for file in manifest.files)
    if split.method != "time":
        return f"the {row_count:,} labelled rows have too few distinct pages or keys. Add data, or change `split`."
    if split.valid_from:
        days = [file.day for file in manifest.files if file.labelled]
        return (
            f"split.valid_from is {split.valid_from} and split.test_from is {split.test_from}, and the labelled rows "
            f"are from {from_epoch_day(min(days))} to {from_epoch_day(max(days))}. "
            "Change the dates, or use split.fractions."
        )
    chunks = scan_rows(manifest, RowFilter(), [TIME_COLUMN])
    largest_count = max(Counter(time for rows in chunks for time in get_timestamps(rows).tolist()).values())
    if largest_count == 1:
        return f"there are only {row_count:,} labelled rows. Add data, or change split.fractions."
    return (
        f"{largest_count:,} of the {row_count:,} labelled rows have the same timestamp, and a time split keeps such "
        "rows together. Add data from other times, change split.fractions, set split.method to `random`, or remove "
        "impressions.time to split by row order."
    )


def require_both_labels(row_count: int, click_count: int) -> None:
    """Raise UserError unless the training rows include both a click and a non-click."""
    if not row_count:
        raise UserError("The training split has no rows. Increase split.fractions[0], or set a later split.valid_from.")
    if click_count in (0, row_count):
        quantifier, predicate = ("All", "are clicks") if click_count else ("None", "is a click")
        raise UserError(
            f"{quantifier} of the {row_count:,} training rows {predicate}, and training needs both labels. "
            "Check impressions.label, or assign more rows to training in `split`."
        )


def _split_by_hash(split: SplitConfig, seed: int) -> Splits:
    train_fraction, valid_fraction, test_fraction = split.effective_fractions
    test_start, fold_offset = 1 - test_fraction, 0.0
    if split.method == "kfold":
        test_start, fold_offset = 1 - 1 / split.folds, split.fold / split.folds
    valid_start = test_start * (train_fraction / (train_fraction + valid_fraction))
    intervals = pairwise((0.0, valid_start, test_start, 1.0))
    train, valid, test = (RowFilter(share=interval, turn=fold_offset, seed=seed) for interval in intervals)
    return Splits(train=train, valid=valid, test=test)


def _split_by_time(manifest: Manifest, split: SplitConfig) -> Splits:
    if split.valid_from and split.test_from:
        if not manifest.timed:
            raise UserError("split.valid_from needs impressions.time. For a log without times, set split.fractions.")
        valid_start = to_epoch_day(split.valid_from) * MICROSECONDS_PER_DAY
        test_start = to_epoch_day(split.test_from) * MICROSECONDS_PER_DAY
    else:
        train_fraction, valid_fraction, _ = split.effective_fractions
        valid_start = find_time_quantile(manifest, train_fraction)
        test_start = find_time_quantile(manifest, train_fraction + valid_fraction)
    return Splits(
        train=RowFilter(end=valid_start),
        valid=RowFilter(start=valid_start, end=test_start),
        test=RowFilter(start=test_start),
    )


def find_time_quantile(manifest: Manifest, fraction: float) -> int:
    """Return the timestamp that `fraction` of the labelled rows precede, as closely as tied timestamps allow.

    The manifest's counts locate the day, and successively finer histograms of that day locate the timestamp.
    """
    labelled_files = sorted((file for file in manifest.files if file.labelled), key=lambda file: file.day)
    counts = np.array([file.labelled for file in labelled_files])
    target_rank = round(fraction * int(counts.sum()))
    if target_rank >= counts.sum():
        return (labelled_files[-1].day + 1) * manifest.day_length
    day = labelled_files[np.searchsorted(counts.cumsum(), target_rank, side="right")].day
    # From here on, `target_rank` counts only the rows in [start, end).
    target_rank -= sum(file.labelled for file in labelled_files if file.day < day)
    start, end = day * manifest.day_length, (day + 1) * manifest.day_length
    while True:
        bin_width = -(-(end - start) // _HISTOGRAM_BINS)
        histogram = np.zeros(_HISTOGRAM_BINS, np.int64)
        for rows in scan_rows(manifest, RowFilter(start=start, end=end), [TIME_COLUMN]):
            np.add.at(histogram, (get_timestamps(rows) - start) // bin_width, 1)
        bin_index = int(np.searchsorted(histogram.cumsum(), target_rank, side="right"))
        target_rank -= int(histogram[:bin_index].sum())
        start, end = start + bin_index * bin_width, min(end, start + (bin_index + 1) * bin_width)
        if bin_width == 1:
            return start if 2 * target_rank < histogram[bin_index] else end
