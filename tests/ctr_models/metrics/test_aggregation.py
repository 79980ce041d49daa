import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctr_models.metrics import aggregation
from ctr_models.metrics.aggregation import ExternalAggregator

ROWS = st.tuples(st.integers(-2, 2), st.integers(0, 5), st.integers(1, 9))

# Runs in a subprocess, since tracemalloc does not see DuckDB's allocations.
PEAK_MEMORY_SCRIPT = """
import re, pathlib
import numpy as np
from ctr_models.metrics import aggregation

aggregation.MAX_BUFFERED_ROWS, aggregation.DUCKDB_MEMORY_LIMIT = 100_000, "48MB"
rng = np.random.default_rng(0)
for batch_count in (8, 80):
    aggregator = aggregation.ExternalAggregator("key")
    for _ in range(batch_count):
        aggregator.add_batch({"key": rng.random(50_000)} | {name: np.ones(50_000) for name in "abcdefg"})
    assert sum(batch["a"].sum() for batch in aggregator) == batch_count * 50_000
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@settings(deadline=None)
@given(st.lists(st.lists(ROWS, min_size=1)))
def test_sums_match_a_counter_after_every_batch(batches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(aggregation, "MAX_BUFFERED_ROWS", 8)
        aggregator, expected = ExternalAggregator("a", "b"), Counter()
        for rows in batches:
            aggregator.add_batch(dict(zip("abn", np.array(rows).T, strict=True)))
            for a, b, count in rows:
                expected[a, b] += count
            actual = [((a, b), count) for batch in aggregator for a, b, count in zip(*batch.values(), strict=True)]
            assert actual == sorted(expected.items())


def test_sums_keep_their_dtypes_and_can_be_read_twice(aggregation_mode):
    aggregator = ExternalAggregator("key")
    aggregator.add_batch({"key": np.tile([0.0, -0.0, 1e-300], 100), "count": np.ones(300, np.int16)})
    for _ in range(2):
        counts = np.concatenate([batch["count"] for batch in aggregator])
        assert (counts.tolist(), counts.dtype) == ([200, 100], np.int16)


def test_rows_that_fit_in_memory_do_not_need_duckdb(monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    aggregator = ExternalAggregator("key")
    aggregator.add_batch({"key": np.array([2, 1, 2]), "count": np.ones(3)})
    assert [batch["count"].tolist() for batch in aggregator] == [[1, 2]]


@pytest.mark.skipif(sys.platform != "linux", reason="Reads the peak memory from /proc.")
def test_peak_memory_does_not_grow_with_the_row_count(pytestconfig):
    output = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT], cwd=pytestconfig.rootpath)
    small_input_peak, large_input_peak = map(int, output.split())  # Also fails if DuckDB prints to stdout.
    assert large_input_peak < 1.5 * small_input_peak
