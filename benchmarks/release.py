"""Compares this checkout's commands with those of the last release. Both run on the installed libraries."""

import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from benchmarks.measurement import (
    ROOT,
    Measurement,
    compute_median,
    measure_clickmill,
    measure_command,
    print_table_header,
    print_table_row,
)

_RELEASE_COMMIT = "3492bc0"
_SMALL_ROW_COUNT = 20_000


def _get_source_directories(options: Namespace) -> dict[str, Path]:
    """Return the source tree of each side. The release is extracted from git once."""
    release = options.directory / f"release-{_RELEASE_COMMIT}"
    if not release.exists():
        archive = options.directory / "release.zip"
        subprocess.run(["git", "archive", "--output", archive, _RELEASE_COMMIT], cwd=ROOT, check=True)
        shutil.unpack_archive(archive, release)
    return {"This checkout": ROOT, _RELEASE_COMMIT: release}


def _measure_in(source: Path, *arguments: object) -> Measurement:
    return measure_command(
        "env", "--chdir", source, f"PYTHONPATH={source}", sys.executable, "-m", "jobs.cli", *arguments
    )


def _print_ratio(name: str, runs_by_side: Mapping[str, Sequence[Measurement]]) -> None:
    current, release = (compute_median(runs) for runs in runs_by_side.values())
    print_table_row(name, current, release, f"{release.seconds / current.seconds:.1f}x")


def compare_commands(options: Namespace) -> None:
    """Time `features` on a new store, and `score` with a model that the same side has trained."""
    sources = _get_source_directories(options)
    with TemporaryDirectory(dir=options.directory) as directory:
        data = Path(directory, "data")
        measure_clickmill("sample", "avito", data, "--rows", _SMALL_ROW_COUNT)
        arguments = {side: ["avito", "--data", data, "--store", Path(directory, side)] for side in sources}
        score_options = ["--input", data / "testSearchStream.tsv", "--output", Path(directory, "scores.csv")]
        runs: dict[str, dict[str, list[Measurement]]] = {
            command: {side: [] for side in sources} for command in ("features", "score")
        }
        for _ in range(options.runs):
            for side, source in sources.items():
                shutil.rmtree(Path(directory, side), ignore_errors=True)
                runs["features"][side].append(_measure_in(source, "features", *arguments[side]))
        for side, source in sources.items():
            _measure_in(source, "train", "avito", "--store", Path(directory, side))
        for _ in range(options.runs):
            for side, source in sources.items():
                runs["score"][side].append(_measure_in(source, "score", *arguments[side], *score_options))
    print_table_header(f"Commands on {_SMALL_ROW_COUNT:,} rows, start-up included", "Command", *sources, "Ratio")
    for command, runs_by_side in runs.items():
        _print_ratio(f"`{command}`", runs_by_side)


def _write_common_spec(path: Path) -> Path:
    """Write the `kuairand` spec without outcomes, which the release lacks, and without contexts in the model."""
    spec = yaml.safe_load((ROOT / "schemas/builtin/kuairand.yaml").read_text())
    log, outcomes = spec["tables"]["log"], {*spec["impressions"].pop("outcomes"), "comment_stay_time"}
    for section in ("columns", "derive"):
        log[section] = {name: value for name, value in log[section].items() if name not in outcomes}
    spec["features"] = {name: feature for name, feature in spec["features"].items() if "mean" not in feature}
    spec["contexts"] = {"clicked": 20, "unclicked": 20, "fields": spec["contexts"]["fields"]}
    path.write_text(yaml.safe_dump(spec | {"model": {"contexts": []}, "train": {}}, sort_keys=False))
    return path


def compare_on_kuairand(options: Namespace) -> None:
    """Time `run` with the default model."""
    if not options.kuairand:
        raise SystemExit("Specify --kuairand.")
    sources = _get_source_directories(options)
    arguments = ["run", _write_common_spec(options.directory / "kuairand.yaml"), "--data", options.kuairand]
    runs_by_side: dict[str, list[Measurement]] = {side: [] for side in sources}
    for seed in range(options.runs):
        for side, source in sources.items():
            with TemporaryDirectory(dir=options.directory) as store:
                run = _measure_in(source, *arguments, "--store", store, f"--set=train.seed={seed}", "--json")
            runs_by_side[side].append(run)
    print_table_header("KuaiRand", "Command", *sources, "Ratio")
    _print_ratio("`run`", runs_by_side)
    print_table_header("KuaiRand, by seed", "Side", "Seed", "Time, memory", "Test AUC", "Logloss")
    for side, runs in runs_by_side.items():
        for seed, run in enumerate(runs):
            print_table_row(side, seed, run, *(f"{run.json['test'][name]:.5f}" for name in ("auc", "logloss")))
