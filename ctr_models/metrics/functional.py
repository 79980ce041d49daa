"""Exact metrics of in-memory arrays. Labels are 0 or 1, scores are probabilities, and weights are non-negative."""

import numpy as np

# Keeps the loss of a score of exactly 0 or 1 finite.
_MIN_PROBABILITY = 1e-15


def count_ranked_below(counts: np.ndarray) -> np.ndarray:
    """For each bin of a histogram in ascending score order, count the rows in lower bins plus half of the bin's ties.

    Applied to the negatives, this is the number of concordant pairs that one positive in the bin forms.
    """
    return np.cumsum(counts) - counts / 2


def compute_histogram_auc(positive_counts: np.ndarray, negative_counts: np.ndarray) -> float | None:
    """Compute ROC AUC from the class counts of each bin, in ascending score order. None if a class is absent."""
    pair_count = float(positive_counts.sum()) * float(negative_counts.sum())
    concordant_pairs = float(np.sum(positive_counts * count_ranked_below(negative_counts)))
    return concordant_pairs / pair_count if pair_count else None


def compute_auc(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> float | None:
    """Compute ROC AUC, counting a tie as half a concordant pair. None if a class has no weight or a score is NaN."""
    if np.isnan(scores).any():
        return None
    if weights is not None:
        _, bins = np.unique(scores, return_inverse=True)
        is_positive = labels > 0
        return compute_histogram_auc(
            np.bincount(bins, weights * is_positive), np.bincount(bins, weights * ~is_positive)
        )
    distinct_scores, row_counts = np.unique(scores, return_counts=True)
    positive_bins = np.searchsorted(distinct_scores, np.sort(scores[labels > 0]))
    positive_counts = np.bincount(positive_bins, minlength=len(distinct_scores))
    return compute_histogram_auc(positive_counts, row_counts - positive_counts)


def compute_row_losses(labels: np.ndarray | int, scores: np.ndarray) -> np.ndarray:
    """Compute each row's logloss, in nats. A scalar label applies to every row."""
    scores = np.asarray(scores, np.float64)
    return -np.log(np.maximum(np.where(labels > 0, scores, 1 - scores), _MIN_PROBABILITY))


def compute_logloss(labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Compute the weighted mean logloss. NaN if `weights` sum to 0."""
    if weights is not None and not weights.any():
        return np.nan
    return float(np.average(compute_row_losses(labels, scores), weights=weights))
