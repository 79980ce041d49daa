"""Exit status and message of a command on a full disk and on Ctrl-C."""

import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow as pa
import pytest

from ctr_models.common.progress import logger
from jobs.commandline.app import run_as_script
from schemas.errors import DISK_FULL_MESSAGE


def write_with_python(spark):
    Path("/dev/full").write_text("row")


def write_with_arrow(spark):
    with pa.OSFile("/dev/full", "wb") as file:
        file.write(b"row")


def write_with_sqlite(spark):
    sqlite3.connect(":memory:").executescript("PRAGMA max_page_count = 1; CREATE TABLE runs (id)")


def write_with_java(spark):
    spark._jvm.java.io.FileOutputStream("/dev/full").write(0)


def write_in_executor(spark):
    spark.range(1).mapInArrow(lambda batches: iter([Path("/dev/full").write_text("row")]), "id long").collect()


@pytest.mark.parametrize(
    "write", [write_with_python, write_with_arrow, write_with_sqlite, write_with_java, write_in_executor]
)
def test_full_disk_gives_one_message_and_status_1(spark, write, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["job"])
    for name in ("handlers", "level", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    with pytest.raises(SystemExit) as exit_info:
        run_as_script(lambda: write(spark))
    assert (exit_info.value.code, capsys.readouterr().err) == (1, f"Error: {DISK_FULL_MESSAGE}\n")


SLOW_JOB_SCRIPT = """
import signal, sys, time
from pathlib import Path
from jobs.commandline.app import run_as_script
from jobs.engines.spark.session import get_session

def command(fifo: str):
    def run_task(index):
        Path(fifo).write_text("started")
        time.sleep(600)

    get_session().sparkContext.parallelize([0], 1).foreach(run_task)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell passes SIGINT on as ignored.
run_as_script(command)
"""


def test_interrupt_in_a_spark_stage_ends_all_processes_with_status_130(tmp_path):
    os.mkfifo(fifo := tmp_path / "started")
    reader = subprocess.Popen(["cat", fifo], stdout=subprocess.DEVNULL)
    job = subprocess.Popen(
        [sys.executable, "-c", SLOW_JOB_SCRIPT, fifo], stderr=subprocess.PIPE, text=True, process_group=0
    )
    try:
        reader.wait(timeout=180)
        descendants = psutil.Process(job.pid).children(recursive=True)
        assert "java" in [process.name() for process in descendants]
        os.killpg(job.pid, signal.SIGINT)
        assert (job.communicate(timeout=60)[1], job.returncode) == ("Interrupted.\n", 130)
    finally:
        job.kill()
        reader.kill()
    assert [process for process in descendants if process.is_running() and process.status() != "zombie"] == []
