import subprocess
import sys
from pathlib import Path

import pyarrow as pa

from jobs.engines.projection import evaluate_planned, plan_expression

CONCURRENT_PROGRAM = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np, pyarrow as pa

def get_settings():
    pool = pa.default_memory_pool().backend_name
    return dict(os.environ), np.geterr(), pa.cpu_count(), pool, sys.getrecursionlimit()

settings = get_settings()
from jobs.engines.projection import evaluate_planned, plan_expression
from jobs.kernels.ids import hash_composite_key
from jobs.kernels.tags import hash_tags
from jobs.kernels.text import compute_overlap, hash_words
assert "numba" not in sys.modules
planned = plan_expression(pa.schema({"text": pa.string()}), "int(substring(text, 6)) + 1", "features.value")

def run_kernels(number):
    texts = pa.array([f"Шина {number + row}" for row in range(200)])
    values, _ = evaluate_planned(planned, {"text": texts}, 200)
    overlap = compute_overlap(hash_words(values), hash_words(texts))
    return [values, overlap, hash_tags(texts, " ", 2), hash_composite_key([texts, values], 1)]

with ThreadPoolExecutor(8) as executor:
    results = list(executor.map(run_kernels, range(64)))
assert results == list(map(run_kernels, range(64)))
if not (process_id := os.fork()):
    os._exit(run_kernels(0) != results[0])
assert os.waitpid(process_id, 0)[1] == 0
assert get_settings() == settings
assert not {"pyspark", "delta", "deltalake", "mlflow"} & sys.modules.keys()
"""


def test_planned_expression_gives_values_and_failures_on_plain_columns():
    rows = pa.table({"Code": ["7", "x", None], "unused": [1, 2, 3]})
    planned = plan_expression(rows.schema, "int(code)", "features.code")
    assert (planned.column_names, planned.spark_reason) == (("Code",), None)
    for scope in (rows, {"Code": rows["Code"].chunk(0)}):
        values, failures = evaluate_planned(planned, scope, 3)
        assert values.to_pylist() == [7, None, None]
        assert failures.to_pylist() == [None, "`int(code)` cannot convert its input (x)", None]


def test_kernels_work_in_threads_and_after_a_fork_without_changing_settings():
    subprocess.run([sys.executable, "-c", CONCURRENT_PROGRAM], check=True, cwd=Path(__file__).parents[3], timeout=120)
