"""Validation, deduplication and sorting of the impressions in one partition."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.columns import ArrowColumn, get_null_mask, to_int64
from ctr_models.common.hashing import hash_rows
from ctr_models.common.ragged import broadcast_group_starts, mark_group_starts
from jobs.feature_table.aggregations.arrays import encode_sort_key
from jobs.feature_table.columns import (
    AVAILABLE_AT,
    EVENT_TIME,
    IMPRESSION_CONTENT,
    IMPRESSION_KEY,
    INPUT_INDEX,
    IS_PREDICTION_ROW,
    KEY_RANK,
    OUTCOME,
    PAGE_INDEX,
    PARTITION_KEY,
    POSITION,
    get_group_column,
    get_key_column,
    get_value_column,
)
from jobs.kernels.sorting import compute_sort_order
from schemas.errors import UserError
from schemas.impressions import MAX_PAGE_SIZE
from schemas.manifest import DAY_COLUMN, ITEM_COLUMN, PAGE_COLUMN, TIME_COLUMN, USER_COLUMN, get_weights_column
from schemas.spec import Spec


def to_ordinals(column: ArrowColumn) -> np.ndarray:
    """Return integers that sort in the same order as `column`, with nulls last."""
    if pa.types.is_integer(column.type) and not column.null_count:
        return column.to_numpy()
    return pc.rank(column, tiebreaker="dense").to_numpy().astype(np.int64)


def format_key(spec: Spec, rows: pa.Table, index: int | np.integer) -> str:
    return ", ".join(f"{name}={rows[name][int(index)]}" for name in spec.impressions.key)


def check_labels(spec: Spec, rows: pa.Table) -> None:
    """Raise UserError if a label is not 0, 1 or null."""
    outcomes, label = to_int64(rows[OUTCOME]), spec.impressions.label
    invalid_indices = np.flatnonzero((outcomes != 0) & (outcomes != 1))
    if len(invalid_indices):
        raise UserError(
            f"impressions.label: '{label}' is neither 0 nor 1 at {format_key(spec, rows, invalid_indices[0])}. "
            f"Use a binary expression, such as `{label} > 0`."
        )


def rank_keys(spec: Spec, rows: pa.Table) -> np.ndarray:
    """Return integers that sort in the same order as `impressions.key`."""
    return encode_sort_key(*(to_ordinals(rows[name]) for name in spec.impressions.key))


def select_distinct_rows(
    spec: Spec, rows: pa.Table, key_ranks: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Select one of the row indices `candidates` for each key and day.

    The earliest row is selected and, among simultaneous rows with equal features, a clicked one. Returns the selected
    indices, and the indices of conflicts: dropped rows that differ from the selected row.
    """
    group_keys = encode_sort_key(key_ranks[candidates], to_int64(rows[DAY_COLUMN])[candidates])
    sorted_keys = np.sort(group_keys)
    is_repeated = np.isin(group_keys, sorted_keys[~mark_group_starts(sorted_keys)])
    if not is_repeated.any():
        return candidates, candidates[:0]
    indices, group_keys = candidates[is_repeated], group_keys[is_repeated]
    repeated_rows = rows.take(indices)
    feature_hashes = _hash_features(spec, repeated_rows)
    has_content = IMPRESSION_CONTENT in rows.column_names
    content_hashes = to_int64(repeated_rows[IMPRESSION_CONTENT]) if has_content else feature_hashes

    # All other output columns break ties, so that the result does not depend on the input order.
    value_names = sorted(set(map(get_value_column, spec.features)) & set(rows.column_names))
    other_columns = [
        repeated_rows[name]
        for name in [*value_names, TIME_COLUMN, AVAILABLE_AT, *spec.impressions.keep, *spec.supervision_sources]
    ]
    tiebreakers = [to_ordinals(column) for column in other_columns if not pa.types.is_nested(column.type)]
    tiebreakers += [content_hashes, ~repeated_rows[IS_PREDICTION_ROW].to_numpy()]
    outcomes, times = to_int64(repeated_rows[OUTCOME], -1), to_int64(repeated_rows[EVENT_TIME])
    order = np.lexsort((*tiebreakers, -outcomes, feature_hashes, times, group_keys))

    is_first = mark_group_starts(group_keys[order])
    first = order[broadcast_group_starts(is_first)]
    is_conflict = (feature_hashes[order] != feature_hashes[first]) | (content_hashes[order] != content_hashes[first])
    return np.append(candidates[~is_repeated], indices[order[is_first]]), indices[order[is_conflict]]


def _hash_features(spec: Spec, rows: pa.Table) -> np.ndarray:
    names = {
        column
        for name in spec.features
        for column in (name, get_weights_column(name), get_key_column(name), get_group_column(name))
    }
    return hash_rows(rows.select([USER_COLUMN, PAGE_COLUMN, *sorted(names & set(rows.column_names))])).view(np.int64)


def get_hashed_feature_columns(spec: Spec) -> list[str]:
    """Return the output columns of categories, tags, texts and vectors. The input has their final values."""
    return [name for column in spec.columns if column.kind != "number" for name in column.stored_names]


def sort_impressions(spec: Spec, rows: pa.Table, key_ranks: np.ndarray, indices: np.ndarray) -> pa.Table:
    """Sort the rows at `indices` by user, day, page and position, and give all rows of a page its earliest time.

    Adds `KEY_RANK`, `PAGE_INDEX` and `INPUT_INDEX`. The hashed features and the item are omitted to avoid copying
    them; `INPUT_INDEX` locates them in `rows`. Raises UserError if a page has more than `MAX_PAGE_SIZE` rows.
    """
    page_keys = encode_sort_key(*(to_int64(rows[name])[indices] for name in (USER_COLUMN, DAY_COLUMN, PAGE_COLUMN)))
    order = compute_sort_order(encode_sort_key(page_keys, to_ordinals(rows[POSITION])[indices], key_ranks[indices]))
    input_indices = indices[order]
    omitted = {ITEM_COLUMN, PARTITION_KEY, IMPRESSION_KEY, IMPRESSION_CONTENT, *get_hashed_feature_columns(spec)}
    rows = rows.select([name for name in rows.column_names if name not in omitted]).take(input_indices)
    rows = rows.append_column(KEY_RANK, pa.array(key_ranks[input_indices]))
    rows = rows.append_column(INPUT_INDEX, pa.array(input_indices))

    is_page_start = mark_group_starts(page_keys[order]) | get_null_mask(rows[PAGE_COLUMN])
    page_indices = np.cumsum(is_page_start) - 1
    page_sizes = np.bincount(page_indices)
    if page_sizes.max() > MAX_PAGE_SIZE:
        key = format_key(spec, rows, np.searchsorted(page_indices, page_sizes.argmax()))
        raise UserError(
            f"impressions.page: the page of {key} has {page_sizes.max():,} rows, and the limit is {MAX_PAGE_SIZE:,}. "
            "Use a column that identifies a single page view."
        )
    page_times = np.minimum.reduceat(to_int64(rows[TIME_COLUMN]), np.flatnonzero(is_page_start))
    rows = rows.drop_columns(TIME_COLUMN).append_column(TIME_COLUMN, pa.array(page_times[page_indices]))
    return rows.append_column(PAGE_INDEX, pa.array(page_indices))


def find_output_indices(sorted_rows: pa.Table) -> np.ndarray:
    """Return the indices of the prediction rows in output order: by day, then as in `sorted_rows`."""
    indices = np.flatnonzero(sorted_rows[IS_PREDICTION_ROW].to_numpy())
    return indices[compute_sort_order(to_int64(sorted_rows[DAY_COLUMN])[indices])]
