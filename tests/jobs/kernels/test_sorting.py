import numpy as np
import pytest

from jobs.kernels.sorting import compute_sort_order, rank_densely

LIMITS = np.iinfo(np.int64)
GENERATOR = np.random.default_rng(0)
KEYS = {
    "empty": np.zeros(0, np.int64),
    "narrow": GENERATOR.integers(-5, 5, 1000),
    "int8": GENERATOR.integers(-128, 128, 1000).astype(np.int8),
    "hashes": GENERATOR.choice(GENERATOR.integers(LIMITS.min, LIMITS.max, 300), 1000),
    "close values in the full range": np.r_[LIMITS.max, GENERATOR.integers(0, 50, 1000), LIMITS.min],
}


@pytest.mark.parametrize("keys", KEYS.values(), ids=KEYS)
def test_order_and_ranks_equal_numpy(keys):
    assert np.array_equal(compute_sort_order(keys), np.argsort(keys, kind="stable"))
    _, first_indices, ranks = np.unique(keys, return_index=True, return_inverse=True)
    assert [values.tolist() for values in rank_densely(keys)] == [ranks.tolist(), first_indices.tolist()]
