"""Measures the wall time and memory of commands, and prints Markdown tables."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil

from ctr_models.common.resources import get_total_memory

ROOT = Path(__file__).parents[1]
PEER_PYTHON = ROOT / ".cache/peers/bin/python"
CORES = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_memory: int  # Summed RSS of the process tree, in bytes.
    output: str = ""

    @property
    def json(self) -> dict:
        return json.loads(self.output)

    def __str__(self) -> str:
        return f"{self.seconds:,.1f} s, {format_gigabytes(self.peak_memory)}"


def format_gigabytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:.1f} GB"


def _get_resident_bytes(parent: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.Error):
                total += process.memory_info().rss
    return total


def measure_command(*command: object, cores: Sequence[int] = CORES, exit_status: int = 0) -> Measurement:
    """Run `command` on `cores`, start-up included. It must exit with `exit_status`."""
    arguments, peak_memory = ["taskset", "--cpu-list", ",".join(map(str, cores)), *map(str, command)], 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        with subprocess.Popen(arguments, stdout=output, stderr=errors, cwd=ROOT) as process:
            parent, last_sample_time = psutil.Process(process.pid), started
            while process.poll() is None:
                time.sleep(0.01)
                if time.perf_counter() - last_sample_time > 0.5:
                    peak_memory, last_sample_time = max(peak_memory, _get_resident_bytes(parent)), time.perf_counter()
        seconds = time.perf_counter() - started
        errors.seek(0)
        output.seek(0)
        if process.returncode != exit_status:
            raise SystemExit(f"{' '.join(arguments)} exited with status {process.returncode}:\n{errors.read()[-4000:]}")
        return Measurement(seconds, peak_memory, output.read())


def measure_clickmill(*arguments: object, exit_status: int = 0) -> Measurement:
    return measure_command(Path(sys.executable).with_name("clickmill"), *arguments, exit_status=exit_status)


def compute_median(measurements: Sequence[Measurement]) -> Measurement:
    return Measurement(
        median(measurement.seconds for measurement in measurements),
        max(measurement.peak_memory for measurement in measurements),
        measurements[-1].output,
    )


def print_table_header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    print_table_row(*columns)
    print("|---" * len(columns) + "|")


def print_table_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def describe_hardware() -> str:
    cpu_name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = format_gigabytes(get_total_memory())
    return f"{len(CORES)} cores of {cpu_name[1] if cpu_name else 'an unknown CPU'}, {memory}"
