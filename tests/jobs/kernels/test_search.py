from bisect import bisect_right

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jobs.kernels.search import count_preceding, find_as_of

INTEGERS = st.integers(-3, 3) | st.integers(-(2**63), 2**63 - 1) | st.sampled_from([-(2**63), 2**63 - 1, 2**63 - 2])
PAIRS = st.lists(st.tuples(INTEGERS, INTEGERS), max_size=60)


def split_pairs(pairs):
    return np.array(pairs, np.int64).reshape(-1, 2).T


@given(PAIRS, PAIRS)
def test_search_matches_bisect(rows, queries):
    rows, queries = sorted(rows), queries + rows
    arguments = *split_pairs(rows), *split_pairs(queries)
    counts = [bisect_right(rows, query) for query in queries]
    assert count_preceding(*arguments).tolist() == counts
    pairs = zip(counts, queries, strict=True)
    assert find_as_of(*arguments).tolist() == [
        count - 1 if count and rows[count - 1][0] == key else -1 for count, (key, _) in pairs
    ]


def test_search_of_hashes_with_a_frequent_key_matches_numpy():
    hashes = np.random.default_rng(0).integers(-(2**63), 2**63, 100_000)
    keys = np.sort(np.append(hashes[:50_000], np.full(30_000, hashes[0])))
    expected = np.searchsorted(keys, hashes, side="right")
    np.testing.assert_array_equal(count_preceding(keys, keys, hashes, hashes), expected)
