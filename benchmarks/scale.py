"""How each step's time and memory scale with the row count."""

import sys
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.features.suite import get_avito_sample
from benchmarks.measurement import (
    Measurement,
    format_gigabytes,
    measure_clickmill,
    measure_command,
    print_table_header,
    print_table_row,
)

_SETTINGS = ["model={name: deepfm}", "train={epochs: 1, checks_per_epoch: 1, negative_rate: 0.1, batch_size: 1024}"]
_SETTINGS += ["split={fractions: [0.8, 0.1, 0.1]}"]
_OVERHEAD_LABEL = "Trainer memory excluding embedding tables"
_REPEAT_COUNT = 4


def _get_total_bytes(directory: Path, pattern: str = "*") -> int:
    return sum(path.stat().st_size for path in directory.rglob(pattern) if path.is_file())


def _get_memory_overhead(training: Measurement, bundle: str) -> int:
    return training.peak_memory - _get_total_bytes(Path(bundle), "*.safetensors")


def _measure_steps(data: Path, store: str) -> tuple[dict[str, Measurement], dict[str, int]]:
    common = ["avito", "--store", store, "--json", *(f"--set={line}" for line in _SETTINGS)]
    measurements = {step: measure_clickmill(step, *common, "--data", data) for step in ("ingest", "features")}
    measurements |= {step: measure_clickmill(step, *common) for step in ("train", "evaluate")}
    overhead = _get_memory_overhead(measurements["train"], measurements["train"].json["bundle"])
    return measurements, {
        "Raw files": _get_total_bytes(data),
        "Store": _get_total_bytes(Path(store)),
        _OVERHEAD_LABEL: overhead,
    }


def measure_scaling(options: Namespace) -> None:
    logs = [get_avito_sample(options, row_count) for row_count in (3_000_000, 30_000_000)]
    with TemporaryDirectory(dir=options.directory) as directory:
        (small, small_sizes), (large, large_sizes) = (_measure_steps(data, f"{directory}/{data.name}") for data in logs)
        print_table_header("Ten times the rows", "", *(data.name for data in logs), "Growth")
        for step, measurement in small.items():
            print_table_row(f"`{step}`", measurement, large[step], f"{large[step].seconds / measurement.seconds:.1f}x")
        for name, size in small_sizes.items():
            print_table_row(
                name, format_gigabytes(size), format_gigabytes(large_sizes[name]), f"{large_sizes[name] / size:.1f}x"
            )
        print_table_header(
            "Training with each file of the larger table listed several times", "Times", "Time, memory", _OVERHEAD_LABEL
        )
        repeated = measure_command(
            sys.executable, "-m", "benchmarks.repeated_table", f"{directory}/{logs[1].name}", _REPEAT_COUNT, *_SETTINGS
        )
        print_table_row(
            _REPEAT_COUNT, repeated, format_gigabytes(_get_memory_overhead(repeated, repeated.output.strip()))
        )
