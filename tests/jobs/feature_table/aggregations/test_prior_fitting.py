import numpy as np
import pytest
from scipy import optimize, stats

from jobs.feature_table.aggregations.prior_fitting import fit_beta


def sample_histogram(a, b, key_count, seed):
    """Return the arguments of `fit_beta` for keys whose click rates follow Beta(a, b)."""
    rng = np.random.default_rng(seed)
    impressions = rng.zipf(1.4, key_count).clip(max=5_000)
    clicks = rng.binomial(impressions, rng.beta(a, b, key_count))
    bins, key_counts = np.unique(np.stack([impressions, clicks]), axis=1, return_counts=True)
    return *bins.astype(float), key_counts.astype(float)


@pytest.mark.parametrize("true_prior", [(2, 30), (0.6, 100), (8, 8)])
def test_fit_recovers_true_prior(true_prior):
    assert fit_beta(*sample_histogram(*true_prior, key_count=100_000, seed=0)) == pytest.approx(true_prior, rel=0.05)


def test_fit_maximizes_scipy_betabinom_likelihood():
    impressions, clicks, key_counts = sample_histogram(2, 30, key_count=500, seed=1)

    def compute_loss(log_prior):
        return -key_counts @ stats.betabinom.logpmf(clicks, impressions, *np.exp(log_prior))

    expected = np.exp(optimize.minimize(compute_loss, [0, 0], method="Nelder-Mead", tol=1e-9).x)
    assert fit_beta(impressions, clicks, key_counts) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("impressions", "clicks"), [([5, 9], [0, 0]), ([5, 9], [5, 9]), ([1, 1], [0, 1])])
def test_degenerate_history_gives_proper_prior(impressions, clicks):
    a, b = fit_beta(np.array(impressions, float), np.array(clicks, float), np.ones(2))
    assert 0.01 < a / (a + b) < 0.99
