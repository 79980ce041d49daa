import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from jobs.samples.generation import LogitHistogram, permute_ids


def test_oracle_auc_matches_the_auc_of_the_true_logits():
    rng = np.random.default_rng(0)
    logits = rng.normal(-3, 2, 20_000)
    labels = rng.random(20_000) < expit(logits)
    histogram = LogitHistogram()
    for indices in np.array_split(np.arange(20_000), 3):
        histogram.add_batch(logits[indices], labels[indices])
    assert histogram.summarize("", 20_000).ceiling_auc == pytest.approx(roc_auc_score(labels, logits), abs=1e-5)


def test_oracle_auc_is_undefined_with_one_class():
    histogram = LogitHistogram()
    histogram.add_batch(np.array([0.0, 1.0]), np.array([False, False]))
    assert histogram.summarize("", 2).ceiling_auc is None


def test_permuted_ids_stay_distinct():
    assert len(np.unique(permute_ids(np.arange(500_000), 12345))) == 500_000
