"""A file in the format of Criteo's Display Advertising Challenge (2014)."""

import os

import numpy as np
import pyarrow as pa

from ctr_models.common.files import normalize_location
from ctr_models.common.progress import report_progress
from jobs.samples.generation import (
    IndependentLabelSampler,
    SampleSummary,
    draw_zipf,
    get_block_sizes,
    permute_ids,
    validate_settings,
)
from jobs.samples.strings import ColumnValues, keep_where
from jobs.samples.writer import open_sample_writer

BLOCK_ROWS = 100_000

# For I1 to I13: the median and the missing rate.
_NUMERIC_MEDIANS = (2, 5, 8, 5, 2_800, 35, 4, 8, 40, 1, 2, 1, 5)
_NUMERIC_MISSING_RATES = (0.45, 0, 0.21, 0.21, 0.03, 0.21, 0.04, 0, 0.04, 0.45, 0.04, 0.77, 0.21)
_NUMERIC_OFFSETS, _NUMERIC_MAXIMA = {2: -2}, {3: 65_535}
# For C1 to C26: the cardinality and the missing rate.
_CARDINALITIES = (
    *(1_000, 550, 6_000_000, 2_000_000, 250, 15, 12_000, 500, 3, 60_000, 5_000, 5_000_000, 3_000),
    *(27, 12_000, 4_000_000, 10, 5_000, 2_000, 3, 5_000_000, 15, 15, 200_000, 80, 100_000),
)
_TOKEN_MISSING_RATES = {3: 0.03, 4: 0.03, 6: 0.12, 12: 0.03, 16: 0.03, 19: 0.44, 20: 0.44, 21: 0.03, 22: 0.76, 24: 0.03}
_TOKEN_MISSING_RATES |= {25: 0.44, 26: 0.44}

_NUMERIC_WEIGHTS = {1: 0.3, 6: -0.35, 7: 0.3, 11: 0.25, 13: -0.3}
_TOKEN_WEIGHTS = {2: 0.35, 7: 0.3, 11: 0.25, 14: 0.35, 15: 0.3, 17: 0.3, 18: 0.25, 23: 0.2}
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)


def write_criteo(folder: str | os.PathLike[str], rows: int, seed: int = 0, ctr: float = 0.256) -> SampleSummary:
    """Write `train.txt` with `rows` rows to the directory `folder`."""
    validate_settings(rows, seed, ctr)
    location, rng = normalize_location(folder), np.random.default_rng(seed)
    salts = rng.integers(2**32, size=len(_CARDINALITIES))
    label_sampler = IndependentLabelSampler(rng, ctr)
    with (
        open_sample_writer(location, "criteo", ["train.txt", "train.txt.gz"], header=False) as writer,
        report_progress(f"Generating {rows:,} Criteo rows", rows) as advance,
    ):
        for row_count in get_block_sizes(rows, BLOCK_ROWS):
            columns, effects = _draw_block(rng, salts, row_count)
            writer.append_rows("train.txt", {"Label": label_sampler.draw_labels(effects).astype(np.int8), **columns})
            advance(row_count)
    return label_sampler.histogram.summarize(location, rows)


def _draw_block(
    rng: np.random.Generator, salts: np.ndarray, row_count: int
) -> tuple[dict[str, ColumnValues], np.ndarray]:
    """Return the feature columns, and each row's logit without the intercept."""
    # As in the real file, columns with equal missing rates are missing in the same rows.
    missing_rates = sorted({*_NUMERIC_MISSING_RATES, *_TOKEN_MISSING_RATES.values()})
    masks_by_rate = {rate: rng.random(row_count) >= rate for rate in missing_rates}
    columns: dict[str, ColumnValues] = {}
    z_scores, signs = {}, {}
    for index, (median, missing_rate) in enumerate(zip(_NUMERIC_MEDIANS, _NUMERIC_MISSING_RATES, strict=True), 1):
        z_score = rng.standard_normal(row_count)
        values = np.floor(median * np.exp(1.4 * z_score)).astype(np.int64)
        values = np.minimum(values + _NUMERIC_OFFSETS.get(index, 0), _NUMERIC_MAXIMA.get(index, 2**31))
        columns[f"I{index}"] = keep_where(masks_by_rate[missing_rate], values)
        z_scores[index] = z_score * masks_by_rate[missing_rate]
    for index, (cardinality, salt) in enumerate(zip(_CARDINALITIES, salts, strict=True), 1):
        rank = draw_zipf(rng, cardinality, row_count, offset=1 if cardinality < 100_000 else 0.05)
        token, is_present = permute_ids(rank, salt), masks_by_rate[_TOKEN_MISSING_RATES.get(index, 0)]
        columns[f"C{index}"] = keep_where(is_present, _format_hex(token))
        # Signs alternate by frequency rank, so that the column is informative for every seed.
        signs[index] = (rank % 2 * 2 - 1) * is_present

    effects = 0.5 * signs[9] * signs[6] + 0.4 * signs[20] * z_scores[5] - 0.2 * z_scores[9] ** 2
    effects += sum(weight * z_scores[index] for index, weight in _NUMERIC_WEIGHTS.items())
    effects += sum(weight * signs[index] for index, weight in _TOKEN_WEIGHTS.items())
    return columns, effects


def _format_hex(tokens: np.ndarray) -> pa.Array:
    digits = _HEX_DIGITS[tokens[:, None] >> np.arange(28, -1, -4, dtype=np.uint32) & 15]
    return pa.array(digits.view("S8").ravel(), pa.binary()).cast(pa.string())
