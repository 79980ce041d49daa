"""Time from raw files to features, and to the best validation logloss of plain PySpark with FuxiCTR."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.features.agreement import find_differing_columns
from benchmarks.features.suite import get_avito_sample, measure_features
from benchmarks.measurement import (
    PEER_PYTHON,
    Measurement,
    compute_median,
    measure_clickmill,
    measure_command,
    print_table_header,
    print_table_row,
)
from ctr_models.bundle import read_bundle_info
from jobs.feature_table.catalog import load_manifest
from jobs.storage.store import Store
from schemas.loading import load_spec
from schemas.timing import to_epoch_day

_NEGATIVE_RATE = 0.1
_SETTINGS = ["model={name: deepfm}", f"train={{negative_rate: {_NEGATIVE_RATE}, batch_size: 1024}}"]
_SETTINGS += ["split={valid_from: 2015-05-16, test_from: 2015-05-18}"]


def _measure_feature_jobs(data: Path, directory: Path) -> dict[str, Measurement]:
    measurements = {
        "Clickmill": measure_features(data, directory / "store"),
        "Clickmill on Spark": measure_features(data, directory / "spark-store", "spark"),
        "plain PySpark": measure_command(
            sys.executable, "-m", "benchmarks.features.on_pyspark", data, directory / "plain"
        ),
        "DuckDB": measure_command(PEER_PYTHON, "-m", "benchmarks.features.on_duckdb", data, directory / "duck"),
    }
    for store, output in [("store", "plain"), ("store", "duck"), ("spark-store", "plain")]:
        manifest = load_manifest(load_spec("avito"), Store(str(directory / store)))
        if differing := find_differing_columns(manifest, str(directory / output), has_same_hashes=output == "plain"):
            raise SystemExit(f"The {output} job's table differs from that of {store} in {', '.join(differing)}.")
    return measurements


def _measure_training(directory: Path) -> list[list[float]]:
    """Return [seconds to reach the peer's best logloss, best logloss, AUC] for Clickmill and for the peer."""
    spec = load_spec("avito", _SETTINGS)
    peer_config = {
        "table": f"{directory}/plain/features",
        "kinds": {column.name: column.kind for column in spec.columns},
        "days": [to_epoch_day(spec.split.valid_from), to_epoch_day(spec.split.test_from)],
        "negative_rate": _NEGATIVE_RATE,
    }
    peer_run = measure_command(
        PEER_PYTHON, "-m", "benchmarks.training.peers.fuxi_fit", json.dumps(peer_config), directory
    )
    peer = json.loads((directory / "result.json").read_text())

    training = measure_clickmill(
        "train", "avito", "--store", directory / "store", "--json", *(f"--set={setting}" for setting in _SETTINGS)
    )
    info = read_bundle_info(training.json["bundle"])
    seconds_to_target = [validation.seconds for validation in info.curve if validation.valid_logloss <= peer["logloss"]]
    # Training after the target logloss was reached is subtracted from each system's time.
    clickmill_seconds = training.seconds - (info.seconds - seconds_to_target[0]) if seconds_to_target else float("inf")
    return [
        [clickmill_seconds, training.json["valid"]["logloss"], training.json["valid"]["auc"]],
        [peer_run.seconds - peer["seconds_after_best"], peer["logloss"], peer["auc"]],
    ]


def compare_with_peers(options: Namespace) -> None:
    data, feature_runs, training = get_avito_sample(options, 10_000_000), [], []
    for _ in range(options.runs):
        with TemporaryDirectory(dir=options.directory) as directory:
            feature_runs.append(_measure_feature_jobs(data, Path(directory)))
            training.append(_measure_training(Path(directory)))
    measurements = {name: compute_median([run[name] for run in feature_runs]) for name in feature_runs[0]}
    own_names = ["Clickmill", "Clickmill on Spark"]
    print_table_header(
        f"Features from raw files: {data.name}", "System", "Time, memory", *(f"Over {name}" for name in own_names)
    )
    for name, measurement in measurements.items():
        ratios = (f"{measurement.seconds / measurements[own_name].seconds:.2f}x" for own_name in own_names)
        print_table_row(name, measurement, *ratios)

    print_table_header(
        "To the peer's best logloss", "System", "Training", "Total", "Over Clickmill's", "Logloss", "AUC"
    )
    medians = np.median(training, 0)
    totals = medians[:, 0] + [measurements["Clickmill"].seconds, measurements["plain PySpark"].seconds]
    for name, total, (seconds, logloss, auc) in zip(("Clickmill", "PySpark + FuxiCTR"), totals, medians, strict=True):
        print_table_row(
            name, f"{seconds:.0f} s", f"{total:.0f} s", f"{total / totals[0]:.2f}x", f"{logloss:.5f}", f"{auc:.4f}"
        )
