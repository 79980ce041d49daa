"""Splits labelled rows into a challenger's training, validation and gate slices, in time order.

Rows with the same timestamp stay in one slice, so a log with dates and no time of day gets slices of whole days.
"""

from collections import Counter

from ctr_models.bundle import LabelCounts
from ctr_models.data.row_filter import RowFilter, scan_rows
from ctr_models.data.splits import Splits, find_time_quantile
from schemas.errors import UserError
from schemas.manifest import LABEL_COLUMN, Manifest
from schemas.operations import RefreshConfig
from schemas.timing import MICROSECONDS_PER_DAY, from_epoch_day

# On fewer rows the gate's confidence interval is so wide that almost any challenger passes.
MIN_SLICE_ROWS = 200
MIN_CLASS_ROWS = 20
_MAX_REQUIRED_FRACTION = 0.25  # A slice with this fraction of a small log's rows is exempt from the two minimums.
_GROWTH_FACTOR = 1.5


class TooFewRowsError(UserError):
    """There are too few labelled rows for the three slices."""


def make_refresh_splits(
    manifest: Manifest,
    day: int,
    config: RefreshConfig,
    fitted_until: int | None = None,
    resume_from: int | None = None,
) -> Splits:
    """Split the rows through the epoch day `day`, with the gate slice as `test`, or raise `TooFewRowsError`.

    The gate slice starts no earlier than `fitted_until`, the end of the rows that the champion was fitted on.
    Training starts at `resume_from` for a warm start, and otherwise covers `config.window_days`.
    """
    manifest = manifest.model_copy(update={"files": [file for file in manifest.files if file.day <= day]})
    labelled_by_day: Counter[int] = Counter()
    for file in manifest.files:
        labelled_by_day[file.day] += file.labelled
    days = sorted(+labelled_by_day)  # Unary plus drops the days without labels.
    if not days:
        raise TooFewRowsError(f"there are no labelled rows up to {from_epoch_day(day)}")
    # While attribution windows are open the newest day is only partly labelled, so the previous day counts too.
    daily_row_count = max(labelled_by_day[recent_day] for recent_day in days[-2:])
    end = (day + 1) * MICROSECONDS_PER_DAY
    gate_start = _find_slice_start(manifest, end, config.gate_share * daily_row_count)
    gate = RowFilter(start=gate_start if fitted_until is None else max(gate_start, fitted_until), end=end)
    if gate.start != gate_start and not is_large_enough(manifest, count_labels(manifest, gate)):
        raise TooFewRowsError(f"there are too few new labelled rows up to {from_epoch_day(day)}")
    assert gate.start is not None
    valid_start = _find_slice_start(manifest, gate.start, config.valid_share * daily_row_count)

    window = RowFilter(start=_find_window_start(manifest, valid_start, config.window_days), end=valid_start)
    train = window if resume_from is None else RowFilter(start=resume_from, end=valid_start)
    counts = count_labels(manifest, train)
    if not 0 < counts.clicks < counts.rows:
        raise TooFewRowsError(
            f"there are too few new labelled rows up to {from_epoch_day(day)}: after the validation and gate slices, "
            f"{counts.rows:,} rows with {counts.clicks:,} clicks are left for training. Each slice needs clicks, "
            "non-clicks and distinct timestamps, so a log without a time of day needs three days"
        )
    valid = RowFilter(start=valid_start, end=gate.start)
    return Splits(train=train, valid=valid, test=gate, window=None if resume_from is None else window)


def count_labels(manifest: Manifest, row_filter: RowFilter) -> LabelCounts:
    """Count the labelled rows in a time range. Only the days at its two ends are read."""
    counts, partial_files = LabelCounts(rows=0, clicks=0), []
    for file in row_filter.get_files(manifest):
        is_after_start = row_filter.start is None or row_filter.start <= file.day * manifest.day_length
        is_before_end = row_filter.end is None or (file.day + 1) * manifest.day_length <= row_filter.end
        if is_after_start and is_before_end:
            counts.rows += file.labelled
            counts.clicks += file.clicks
        else:
            partial_files.append(file)
    for rows in scan_rows(manifest.model_copy(update={"files": partial_files}), row_filter, [LABEL_COLUMN]):
        counts.rows += len(rows)
        counts.clicks += int(rows[LABEL_COLUMN].to_numpy().sum())
    return counts


def is_large_enough(manifest: Manifest, counts: LabelCounts) -> bool:
    """Whether a slice of `manifest` with these counts can calibrate or compare models."""
    minority_count = min(counts.clicks, counts.rows - counts.clicks)
    if counts.rows >= MIN_SLICE_ROWS and minority_count >= MIN_CLASS_ROWS:
        return True
    return minority_count > 0 and counts.rows >= _MAX_REQUIRED_FRACTION * _count_all_labels(manifest)


def _count_all_labels(manifest: Manifest) -> int:
    return sum(file.labelled for file in manifest.files)


def _find_slice_start(manifest: Manifest, end: int, row_count: float) -> int:
    """Return the start of a slice of about `row_count` rows before `end`, extended until it is large enough.

    Tied timestamps or low traffic can make the first candidate too small.
    """
    available_count, target_count = count_labels(manifest, RowFilter(end=end)).rows, row_count
    while True:
        fraction = max(available_count - target_count, 0) / _count_all_labels(manifest)
        start = min(end, find_time_quantile(manifest, fraction))
        counts = count_labels(manifest, RowFilter(start=start, end=end))
        if target_count >= available_count or (counts.rows >= row_count / 2 and is_large_enough(manifest, counts)):
            return start
        target_count *= _GROWTH_FACTOR


def _find_window_start(manifest: Manifest, end: int, window_days: int) -> int:
    """Return the start of the `window_days` that end with the last training row, moved back past sparse days."""
    days = sorted({file.day for file in RowFilter(end=end).get_files(manifest)})
    if days and not count_labels(manifest, RowFilter(start=days[-1] * MICROSECONDS_PER_DAY, end=end)).rows:
        days.pop()
    start = end
    for last_day in reversed(days):
        start = (last_day + 1 - window_days) * MICROSECONDS_PER_DAY
        if is_large_enough(manifest, count_labels(manifest, RowFilter(start=start, end=end))):
            break
    return start
