"""What the generators share: random draws, calibration to a target CTR, and the oracle AUC."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

from ctr_models.metrics.functional import compute_histogram_auc
from schemas.errors import UserError

_MAX_ABS_LOGIT = 30.0
_BIN_COUNT = 2**16


@dataclass(frozen=True)
class SampleSummary:
    """The field names are the `--json` keys of `clickmill sample`."""

    folder: str
    rows: int  # Of the main table.
    labelled_rows: int
    ctr: float
    ceiling_auc: float | None  # The oracle AUC: that of the true probabilities. None if a class is absent.


def validate_settings(row_count: int, seed: int, ctr: float, days: int = 1) -> None:
    if row_count < 1 or seed < 0:
        raise UserError(
            f"--rows is {row_count} and --seed is {seed}. --rows must be at least 1, and --seed at least 0."
        )
    if not 0.0001 <= ctr <= 0.9:
        raise UserError(f"--ctr is {ctr}. It must be a fraction between 0.0001 and 0.9, such as 0.006.")
    if not 1 <= days <= 120:
        raise UserError(f"--days is {days}. It must be between 1 and 120.")


def get_block_sizes(row_count: int, max_block_size: int) -> list[int]:
    """Split `row_count` into nearly equal sizes of at most `max_block_size`."""
    block_count = -(-row_count // max_block_size)
    return [(row_count + index) // block_count for index in range(block_count)]


def draw_zipf(
    rng: np.random.Generator, cardinality: int, size: int | tuple[int, ...], offset: float = 3.0
) -> np.ndarray:
    """Draw ranks in [0, `cardinality`), with probability about proportional to 1 / (rank + `offset`)."""
    ranks = offset * ((1 + cardinality / offset) ** rng.random(size) - 1)
    return np.minimum(ranks.astype(np.int64), cardinality - 1)


def draw_weighted(rng: np.random.Generator, weights: np.ndarray, size: int) -> np.ndarray:
    """Draw indices into `weights`, with probability proportional to them."""
    return rng.choice(len(weights), size, p=weights / weights.sum())


def permute_ids(ids: np.ndarray, salt: int) -> np.ndarray:
    """Apply a bijective 32-bit hash, so that sequential ids look random and stay distinct."""
    mixed = (ids.astype(np.uint32) ^ np.uint32(salt)) * np.uint32(0x9E3779B1)
    return (mixed ^ mixed >> 15) * np.uint32(0x85EBCA6B)


def fit_intercept(compute_logits: Callable[[float], np.ndarray], ctr: float) -> float:
    """Solve for the intercept that gives a mean probability of `ctr`.

    Labels may feed back into later logits, so `compute_logits` reruns the simulation for each candidate intercept.
    """
    return brentq(
        lambda intercept: np.log(expit(compute_logits(intercept)).mean() / ctr),
        -_MAX_ABS_LOGIT,
        _MAX_ABS_LOGIT,
        xtol=0.005,
    )


class LogitHistogram:
    """Counts labels in narrow bins of their true logit, which gives the oracle AUC in constant memory."""

    def __init__(self) -> None:
        self._counts = np.zeros((_BIN_COUNT, 2))  # [bin, label]

    def add_batch(self, logits: np.ndarray, labels: np.ndarray) -> None:
        bins = np.clip((logits / _MAX_ABS_LOGIT + 1) * _BIN_COUNT / 2, 0, _BIN_COUNT - 1).astype(np.int64)
        self._counts += np.bincount(2 * bins + labels, minlength=2 * _BIN_COUNT).reshape(_BIN_COUNT, 2)

    def summarize(self, output_directory: str, row_count: int) -> SampleSummary:
        negative_counts, positive_counts = self._counts.T
        labelled_row_count = int(self._counts.sum())
        ctr = float(positive_counts.sum() / labelled_row_count)
        return SampleSummary(
            output_directory,
            row_count,
            labelled_row_count,
            ctr,
            compute_histogram_auc(positive_counts, negative_counts),
        )


class IndependentLabelSampler:
    """Draws labels that do not depend on one another. The intercept is fitted to `ctr` on the first block."""

    def __init__(self, rng: np.random.Generator, ctr: float) -> None:
        self.histogram = LogitHistogram()
        self._rng, self._ctr = rng, ctr
        self._intercept: float | None = None

    def draw_labels(self, effects: np.ndarray) -> np.ndarray:
        """`effects` are the rows' logits without the intercept."""
        if self._intercept is None:
            self._intercept = fit_intercept(lambda intercept: effects + intercept, self._ctr)
        logits = effects + self._intercept
        labels = self._rng.random(len(logits)) < expit(logits)
        self.histogram.add_batch(logits, labels)
        return labels
