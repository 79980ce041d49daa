"""Times every command and every model on a small and a large generated Avito log."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks.measurement import Measurement, measure_clickmill, print_table_header, print_table_row
from ctr_models.bundle import read_bundle_info
from ctr_models.models import ALL_MODEL_NAMES
from jobs.feature_table.builder import build_features
from jobs.samples.avito import write_avito
from jobs.storage.store import Store
from jobs.training.runs import train_model
from schemas.loading import load_spec

_ONE_EPOCH = "train={epochs: 1, checks_per_epoch: 1, valid_rows: 10000}"


def _measure_each_command(row_count: int, directory: Path) -> Iterator[tuple[str, Measurement]]:
    data = directory / "data"
    store_options = ["avito", "--store", directory / "store", f"--set={_ONE_EPOCH}", "--set=model={name: deepfm}"]
    yield "--help", measure_clickmill("--help")
    yield "a spec error", measure_clickmill("run", *store_options, "--data", data, "--set=train.epoch=1", exit_status=2)
    yield "models", measure_clickmill("models")
    yield "sample", measure_clickmill("sample", "avito", data, "--rows", row_count)
    yield "init", measure_clickmill("init", data)
    yield "ingest", measure_clickmill("ingest", *store_options, "--data", data)
    yield "features", measure_clickmill("features", *store_options, "--data", data, "--through", "2015-05-19")
    first_row = pd.read_parquet(next((directory / "store/features").glob("*/2015-*/*.parquet"))).iloc[0]
    yield (
        "explain",
        measure_clickmill(
            "explain", *store_options, *(f"{key}={first_row[key]}" for key in ("SearchID", "AdID", "Position"))
        ),
    )
    for name in ("screen", "train", "evaluate"):
        yield name, measure_clickmill(name, *store_options)
    yield "compare (lr, fm)", measure_clickmill("compare", *store_options[:-1], "--model=lr", "--model=fm", "--seeds=1")
    yield "refresh (first)", measure_clickmill("refresh", *store_options, "--data", data, "--date", "2015-05-19")
    # A day of the small log has so few clicks that the AUC check can fail by chance, which would skip training.
    next_day_options = "--data", data, "--date", "2015-05-20", "--accept"
    yield "refresh (next day)", measure_clickmill("refresh", *store_options, *next_day_options)
    yield "status", measure_clickmill("status", *store_options)
    score_options = "--input", data / "testSearchStream.tsv", "--output", directory / "scores.csv"
    yield "score", measure_clickmill("score", *store_options, "--data", data, *score_options)


def measure_commands(options: Namespace) -> None:
    sizes, measurements = [20_000, round(2_000_000 * options.size)], []
    for row_count in sizes:
        with TemporaryDirectory(dir=options.directory) as directory:
            measurements.append(dict(_measure_each_command(row_count, Path(directory))))
    print_table_header("Commands, start-up included", "Command", *(f"{row_count:,} rows" for row_count in sizes))
    for name in measurements[0]:
        print_table_row(name, *(f"{values[name].seconds:.1f} s" for values in measurements))


def _measure_training_rates(row_count: int, directory: Path) -> Iterator[float]:
    write_avito(directory / "data", row_count)
    store = Store(str(directory / "store"))
    manifest = build_features(load_spec("avito"), str(directory / "data"), store)
    for name in ALL_MODEL_NAMES:
        info = read_bundle_info(train_model(load_spec("avito", [_ONE_EPOCH], name), store, manifest))
        yield info.train.rows / info.seconds


def measure_models(options: Namespace) -> None:
    sizes, rates = [20_000, round(400_000 * options.size)], []
    for row_count in sizes:
        with TemporaryDirectory(dir=options.directory) as directory:
            rates.append(list(_measure_training_rates(row_count, Path(directory))))
    print_table_header(
        "Training rows/s over one epoch, with its validation",
        "Model",
        *(f"{row_count:,}-row log" for row_count in sizes),
    )
    for name, *values in zip(ALL_MODEL_NAMES, *rates, strict=True):
        print_table_row(f"`{name}`", *(f"{rate:,.0f}" for rate in values))
