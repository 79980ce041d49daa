"""Screens each column of a feature table on a sample of its training and validation rows.

The field names of the result classes are `--json` keys.
"""

from itertools import chain

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from ctr_models.common.hashing import hash_splitmix64
from ctr_models.common.progress import report_progress
from ctr_models.data.row_filter import get_timestamps, scan_rows
from ctr_models.data.splits import make_splits
from ctr_models.encoding.categorical import find_most_frequent
from jobs.analysis.hash_lookup import ReverseHashLookup
from jobs.analysis.sampling import sample_rows
from jobs.analysis.screening import statistics
from jobs.analysis.screening.indicators import (
    CategoricalIndicators,
    LevelIndicators,
    NumericIndicators,
    encode_indicators,
)
from jobs.analysis.screening.linear_probe import compute_probe_scores
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.manifest import LABEL_COLUMN, TIME_COLUMN, FeatureColumn, Manifest
from schemas.spec import Spec
from schemas.training import EncodingConfig

_MAX_DISPLAYED_IDS = 10


class ValueCtr(BaseModel):
    value: str
    rows: int
    ctr: float


class IdCollisions(BaseModel):
    ids: int  # The number of ids that would not get their own embedding row.
    share: float  # Their fraction of all id occurrences.


class ScreenedColumn(BaseModel):
    name: str
    feature: str
    kind: str
    coverage: float  # The fraction of rows with a value.
    distinct: int
    collisions: IdCollisions | None
    ctr_by_value: list[ValueCtr]
    chi_square: float
    degrees_of_freedom: int
    p_value: float | None
    auc: float | None
    drift: float | None
    drift_day: str | None
    leak: str | None  # The reason to suspect one.
    l1_weight: float | None = None  # None for a leak, which is excluded because it would take all the weight.


class Screening(BaseModel):
    rows: int
    clicks: int
    sampled_from: int
    leaks: list[str]  # Feature names.
    columns: list[ScreenedColumn]  # In descending order of AUC.


def screen_table(spec: Spec, store: Store, manifest: Manifest, max_rows: int) -> Screening:
    """Raises UserError if the sample of at most `max_rows` rows contains only one label."""
    splits = make_splits(manifest, spec.split, spec.train.seed, allow_empty=True)
    column_names = [LABEL_COLUMN, TIME_COLUMN, *(column.name for column in manifest.columns)]
    with report_progress("Sampling rows"):
        batches = chain.from_iterable(
            scan_rows(manifest, split, column_names) for split in (splits.train, splits.valid)
        )
        sample, total_row_count = sample_rows(batches, max_rows)
        sample = sample.sort_by(TIME_COLUMN)
    labels = sample[LABEL_COLUMN].to_numpy()
    click_count = int(labels.sum())
    if click_count in (0, len(sample)):
        raise UserError(f"The {len(sample):,} sampled rows all have the same label. Increase --rows.")

    days, hash_lookup = get_timestamps(sample) // manifest.day_length, ReverseHashLookup(spec, store)
    results, l1_inputs = [], {}
    with report_progress("Screening columns", len(manifest.columns)) as advance:
        for index, column in enumerate(manifest.columns):
            result, log_odds = _screen_column(spec, column, sample[column.name], labels, days, hash_lookup)
            results.append(result)
            if not result.leak:
                l1_inputs[index] = log_odds
            advance(1)
        if l1_inputs:
            weights = statistics.fit_l1_weights(np.column_stack(list(l1_inputs.values())), labels)
            for index, weight in zip(l1_inputs, weights.tolist(), strict=True):
                results[index].l1_weight = weight
    results.sort(key=lambda result: -(result.auc or 0))
    leaks = list(dict.fromkeys(result.feature for result in results if result.leak))
    return Screening(rows=len(sample), clicks=click_count, sampled_from=total_row_count, leaks=leaks, columns=results)


def count_id_collisions(indicators: CategoricalIndicators, encoding: EncodingConfig) -> IdCollisions:
    """Count the ids that share a hash bucket or, without buckets, that would be out of vocabulary."""
    counts = indicators.row_counts[: indicators.missing_level]
    if encoding.buckets:
        buckets = hash_splitmix64(indicators.ids) % np.uint64(encoding.buckets)
        _, bucket_indices, bucket_sizes = np.unique(buckets, return_inverse=True, return_counts=True)
        collides = bucket_sizes[bucket_indices] > 1
    else:
        collides = counts < encoding.min_count
        collides[find_most_frequent(counts, len(counts))[encoding.max_ids :]] = True
    return IdCollisions(ids=collides.sum(), share=counts[collides].sum() / max(counts.sum(), 1))


def _screen_column(
    spec: Spec,
    column: FeatureColumn,
    values: pa.ChunkedArray,
    labels: np.ndarray,
    days: np.ndarray,
    hash_lookup: ReverseHashLookup,
) -> tuple[ScreenedColumn, np.ndarray]:
    """Return the column's statistics, and each row's out-of-fold log odds."""
    if column.kind == "vector":
        values = compute_probe_scores(column.name, values, labels)
    indicators = encode_indicators(values)
    displayed: LevelIndicators = indicators
    if isinstance(indicators, NumericIndicators):
        level_names, collisions = [*indicators.bins.names, "(missing)"], None
    else:
        top_levels = find_most_frequent(indicators.row_counts[: indicators.missing_level], _MAX_DISPLAYED_IDS)
        displayed = indicators.pool_other_levels(top_levels)
        raw_values = hash_lookup.find_values(column.feature, indicators.ids[top_levels].tolist())
        level_names = [*raw_values.values(), "(others)", "(missing)"]
        collisions = count_id_collisions(indicators, spec.get_encoding(column.feature))

    log_odds = statistics.compute_out_of_fold_log_odds(indicators, labels)
    auc = statistics.compute_univariate_auc(indicators, log_odds, labels)
    chi_square, degrees_of_freedom, p_value = statistics.compute_chi_square(indicators, labels)
    drift, drift_row = statistics.find_max_drift(displayed, statistics.split_into_periods(days)) or (None, None)
    level_counts = zip(level_names, displayed.row_counts, displayed.sum_by_level(labels), strict=True)
    return ScreenedColumn(
        name=column.name,
        feature=column.feature,
        kind=column.kind,
        coverage=1 - indicators.row_counts[indicators.missing_level] / len(labels),
        distinct=indicators.distinct_count,
        collisions=collisions,
        ctr_by_value=[
            ValueCtr(value=name, rows=row_count, ctr=click_count / row_count)
            for name, row_count, click_count in level_counts
            if row_count
        ],
        chi_square=chi_square,
        degrees_of_freedom=degrees_of_freedom,
        p_value=p_value,
        auc=auc,
        drift=drift,
        drift_day=None if drift_row is None else spec.schedule.format_day(int(days[drift_row])),
        leak=statistics.detect_leak(indicators, labels, auc),
    ), log_odds
