"""Beta priors for smoothed click rates, fitted by maximum likelihood on the per-key totals at the start of each day."""

import threading

import numpy as np
from scipy import optimize, special
from threadpoolctl import threadpool_limits

from jobs.feature_table.aggregations.arrays import Arrays, encode_sort_key, group_indices, take_rows
from jobs.feature_table.aggregations.priors import DEFAULT_PRIOR, GLOBAL_GROUP

# A `prior_by` group with fewer keys uses the global prior.
MIN_GROUP_KEYS = 20
# Bounds on a + b. The likelihood has no maximum if the counts are not overdispersed (it increases with a + b), or if
# every key's rate is 0 or 1 (it increases as a + b decreases).
_CONCENTRATION_BOUNDS = (0.01, 1e6)
# The limit on BLAS threads applies to the process. The fits hold the GIL, so running one at a time costs nothing.
_FIT_LOCK = threading.Lock()


def fit_beta(impressions: np.ndarray, clicks: np.ndarray, key_counts: np.ndarray) -> tuple[float, float]:
    """Fit a beta-binomial distribution to a histogram in which `key_counts[i]` keys have the i-th pair of totals.

    Returns the (a, b) that maximize sum(key_counts * [ln B(clicks + a, impressions - clicks + b) - ln B(a, b)]).
    """
    total_impressions, total_clicks = float(key_counts @ impressions), float(key_counts @ clicks)
    if not total_impressions:
        return DEFAULT_PRIOR
    if total_clicks in (0, total_impressions):
        # The maximum is at a rate of exactly 0 or 1, which no later observation could update.
        return total_clicks + 0.5, total_impressions - total_clicks + 0.5
    weights, non_clicks = key_counts / key_counts.sum(), impressions - clicks

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """`parameters` is (logit of the mean, log of the concentration a + b)."""
        mean, concentration = special.expit(parameters[0]), np.exp(parameters[1])
        a, b = mean * concentration, (1 - mean) * concentration
        log_likelihood = weights @ special.betaln(clicks + a, non_clicks + b) - special.betaln(a, b)
        common_term = special.digamma(concentration) - weights @ special.digamma(impressions + concentration)
        grad_a = weights @ special.digamma(clicks + a) - special.digamma(a) + common_term
        grad_b = weights @ special.digamma(non_clicks + b) - special.digamma(b) + common_term
        return -log_likelihood, -np.array([(grad_a - grad_b) * a * (1 - mean), grad_a * a + grad_b * b])

    initial_concentration = _estimate_concentration(impressions, clicks, key_counts)
    initial = [special.logit(total_clicks / total_impressions), np.log(initial_concentration)]
    bounds = [(-20, 20), tuple(np.log(_CONCENTRATION_BOUNDS))]
    result = optimize.minimize(
        compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-10
    )
    mean, concentration = special.expit(result.x[0]), np.exp(result.x[1])
    return float(mean * concentration), float((1 - mean) * concentration)


def _estimate_concentration(impressions: np.ndarray, clicks: np.ndarray, key_counts: np.ndarray) -> float:
    """Estimate a + b by the method of moments: Var(clicks) = n p (1 - p) (1 + (n - 1) / (a + b + 1))."""
    mean = (key_counts @ clicks) / (key_counts @ impressions)
    repeat_count = key_counts @ (impressions - 1)
    if not repeat_count:
        return sum(DEFAULT_PRIOR)
    overdispersion = key_counts @ ((clicks - impressions * mean) ** 2 / (impressions * mean * (1 - mean)) - 1)
    return float(np.clip(repeat_count / max(overdispersion, 1e-9) - 1, 1, 1e4))


def fit_priors(histogram_deltas: Arrays, days: np.ndarray) -> Arrays:
    """Fit a global prior for each of `days`, and one for each group with at least `MIN_GROUP_KEYS` keys on that day.

    `histogram_deltas` comes from `CumulativeCounts.compute_histogram_deltas`. Returns the columns group, day, a and b,
    sorted by the first two.
    """
    # L-BFGS-B calls LAPACK on tiny matrices, for which several threads take over twice as long as one.
    with _FIT_LOCK, threadpool_limits(1, "blas"):
        priors_by_group = {GLOBAL_GROUP: _fit_each_day(histogram_deltas, days, min_key_count=1)}
        for group, indices in group_indices(histogram_deltas["group"]) if "group" in histogram_deltas else ():
            if np.abs(histogram_deltas["key_count"][indices]).sum() >= MIN_GROUP_KEYS:
                priors_by_group[group] = _fit_each_day(take_rows(histogram_deltas, indices), days, MIN_GROUP_KEYS)
    fields = [("group", np.int64), ("day", np.int64), ("a", float), ("b", float)]
    records = np.array([(group, *prior) for group, priors in priors_by_group.items() for prior in priors], dtype=fields)
    records.sort(order=["group", "day"])
    return {name: np.ascontiguousarray(records[name]) for name, _ in fields}


def _fit_each_day(deltas: Arrays, days: np.ndarray, min_key_count: int) -> list[tuple[int, float, float]]:
    """Return (day, a, b) for each day on which the accumulated histogram has at least `min_key_count` keys."""
    bin_keys = encode_sort_key(deltas["impressions"], deltas["clicks"])
    _, first_indices, bin_indices = np.unique(bin_keys, return_index=True, return_inverse=True)
    impressions, clicks = (deltas[name][first_indices].astype(float) for name in ("impressions", "clicks"))
    indices_by_day = dict(group_indices(deltas["day"]))
    key_counts, priors, prior = np.zeros(len(first_indices)), [], None
    for day in days.tolist():
        if day in indices_by_day:
            indices = indices_by_day[day]
            key_counts += np.bincount(bin_indices[indices], deltas["key_count"][indices], len(key_counts))
            is_occupied, prior = key_counts > 0, None
            if key_counts.sum() >= min_key_count:
                prior = fit_beta(impressions[is_occupied], clicks[is_occupied], key_counts[is_occupied])
        if prior:
            priors.append((day, *prior))
    return priors
