"""`python -m benchmarks.serving.latency EXPORT REQUESTS` prints the Ranker's latency and memory as JSON.

REQUESTS is a JSON list of (page, candidates). Each is sent once, so no lookup finds its rows in the CPU's cache.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import psutil

from clickmill import Ranker


def main(export_directory: str, requests_path: str) -> None:
    requests = json.loads(Path(requests_path).read_text())
    started = time.perf_counter()
    ranker = Ranker.load(export_directory)
    load_seconds, memory = time.perf_counter() - started, psutil.Process().memory_info()
    milliseconds = []
    for page, candidates in requests:
        started = time.perf_counter()
        ranker.score(page, candidates)
        milliseconds.append(1_000 * (time.perf_counter() - started))
    median, p99 = np.percentile(milliseconds, [50, 99])
    # `shared` is the resident part of mapped files, which the kernel can drop.
    print(json.dumps({"median": median, "p99": p99, "load": load_seconds, "memory": memory.rss - memory.shared}))


main(*sys.argv[1:])
