"""KuaiRand's days as daily deliveries, with late rows and retention at the source, against one full build."""

import json
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable

from benchmarks.measurement import measure_clickmill, print_table_header, print_table_row

_FIRST_REFRESH = date(2022, 4, 12)
_LATE_FRACTION = 0.01
_RETENTION_DAYS = 3
_MODEL = ("--model", "deepfm", "--set", "train.epochs=1")


def _split_log(source: Path) -> dict[date, pd.DataFrame]:
    """The rows that arrive on each day. The late rows of the last day arrive with it."""
    impressions = pd.concat(map(pd.read_csv, sorted(source.glob("log_standard_*"))), ignore_index=True)
    days = pd.to_datetime(impressions["time_ms"], unit="ms").dt.floor("D")
    is_late = np.random.default_rng(0).random(len(impressions)) < _LATE_FRACTION
    arrivals = (days + pd.to_timedelta(is_late.astype(int), "D")).clip(upper=days.max())
    return dict(list(impressions.groupby(arrivals.dt.date)))


def _run_refresh(data: Path, store: Path, day: date, *options: str) -> subprocess.CompletedProcess[str]:
    program = Path(sys.executable).with_name("clickmill")
    arguments = ["--data", str(data), "--store", str(store), "--date", str(day), "--json", *_MODEL, *options]
    return subprocess.run([program, "refresh", "kuairand", *arguments], capture_output=True, text=True)


def _read_features(data: Path, store: Path) -> pa.Table:
    table_path = measure_clickmill("features", "kuairand", "--data", data, "--store", store, "--json").json["table"]
    return pa.concat_tables(pq.ParquetFile(uri).read() for uri in DeltaTable(table_path).file_uris()).sort_by("row")


def _find_differing_columns(actual: pa.Table, expected: pa.Table) -> list[str]:
    def is_same(name: str) -> bool:
        if pa.types.is_floating(expected[name].type):
            return np.allclose(actual[name].to_numpy(), expected[name].to_numpy(), rtol=1e-6, atol=0, equal_nan=True)
        return actual[name].equals(expected[name])

    return [name for name in expected.column_names if len(actual) != len(expected) or not is_same(name)]


def replay_days(options: Namespace) -> None:
    if not options.kuairand:
        raise SystemExit("Specify --kuairand DIR.")
    print_table_header("Daily refreshes on KuaiRand", "Day", "Rows delivered", "Seconds", "Accepted after", "Result")
    with TemporaryDirectory(dir=options.directory) as directory:
        data, archive, store = (Path(directory, name) for name in ("data", "archive", "store"))
        for target in (data, archive):
            shutil.copytree(options.kuairand, target, ignore=shutil.ignore_patterns("log_*"))
            target.chmod(0o755)
        for day, rows in _split_log(options.kuairand).items():
            rows.to_csv(archive / f"log_standard_{day}.csv", index=False)
            shutil.copy(archive / f"log_standard_{day}.csv", data)
            if day < _FIRST_REFRESH:
                continue
            started, failure = time.perf_counter(), ""
            result = _run_refresh(data, store, day)
            if result.returncode == 2 and "is quarantined" in result.stdout:
                failure = json.loads(result.stdout)["reason"]
                result = _run_refresh(data, store, day, "--accept")
            if result.returncode:
                raise SystemExit(f"The refresh of {day} exited with {result.returncode}:\n{result.stderr[-4000:]}")
            seconds = f"{time.perf_counter() - started:.0f}"
            print_table_row(day, f"{len(rows):,}", seconds, failure, json.loads(result.stdout)["reason"])
            for path in data.glob("log_standard_*.csv"):
                if path.name <= f"log_standard_{day - timedelta(days=_RETENTION_DAYS)}.csv":
                    path.unlink()
        quarantined = measure_clickmill("status", "kuairand", "--store", store, "--json").json["quarantined"]
        replayed, rebuilt = _read_features(data, store), _read_features(archive, Path(directory, "full"))
        print(f"\nStill quarantined: {list(quarantined)}. Rows: {len(replayed):,}; a full build has {len(rebuilt):,}.")
        print(f"Columns that differ: {_find_differing_columns(replayed, rebuilt)} of {rebuilt.num_columns}.")
