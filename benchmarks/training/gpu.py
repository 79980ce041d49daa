"""Training on a GPU, from stored rows. It needs no peers, Spark or Horovod."""

import time
from argparse import Namespace
from dataclasses import replace
from statistics import median
from tempfile import TemporaryDirectory

import torch

from benchmarks.measurement import format_gigabytes, print_table_header, print_table_row
from benchmarks.training.clickmill_runner import ClickmillRunner
from benchmarks.training.suite import prepare_trial
from benchmarks.training.trial import compute_test_auc
from benchmarks.training.workloads import Trial

# The batch size is the default for a large log. A file holds half a million rows.
_BATCH_SIZE, _FILE_STEPS = 4096, 128
_FILES = {"deepfm": 48, "dcin-attention": 16}


def prepare_gpu_trial(options: Namespace, model: str) -> Trial:
    file_count = max(1, round(_FILES.get(model, 8) * options.size))
    return prepare_trial(options, model, _FILE_STEPS, precision="auto", batch_size=_BATCH_SIZE, file_count=file_count)


def run_gpu_trial(trial: Trial) -> dict:
    with TemporaryDirectory(dir=trial.data) as directory:
        torch.cuda.reset_peak_memory_stats()
        runner = ClickmillRunner(trial, directory)
        result = runner.train() | {"memory": torch.cuda.max_memory_reserved()}
        runner.prepare_to_score()
        return result | {"auc": compute_test_auc(trial, runner.score())}


def _measure_peak_throughput() -> float:
    """Return multiply-adds per second of a large bf16 matrix product."""
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    best = float("inf")
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return len(matrix) ** 3 / best


def measure_gpu_training(options: Namespace) -> None:
    """The first run also loads and compiles kernels, so it is reported separately from the median."""
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU.")
    columns = "Model", "Step", "Rows", "First run, rows/s", "Later runs, rows/s", "Of peak", "GPU memory", "Test AUC"
    print_table_header(f"Training on {torch.cuda.get_device_name()}", *columns)
    for model in [options.only] if options.only else _FILES:
        eager_trial = prepare_gpu_trial(options, model)
        for trial in (eager_trial, replace(eager_trial, graphs=True), replace(eager_trial, graphs=True, compiled=True)):
            first, *later = (run_gpu_trial(trial) for _ in range(1 + options.runs))
            rate = median(run["rate"] for run in later)
            peak_fraction = 3 * rate * trial.workload.multiply_adds / _measure_peak_throughput()
            figures = f"{first['rows']:,}", f"{first['rate']:,.0f}", f"{rate:,.0f}", f"{peak_fraction:.1%}"
            step = first["precision"] + ", graphs" * trial.graphs + ", compiled" * trial.compiled
            print_table_row(model, step, *figures, format_gigabytes(first["memory"]), f"{first['auc']:.3f}")
        torch.cuda.empty_cache()
