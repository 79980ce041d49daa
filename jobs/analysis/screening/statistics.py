"""Statistics of a column's relation to the label and to time. Rows must be in time order."""

import math

import numpy as np
from scipy import optimize, special

from ctr_models.metrics.functional import compute_auc
from jobs.analysis.screening.indicators import LevelIndicators, NumericIndicators

MIN_LEAK_AUC = 0.95
_MIN_SUPPORT = 20  # Rows of each class, and of a level, that leak detection requires.
_MIN_PERIOD_ROWS = 1_000


def compute_out_of_fold_log_odds(indicators: LevelIndicators, labels: np.ndarray) -> np.ndarray:
    """Target-encode each half of the rows with the other half's labels, so that no id can memorize its own label.

    Returns, for each row, the sum over its levels of their smoothed log odds relative to the base rate.
    """
    is_second_half = np.arange(len(labels)) >= len(labels) // 2
    log_odds = np.zeros(len(labels))
    for is_training in (is_second_half, ~is_second_half):
        base_rate = (labels[is_training].sum() + 0.5) / (is_training.sum() + 1)
        # The prior has the weight of three rows of the rarer class.
        prior_row_count = 3 / min(base_rate, 1 - base_rate)
        click_counts, row_counts = indicators.sum_by_level(labels * is_training), indicators.sum_by_level(is_training)
        rates = (click_counts + prior_row_count * base_rate) / (row_counts + prior_row_count)
        level_log_odds = (special.logit(rates) - special.logit(base_rate)).round(9)
        log_odds[~is_training] = (indicators.matrix @ level_log_odds)[~is_training]
    return log_odds


def compute_univariate_auc(indicators: LevelIndicators, log_odds: np.ndarray, labels: np.ndarray) -> float | None:
    """Return the mean AUC of the out-of-fold `log_odds` in each half, or that of a numeric column's order if higher."""
    middle = len(labels) // 2
    half_aucs = [compute_auc(labels[half], log_odds[half]) for half in (slice(middle), slice(middle, None))]
    defined_aucs = [auc for auc in half_aucs if auc is not None]
    candidates = [sum(defined_aucs) / len(defined_aucs)] if defined_aucs else []
    if isinstance(indicators, NumericIndicators):
        raw_auc = compute_auc(labels, np.fmax(indicators.values, -np.inf))  # NaN ranks lowest.
        if raw_auc is not None:
            candidates += [raw_auc, 1 - raw_auc]
    return max(candidates, default=None)


def compute_chi_square(indicators: LevelIndicators, labels: np.ndarray) -> tuple[float, int, float | None]:
    """Return Pearson's statistic, its degrees of freedom and its p-value. Expected counts under 5 are pooled."""
    rate = labels.mean()
    is_frequent = indicators.row_counts * min(rate, 1 - rate) >= 5
    row_counts, click_counts = _count_pooled_levels(indicators, labels, is_frequent, min_row_count=1)
    if len(row_counts) < 2:
        return 0.0, 0, None
    rate = click_counts.sum() / row_counts.sum()
    statistic = float(np.sum((click_counts - row_counts * rate) ** 2 / (row_counts * rate * (1 - rate))))
    degrees_of_freedom = len(row_counts) - 1
    return statistic, degrees_of_freedom, float(special.chdtrc(degrees_of_freedom, statistic))


def _count_pooled_levels(
    indicators: LevelIndicators, labels: np.ndarray, is_frequent: np.ndarray, min_row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pool the infrequent levels, and return the row and click counts of those with `min_row_count` rows or more."""
    pooled = indicators.pool_other_levels(np.flatnonzero(is_frequent))
    is_included = pooled.row_counts >= min_row_count
    return pooled.row_counts[is_included], pooled.sum_by_level(labels)[is_included]


def split_into_periods(days: np.ndarray) -> list[slice]:
    """Return the row range of each day. A day with too few rows is merged with an adjacent one."""
    starts = [0]
    for start in np.flatnonzero(np.diff(days)) + 1:
        if start - starts[-1] >= _MIN_PERIOD_ROWS and len(days) - start >= _MIN_PERIOD_ROWS:
            starts.append(int(start))
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(days)], strict=True)]


def find_max_drift(indicators: LevelIndicators, periods: list[slice]) -> tuple[float, int] | None:
    """Return the largest total variation distance between a period and all others, and that period's first row."""
    if len(periods) < 2:
        return None
    counts = np.array([indicators.matrix[period].sum(axis=0) for period in periods])
    other_counts = counts.sum(axis=0) - counts
    frequencies = counts / counts.sum(axis=1, keepdims=True)
    other_frequencies = other_counts / other_counts.sum(axis=1, keepdims=True)
    distances = np.abs(frequencies - other_frequencies).sum(axis=1) / 2
    return float(distances.max()), periods[distances.argmax()].start


def detect_leak(indicators: LevelIndicators, labels: np.ndarray, univariate_auc: float | None) -> str | None:
    """Return the reason to suspect that the column leaks the label, or None."""
    total_click_count = int(labels.sum())
    if min(total_click_count, len(labels) - total_click_count) < _MIN_SUPPORT:
        return None
    if univariate_auc and univariate_auc >= MIN_LEAK_AUC:
        return f"alone it reaches an AUC of {univariate_auc:.3f}"

    row_counts, click_counts = _count_pooled_levels(
        indicators, labels, indicators.row_counts >= _MIN_SUPPORT, _MIN_SUPPORT
    )
    is_saturated = click_counts >= 0.99 * row_counts
    if is_saturated.all() or click_counts[is_saturated].sum() < 0.01 * total_click_count:
        return None
    # A valid feature's CTR approaches 100% gradually across its levels. A leak has a gap below the saturated levels.
    saturated_row_count = row_counts[is_saturated].sum()
    next_levels = np.flatnonzero(~is_saturated)[np.argsort(-(click_counts / row_counts)[~is_saturated])]
    next_levels = next_levels[: np.searchsorted(np.cumsum(row_counts[next_levels]), 2 * saturated_row_count) + 1]
    next_ctr = click_counts[next_levels].sum() / row_counts[next_levels].sum()
    if next_ctr > 0.7:
        return None
    return (
        f"some of its values, on {saturated_row_count:,.0f} rows, have a CTR of 99% or more, "
        f"while the next highest have a CTR of {next_ctr:.0%}"
    )


def fit_l1_weights(inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Fit an L1-regularized logistic regression on standardized `inputs` [rows, columns], with non-negative weights.

    The penalty slightly exceeds the largest gradient expected by chance among that many uninformative columns.
    """
    row_count, column_count = inputs.shape
    rate = labels.mean()
    inputs = (inputs - inputs.mean(axis=0)) / np.maximum(inputs.std(axis=0), 1e-12)
    penalty = math.sqrt(2 * math.log(20 * column_count) * rate * (1 - rate) * row_count)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        intercept, weights = parameters[0], parameters[1:]
        logits = intercept + inputs @ weights
        residuals = special.expit(logits) - labels
        loss = np.sum(np.logaddexp(0, logits) - labels * logits) + penalty * weights.sum()
        return loss / row_count, np.append(residuals.sum(), residuals @ inputs + penalty) / row_count

    return optimize.minimize(
        compute_loss_and_gradient,
        np.append(special.logit(rate), np.zeros(column_count)),
        jac=True,
        method="L-BFGS-B",
        bounds=[(None, None)] + [(0, None)] * column_count,
        options={"gtol": 1e-7},
    ).x[1:]
