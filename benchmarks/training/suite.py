"""Training and scoring from stored rows. The systems run interleaved, each trial in its own process."""

import json
import sys
import time
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from benchmarks.measurement import (
    CORES,
    PEER_PYTHON,
    format_gigabytes,
    measure_command,
    print_table_header,
    print_table_row,
)
from benchmarks.training.clickmill_runner import fit_cached_encoder
from benchmarks.training.datasets import generate_dataset
from benchmarks.training.workloads import Trial
from ctr_models.common.device import uses_bf16
from schemas.training import TrainConfig

CLICKMILL = "Clickmill"
TABLE_ROWS = 4_000_000
# All systems run the same number of steps, so that their AUCs are comparable.
STEPS_AND_PEERS = {
    "deepfm": (40, ["FuxiCTR", "torch-rechub", "TorchRec"]),
    "dfin": (20, ["FuxiCTR"]),
    "dcin-attention": (24, ["plain PyTorch"]),
    "tafm": (60, ["plain PyTorch"]),
    "fdnn": (60, ["plain PyTorch"]),
}


def prepare_trial(options: Namespace, model: str, steps: int, **settings: object) -> Trial:
    test_rows = 200_000 if model == "deepfm" else 20_000
    trial = Trial(CLICKMILL, model, steps, test_rows, TABLE_ROWS, str(options.directory), **settings)
    generate_dataset(trial)
    fit_cached_encoder(trial)
    return trial


def _run_trial(trial: Trial) -> dict:
    python = sys.executable if trial.system == CLICKMILL else PEER_PYTHON
    with TemporaryDirectory(dir=trial.data) as directory:
        measure_command(
            python, "-m", "benchmarks.training.trial", json.dumps(asdict(trial)), directory, cores=trial.cores or CORES
        )
        return json.loads(Path(directory, "result.json").read_text())


def _run_interleaved(trials: list[Trial], runs: int) -> list[dict]:
    """Return one result for each trial, with the median rates of `runs` runs."""
    rounds = [[_run_trial(trial) for trial in trials] for _ in range(runs)]
    results = []
    for measured in zip(*rounds, strict=True):
        rates = {phase: median(run[phase]["rate"] for run in measured) for phase in ("training", "scoring")}
        results.append(measured[0] | {phase: measured[0][phase] | {"rate": rate} for phase, rate in rates.items()})
    return results


def _measure_peak_throughput(precision: str) -> float:
    """Return multiply-adds per second of a large matrix product on all cores."""
    matrix = torch.randn(2048, 2048, dtype=torch.bfloat16 if precision == "bf16" else torch.float32)
    best = float("inf")
    for _ in range(20):
        started = time.perf_counter()
        matrix @ matrix
        best = min(best, time.perf_counter() - started)
    return len(matrix) ** 3 / best


def _print_results(phase: str, trials: list[Trial], results: list[dict]) -> None:
    for trial, result in zip(trials, results, strict=True):
        measured, passes = (
            result[phase],
            3 if phase == "training" else 1,
        )  # The backward pass costs twice the forward pass.
        peak_fraction = (
            measured["rate"] * passes * trial.workload.multiply_adds / _measure_peak_throughput(measured["precision"])
        )
        figures = (
            f"{measured['rate']:,.0f}",
            f"{results[0][phase]['rate'] / measured['rate']:.2f}x",
            f"{peak_fraction:.0%}",
        )
        name = f"{trial.system}, {measured['precision']}" + f", {trial.workers} workers" * (trial.workers > 1)
        print_table_row(
            f"{trial.model}, {phase}", name, *figures, format_gigabytes(measured["memory"]), f"{result['auc']:.3f}"
        )


def _print_header(title: str) -> None:
    print_table_header(title, "Work", "System", "Rows/s", "First row over this", "Of peak", "Memory", "Test AUC")


def compare_with_peers(options: Namespace) -> None:
    _print_header("Training and scoring")
    for model, (steps, peers) in STEPS_AND_PEERS.items():
        if options.only in (None, model):
            clickmill_trial = prepare_trial(options, model, round(steps * options.size), cores=CORES, precision="auto")
            trials = [clickmill_trial, *(replace(clickmill_trial, system=peer, precision="fp32") for peer in peers)]
            if "TorchRec" in peers and uses_bf16(TrainConfig(), torch.device("cpu")):
                trials.append(replace(clickmill_trial, system="TorchRec", precision="bf16"))
            results = _run_interleaved(trials, options.runs)
            _print_results("training", trials, results)
            if model == "deepfm":
                _print_results("scoring", trials[:2], results[:2])


def compare_worker_counts(options: Namespace) -> None:
    _print_header("Two Horovod workers on two cores, and one on one")
    single_worker = prepare_trial(options, "deepfm", round(120 * options.size), cores=CORES[:1], precision="auto")
    trials = [replace(single_worker, workers=2, cores=CORES[:2]), single_worker]
    _print_results("training", trials, _run_interleaved(trials, options.runs))
