"""Loads and scores bundles from threads and forked children, and prints what it observed as JSON.

Arguments: a Parquet file of rows, a Parquet file of items, and the bundles' directories.
"""

import gc
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

# On their first import, these libraries add warnings filters for their own warnings.
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse  # noqa: F401
import torch
from numba.core.dispatcher import Dispatcher


def get_settings():
    return {
        "torch threads": (torch.get_num_threads(), torch.get_num_interop_threads(), torch.__config__.parallel_info()),
        "grad mode": torch.is_grad_enabled(),
        "default dtype": (torch.get_default_dtype(), torch.get_default_device()),
        "flush denormal": (torch.tensor(1e-40) * 2).item(),
        "torch RNG": torch.get_rng_state().tolist(),
        "NumPy RNG": np.random.get_state()[1].tolist() + list(np.random.get_state()[2:]),
        "NumPy errors": np.geterr(),
        "Python RNG": random.getstate(),
        "environment": dict(os.environ),
        "Arrow": (pa.cpu_count(), pa.io_thread_count(), pa.default_memory_pool().backend_name),
        "warnings": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "signals": [signal.getsignal(number) for number in sorted(signal.valid_signals())],
        "hidden modules": [name for name, module in sys.modules.items() if module is None],
    }


def list_threads():
    return set(os.listdir("/proc/self/task"))


def list_compiled_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith("ctr_models.")]
    kernels = [value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)]
    return {f"{kernel.__name__}{signature}" for kernel in kernels for signature in kernel.signatures}


def run_in_child(function):
    """Return the exit code of `function` in a forked child, which is None if it deadlocks."""
    child = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    child.start()
    child.join(timeout=120)
    return child.exitcode


def main(rows_file, items_file, *bundles):
    rows, items = pq.read_table(rows_file).slice(0, 20), pq.read_table(items_file)
    many_rows = rows.take(np.arange(257) % len(rows))
    torch.set_num_threads(3)
    initial_settings, initial_threads, report = get_settings(), list_threads(), {}

    from ctr_models.bundle import load_bundle

    single_threaded_scorers = [load_bundle(bundle, single_threaded=True) for bundle in bundles]
    compiled_kernels = list_compiled_kernels()
    scorers = [load_bundle(bundle) for bundle in bundles]
    expected = [scorer.score(rows, items) for scorer in scorers]
    for scorer in single_threaded_scorers:
        scorer.score(many_rows, items)
    report["kernels compiled after loading"] = sorted(list_compiled_kernels() - compiled_kernels)
    report["started threads"] = len(list_threads() - initial_threads)

    def check_scores(index, should_load):
        scorer = load_bundle(bundles[index]) if should_load else scorers[index]
        np.testing.assert_array_equal(scorer.score(rows, items), expected[index])

    def sample_shared_settings():
        """A new thread starts with the process-wide thread count."""
        observed.add((torch.get_num_threads(), torch.get_rng_state().tolist() == initial_settings["torch RNG"]))

    observed = set()
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(check_scores, index, call == 0) for index in range(len(bundles)) for call in range(5)]
        for future in futures:
            (observer := threading.Thread(target=sample_shared_settings)).start()
            observer.join()
            future.result()
    report["observed by other threads"] = sorted(observed)

    def check_child():
        for index, scorer in enumerate(scorers):
            check_scores(index, should_load=index % 5 == 0)
            np.testing.assert_allclose(scorer.score(many_rows, items)[:20], expected[index], atol=1e-5)

    torch.ones(1_000_000).sum()  # It starts the OpenMP team, whose threads a forked child lacks.
    report["child's exit code"] = run_in_child(check_child)
    report["changed settings"] = [name for name, value in get_settings().items() if value != initial_settings[name]]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
