"""`python -m benchmarks SUITE...` prints Markdown tables. docs/benchmarks.md gives the methods."""

import argparse
from pathlib import Path
from pkgutil import resolve_name

from benchmarks.measurement import ROOT, describe_hardware

SUITES = {
    "training": "training.suite:compare_with_peers",
    "workers": "training.suite:compare_worker_counts",
    "contention": "contention:measure_contention",
    "gpu": "training.gpu:measure_gpu_training",
    "end-to-end": "end_to_end:compare_with_peers",
    "release": "release:compare_commands",
    "release-kuairand": "release:compare_on_kuairand",
    "increments": "features.suite:measure_increments",
    "skew": "features.suite:measure_skew",
    "scale": "scale:measure_scaling",
    "serving": "serving.suite:measure_avito_latency",
    "serving-kuairand": "serving.suite:measure_kuairand_serving",
    "commands": "commands:measure_commands",
    "models": "commands:measure_models",
    "quality": "quality:compare_on_real_clicks",
    "papers": "quality:check_paper_claims",
    "replay": "replay:replay_days",
    "leaks": "quality:check_label_leakage",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--runs", type=int, default=3, help="The number of runs for each median.")
    parser.add_argument("--size", type=float, default=1.0, help="Multiplies the number of rows.")
    parser.add_argument("--only", help="For training, contention, gpu and serving: one model.")
    parser.add_argument("--directory", type=lambda path: Path(path).resolve(), default=ROOT / ".cache/benchmarks")
    parser.add_argument("--criteo", type=lambda path: Path(path).resolve(), help="A directory with Criteo's train.txt.")
    parser.add_argument("--kuairand", type=lambda path: Path(path).resolve(), help="KuaiRand-Pure's data directory.")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    print(describe_hardware())
    for suite in options.suites:
        resolve_name(f"benchmarks.{SUITES[suite]}")(options)


main()
