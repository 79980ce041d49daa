import numpy as np
import pyarrow as pa
from scipy import stats

from jobs.analysis.sampling import sample_rows


def test_sample_is_capped_and_uniform():
    sample, row_count = sample_rows((pa.table({"id": ids}) for ids in np.split(np.arange(50_000), 100)), 1000)
    assert (len(set(sample["id"].to_pylist())), row_count) == (1000, 50_000)
    assert stats.kstest(sample["id"].to_numpy() / row_count, "uniform").pvalue > 0.01
