import numpy as np
import pytest
from sklearn import metrics

from ctr_models.metrics.functional import compute_auc, compute_logloss


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("decimals", [1, 8])
def test_auc_and_logloss_match_scikit_learn_with_and_without_ties(decimals, is_weighted):
    rng = np.random.default_rng(0)
    scores = rng.uniform(0.06, 0.94, 3000).round(decimals)
    labels = rng.random(3000) < scores
    weights = rng.exponential(1e-4, 3000) * (rng.random(3000) < 0.9) if is_weighted else None
    for compute, reference in [(compute_auc, metrics.roc_auc_score), (compute_logloss, metrics.log_loss)]:
        expected = reference(labels, scores, sample_weight=weights)
        assert compute(labels, scores, weights) == pytest.approx(expected, abs=1e-12)


def test_metrics_are_undefined_if_all_weights_are_zero():
    labels, scores, weights = np.array([0, 1]), np.array([0.2, 0.6]), np.zeros(2)
    assert compute_auc(labels, scores, weights) is None
    assert np.isnan(compute_logloss(labels, scores, weights))


@pytest.mark.parametrize(
    ("labels", "scores"), [([], []), ([0, 0], [0.1, 0.2]), ([1], [0.5]), ([0, 1, 1], [0.1, np.nan, 0.3])]
)
def test_auc_is_undefined_without_both_classes_or_with_nan(labels, scores):
    assert compute_auc(np.array(labels), np.array(scores)) is None


def test_logloss_is_finite_for_scores_of_zero_and_one():
    assert compute_logloss(np.array([0, 1]), np.array([1, 0], np.float32)) == pytest.approx(15 * np.log(10))
