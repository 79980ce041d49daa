"""The Ranker's latency on one core, and its agreement with `clickmill score` on real rows."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.features.suite import get_avito_sample
from benchmarks.measurement import (
    CORES,
    format_gigabytes,
    measure_clickmill,
    measure_command,
    print_table_header,
    print_table_row,
)
from clickmill import Ranker
from jobs.serving.export_record import load_export_record
from jobs.serving.mapped_tables import MappedTable

_REQUEST_COUNT, _CANDIDATE_COUNT = 1_000, 200
# These give the default model about 100,000 and 10M rows of state.
_AVITO_ROW_COUNTS = (180_000, 18_000_000)
_SHORT_TRAINING = "--set=train={epochs: 1, negative_rate: 0.1, checks_per_epoch: 1, valid_rows: 100000}"
_KUAIRAND_LAST_DAY = date(2022, 4, 27)


def _make_avito_requests(data: Path) -> Iterator[tuple[dict, dict]]:
    """The next day's searches, each with ads that are drawn uniformly from the catalogue."""
    random = np.random.default_rng(0)
    searches = pd.read_csv(data / "SearchInfo.tsv", sep="\t")
    searches = searches[searches["SearchID"].isin(pd.read_csv(data / "testSearchStream.tsv", sep="\t")["SearchID"])]
    ad_ids = pd.read_csv(data / "AdsInfo.tsv", sep="\t", usecols=["AdID"], quoting=3)["AdID"].to_numpy()
    for page in searches.sample(_REQUEST_COUNT, replace=True, random_state=random).to_dict("records"):
        candidates = {"AdID": random.choice(ad_ids, _CANDIDATE_COUNT), "HistCTR": random.beta(1, 99, _CANDIDATE_COUNT)}
        candidates["Position"] = np.arange(_CANDIDATE_COUNT) % 8 + 1
        yield page | {"ObjectType": 3}, {name: values.tolist() for name, values in candidates.items()}


def _make_kuairand_requests(rows: pd.DataFrame) -> Iterator[tuple[dict, dict]]:
    random, videos = np.random.default_rng(0), rows[["video_id", "duration_ms"]].drop_duplicates()
    for page in rows[["user_id", "time_ms", "tab"]].sample(_REQUEST_COUNT, random_state=random).to_dict("records"):
        yield page, videos.sample(_CANDIDATE_COUNT, random_state=random).to_dict("list")


def _count_state_rows(export: Path) -> int:
    record = load_export_record(str(export))
    names = [name for name in record.tables if not name.startswith("_") or name.startswith("_context_")]
    tables = (MappedTable(f"{export}/{record.generation}", record.tables[name]) for name in names)
    return sum(len(next(iter(table.columns.values()))) for table in tables)


def _print_latencies(options: Namespace, exports: dict[str, tuple[Path, Path]]) -> None:
    """`exports` has the directory and the request file of each row. The rows' runs are interleaved."""
    command = [sys.executable, "-m", "benchmarks.serving.latency"]
    runs = [
        [measure_command(*command, *paths, cores=CORES[-1:]).json for paths in exports.values()]
        for _ in range(options.runs)
    ]
    columns = "", "State rows", "Export", "Median", "p99", "Load", "Memory after loading"
    print_table_header(f"{_CANDIDATE_COUNT} candidates on one core", *columns)
    for (name, (export, _)), results in zip(exports.items(), zip(*runs, strict=True), strict=True):
        result = {key: median(run[key] for run in results) for key in results[0]}
        size = format_gigabytes(sum(path.stat().st_size for path in export.rglob("*")))
        times = f"{result['median']:.1f} ms", f"{result['p99']:.1f} ms", f"{result['load']:.1f} s"
        print_table_row(name, f"{_count_state_rows(export):,}", size, *times, f"{result['memory'] / 1e6:.0f} MB")


def measure_avito_latency(options: Namespace) -> None:
    """Each model is trained on the large log and exported with both stores, so only the state differs."""
    logs = [get_avito_sample(options, row_count) for row_count in _AVITO_ROW_COUNTS]
    with TemporaryDirectory(dir=options.directory) as directory:
        stores, exports = [Path(directory, data.name) for data in logs], {}
        for data, store in zip(logs, stores, strict=True):
            measure_clickmill("features", "avito", "--data", data, "--store", store)
            store.with_suffix(".json").write_text(json.dumps(list(_make_avito_requests(data))))
        for model in [options.only] if options.only else ["blend", "dcin-attention"]:
            arguments = ["avito", "--store", stores[-1], "--model", model, _SHORT_TRAINING, "--json"]
            bundle = measure_clickmill("train", *arguments).json["bundle"]
            for store in stores:
                export = Path(f"{store}-{model}")
                measurement = measure_clickmill(
                    "export", "avito", "--store", store, "--bundle", bundle, "--output", export
                )
                print(f"Exporting {model} from {store.name}: {measurement}")
                exports[f"{model}, {store.name}"] = export, store.with_suffix(".json")
        _print_latencies(options, exports)


def measure_kuairand_serving(options: Namespace) -> None:
    """The store ends before the last day, whose rows are the requests. The models train on the first 5% of the rows."""
    if not options.kuairand:
        raise SystemExit("Specify --kuairand DIR.")
    with TemporaryDirectory(dir=options.directory) as temporary_directory:
        directory, exports = Path(temporary_directory), {}
        rows = pd.concat(map(pd.read_csv, sorted(options.kuairand.glob("log_standard_*"))))
        rows = rows[pd.to_datetime(rows["time_ms"], unit="ms").dt.date == _KUAIRAND_LAST_DAY + timedelta(days=1)]
        rows.to_csv(directory / "input.csv", index=False)
        (directory / "requests.json").write_text(json.dumps(list(_make_kuairand_requests(rows))))
        print_table_header("The Ranker against `clickmill score` on KuaiRand", "Model", "Rows", "Largest difference")
        for model in [options.only] if options.only else ["blend", "dcin-attention", "tafm"]:
            arguments = ["kuairand", "--store", directory / "store", f"--set=model={{name: {model}}}"]
            arguments += ["--set=split={fractions: [0.05, 0.01, 0.94]}", "--set=train.epochs=1"]
            arguments += ["--set=features.tag_words={text: tag}"] if model == "tafm" else []  # TAFM needs a text.
            measure_clickmill("features", *arguments, "--data", options.kuairand, "--through", _KUAIRAND_LAST_DAY)
            measure_clickmill("train", *arguments)
            measure_clickmill("export", *arguments, "--output", directory / model)
            paths = "--input", directory / "input.csv", "--output", directory / "scores.parquet"
            measure_clickmill("score", *arguments, "--data", options.kuairand, *paths)
            expected = pd.read_parquet(directory / "scores.parquet").sort_values("row")["score"].to_numpy()
            difference = np.abs(Ranker.load(directory / model).score_pages(rows) - expected).max()
            print_table_row(model, f"{len(rows):,}", f"{difference:.1g}")
            exports[model] = directory / model, directory / "requests.json"
        _print_latencies(options, exports)
