"""Training time alone, and while one busy process runs on each core."""

import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measurement import (
    CORES,
    Measurement,
    compute_median,
    measure_clickmill,
    print_table_header,
    print_table_row,
)


@contextmanager
def _occupy_cores() -> Iterator[None]:
    with ExitStack() as stack:
        for core in CORES:
            command = ["taskset", "--cpu-list", str(core), sys.executable, "-c", "while True: pass"]
            stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        yield


def _measure_training(store: Path, model: str) -> Measurement:
    shutil.rmtree(store / "models", ignore_errors=True)
    return measure_clickmill("train", "avito", "--store", store, "--model", model)


def measure_contention(options: Namespace) -> None:
    row_count = round(20_000 * options.size)
    with TemporaryDirectory(dir=options.directory) as directory:
        data, store = Path(directory, "data"), Path(directory, "store")
        measure_clickmill("sample", "avito", data, "--rows", row_count)
        measure_clickmill("features", "avito", "--data", data, "--store", store)
        print_table_header(f"`train` on a {row_count:,}-row log", "Model", "Alone", "With busy cores", "Ratio")
        for model in [options.only] if options.only else ["blend", "deepfm", "dcin-attention"]:
            alone, contended = [], []
            for _ in range(options.runs):
                alone.append(_measure_training(store, model))
                with _occupy_cores():
                    contended.append(_measure_training(store, model))
            seconds = [compute_median(runs).seconds for runs in (alone, contended)]
            print_table_row(f"`{model}`", *(f"{value:.1f} s" for value in seconds), f"{seconds[1] / seconds[0]:.1f}x")
