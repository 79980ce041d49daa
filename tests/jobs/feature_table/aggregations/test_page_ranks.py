import numpy as np
import pandas as pd

from jobs.feature_table.aggregations.page_ranks import compute_page_ranks
from jobs.feature_table.aggregations.pages import compute_page_ratios


def test_ranks_of_small_and_large_interleaved_pages_match_pandas():
    rng = np.random.default_rng(0)
    page_indices = rng.permutation(np.repeat(np.arange(6), [1, 2, 5, 256, 400, 2_000]))
    values = rng.choice([-1e300, -2.5, -0.0, 0.0, 1e-300, 0.3, 7.0, np.inf, np.nan, *rng.normal(size=50)], 2_664)
    expected = pd.Series(values).where(np.isfinite(values)).groupby(page_indices).rank(ascending=False)
    np.testing.assert_array_equal(compute_page_ranks(page_indices, values), expected)


def test_values_that_differ_by_rounding_tie():
    assert compute_page_ranks(np.zeros(3, np.int64), np.array([0.1 + 0.2, 0.3, 0.4])).tolist() == [2.5, 2.5, 1]


def test_equal_values_have_a_ratio_of_exactly_one():
    page_indices = np.repeat(np.arange(50), np.arange(1, 51))
    values = np.random.default_rng(0).normal(size=50)[page_indices]
    assert set(compute_page_ratios(page_indices, values)) == {1}
