import numpy as np
import pytest
from scipy.stats import ttest_rel

from ctr_models.training.regression import is_significantly_worse


@pytest.mark.parametrize("shift", [-0.01, 0, 0.001, 0.003, 0.01])
def test_decision_matches_a_paired_t_test(shift):
    rng = np.random.default_rng(0)
    baseline = rng.exponential(size=10_000)
    row_losses = baseline + rng.normal(shift, 0.1, len(baseline))
    assert is_significantly_worse(row_losses, baseline) == (ttest_rel(row_losses, baseline).statistic > 2)


@pytest.mark.parametrize("row_count", [0, 1, 99])
def test_too_few_rows_are_never_significant(row_count):
    assert not is_significantly_worse(np.ones(row_count), np.zeros(row_count))
