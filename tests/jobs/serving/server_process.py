"""Loads the export in `sys.argv[1]`, checks it under threads and a fork, and prints the scores of one request."""

import gc
import logging
import multiprocessing
import os
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import torch
from threadpoolctl import threadpool_info


def get_settings():
    return {
        "environment": dict(os.environ),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist()),
        "blas": [library["num_threads"] for library in threadpool_info() if library["filepath"] in LIBRARY_PATHS],
        "arrow": (pa.cpu_count(), pa.default_memory_pool().backend_name),
        "numpy": (np.geterr(), np.random.get_state()[1].tolist()),
        "python": (random.getstate(), gc.get_threshold(), sys.getrecursionlimit(), signal.getsignal(signal.SIGTERM)),
        "logging": (logging.root.level, list(logging.root.handlers)),
    }


def score_request(index):
    page = {
        "view": 1,
        "viewer": ["ann", "a", None][index % 3],
        "at": "2024-03-01 09:00",
        "query": "red bike",
        "paid": 1,
    }
    candidates = {"ad": [7, 100, 101, 2**53 + 1] * (1 + 40 * index), "slot": [2, 0, 1, 3] * (1 + 40 * index)}
    return ranker.score(page, candidates).tolist()


LIBRARY_PATHS = {library["filepath"] for library in threadpool_info()}
os.environ.pop("KMP_DUPLICATE_LIB_OK")  # This script's import of threadpoolctl has set it.
settings = get_settings()

import clickmill  # noqa: E402

ranker = clickmill.Ranker.load(sys.argv[1])
indices = list(range(6))
expected = list(map(score_request, indices))
assert get_settings() == settings, [name for name, value in get_settings().items() if value != settings[name]]
assert not {"pyspark", "deltalake", "mlflow", "boto3"} & sys.modules.keys()
with ThreadPoolExecutor(4) as threads:
    assert list(threads.map(score_request, indices * 4)) == expected * 4
with multiprocessing.get_context("fork").Pool(2) as processes:
    assert processes.map(score_request, indices) == expected
print(*expected[0])
