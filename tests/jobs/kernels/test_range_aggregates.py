import math

import numpy as np
import pytest

from jobs.kernels.range_aggregates import OPERATIONS, aggregate_windows, build_jumps


@pytest.mark.parametrize(("name", "function"), [("sum", math.fsum), ("min", min), ("max", max)])
def test_windows_of_long_histories_equal_a_direct_computation(name, function):
    rng, operation, windows = np.random.default_rng(0), OPERATIONS[name], np.array([1, 37, 900])
    keys, times = np.repeat([-5, 3, 8], [700, 1, 299]), np.arange(1_000)
    values = rng.choice([0.1, -0.3, 1e15, -1e15], 1_000)
    values[[50, 700]] = 1e300, np.inf
    columns = values, np.zeros(1_000), np.ones(1_000)
    spans, jumps = build_jumps(operation, keys, *columns)
    assert spans.max() == 511
    query_keys, cutoffs = rng.choice([-5, 0, 3, 8], 300), rng.integers(1_100, size=300)
    indices, results, counts = aggregate_windows(
        operation, windows, query_keys, cutoffs, keys, times, spans, *columns, *jumps
    )
    for query, (key, cutoff) in enumerate(zip(query_keys, cutoffs, strict=True)):
        selections = [values[(keys == key) & (times < cutoff) & (times >= cutoff - window)] for window in windows]
        assert (query in indices) == bool(len(selections[-1]))
        if query in indices:
            position = np.searchsorted(indices, query)
            assert counts[:, position].tolist() == list(map(len, selections))
            expected = [function(selection) if len(selection) else 0 for selection in selections]
            assert results[:, position].tolist() == pytest.approx(expected, rel=1e-12)
