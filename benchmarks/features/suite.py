"""The feature job on generated Avito tables: day by day, and with a skewed user."""

import os
import shutil
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.measurement import Measurement, compute_median, measure_clickmill, print_table_header, print_table_row
from jobs.samples.avito import write_avito

REAL_CTR = 0.006


def get_avito_sample(options: Namespace, row_count: int, **settings: object) -> Path:
    """Return the directory of a cached generated sample, which has the real log's CTR."""
    row_count = round(row_count * options.size)
    directory = options.directory / "-".join(["avito", str(row_count), *settings])
    if not (marker := directory / ".done").exists():
        write_avito(directory, row_count, ctr=REAL_CTR, **settings)
        marker.touch()
    return directory


def measure_features(data: Path, store: Path, engine: str = "embedded") -> Measurement:
    return measure_clickmill("features", "avito", "--data", data, "--store", store, "--engine", engine, "--json")


def _measure_one_day(data: Path, store: Path) -> tuple[Measurement, int, int]:
    """Return the measurement, the bytes of the files opened (by access time), and the bytes of new files."""
    before = {path: path.stat() for directory in (data, store) for path in directory.rglob("*") if path.is_file()}
    for path, stat in before.items():
        os.utime(path, ns=(0, stat.st_mtime_ns))
    measurement = measure_features(data, store)
    opened_bytes = sum(stat.st_size for path, stat in before.items() if path.exists() and path.stat().st_atime)
    if not opened_bytes:
        raise SystemExit(f"{store} keeps no access times. Specify another --directory.")
    return (
        measurement,
        opened_bytes,
        sum(path.stat().st_size for path in store.rglob("*") if path.is_file() and path not in before),
    )


def measure_increments(options: Namespace) -> None:
    source = get_avito_sample(options, 10_000_000, days=24, daily=True)
    days = sorted(path.stem[-10:] for path in source.glob("trainSearchStream-*"))
    print_table_header(f"One more day: {source.name}", "Day", "Time, memory", "Files read", "Written")
    with TemporaryDirectory(dir=options.directory) as directory:
        data, store = Path(directory, "data"), Path(directory, "store")
        data.mkdir()
        # Day 24 then reads a snapshot and the six days after it, which is the most that any day does.
        for day_number in (3, 4, 17, 23, 24):
            for path in source.glob("*.tsv"):
                if not (data / path.name).exists() and (
                    "-" not in path.stem or path.stem[-10:] <= days[day_number - 1]
                ):
                    os.link(path, data / path.name)
            if day_number not in (4, 24):
                measure_features(data, store)
                continue
            saved, runs = shutil.copytree(store, Path(directory, f"before-{day_number}")), []
            for _ in range(options.runs):
                shutil.rmtree(store)
                runs.append(_measure_one_day(data, shutil.copytree(saved, store)))
            print_table_row(
                day_number,
                compute_median([measurement for measurement, *_ in runs]),
                *(f"{size / 1e6:.0f} MB" for size in runs[0][1:]),
            )


def _write_skewed_sample(source: Path, data: Path) -> Path:
    shutil.copytree(source, data)
    lines = pd.Series((source / "SearchInfo.tsv").read_bytes().splitlines(keepends=True))
    user_index = lines[0].split(b"\t").index(b"UserID")
    user = lines[1].split(b"\t")[user_index]

    def replace_user(line: bytes) -> bytes:
        cells = line.split(b"\t")
        return b"\t".join([*cells[:user_index], user, *cells[user_index + 1 :]])

    line_indices = np.arange(1, len(lines), 10)
    lines[line_indices] = lines[line_indices].map(replace_user)
    (data / "SearchInfo.tsv").write_bytes(b"".join(lines))
    return data


def measure_skew(options: Namespace) -> None:
    uniform = get_avito_sample(options, 4_000_000)
    with TemporaryDirectory(dir=options.directory) as directory:
        logs = {"As generated": uniform, "One user has a tenth": _write_skewed_sample(uniform, Path(directory, "data"))}
        rounds = [
            [measure_features(data, Path(directory, f"{name}-{run}")) for name, data in logs.items()]
            for run in range(options.runs)
        ]
    print_table_header(f"Skewed user: {uniform.name}", "Log", "Time, memory")
    for name, runs in zip(logs, zip(*rounds, strict=True), strict=True):
        print_table_row(name, compute_median(runs))
