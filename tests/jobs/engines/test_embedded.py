"""The embedded engine's memory limit and cancellation."""

import tempfile
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from jobs.engines import embedded
from jobs.engines.embedded import EmbeddedJob, cancel_embedded_jobs
from jobs.engines.job import ShuffleBlock, load_blocks


def test_blocks_past_the_limit_are_spilled_and_removed_once_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(embedded, "get_core_count", lambda: 2)
    monkeypatch.setattr(embedded, "_BUFFERED_BYTES_PER_THREAD", 1 << 20)
    allocated_bytes = pa.total_allocated_bytes()

    def send_block(partition, _):
        # This copies 800 kB into Arrow's memory pool.
        yield ShuffleBlock("sum", partition % 2, "rows", pa.table({"value": pa.repeat(partition, 100_000)}))

    with EmbeddedJob() as job:
        job.run_stage("send", 20, send_block)
        assert 800_000 <= pa.total_allocated_bytes() - allocated_bytes <= 2 << 20
        assert len(list(tmp_path.glob("*/sum/*"))) == 18
        columns = job.run_stage("sum", 2, lambda _, blocks: [load_blocks(blocks)["rows"]["value"].to_numpy()])
        assert not list(tmp_path.glob("*/*"))
    assert not list(tmp_path.iterdir())
    for partition, values in enumerate(columns):
        assert np.array_equal(values, np.repeat(np.arange(partition, 20, 2), 100_000))


@pytest.mark.parametrize(("core_count", "gigabytes", "expected"), [(2, 64, 2), (64, 4, 2), (8, 1, 1)])
def test_thread_count_fits_the_cores_and_the_memory(monkeypatch, core_count, gigabytes, expected):
    monkeypatch.setattr(embedded, "get_core_count", lambda: core_count)
    monkeypatch.setattr(embedded, "get_total_memory", lambda: gigabytes * 10**9)
    assert embedded.get_thread_count() == expected


def test_cancellation_stops_a_job_of_another_thread():
    has_started = threading.Event()

    def yield_forever(*_):
        has_started.set()
        while True:
            yield None

    with EmbeddedJob() as job, ThreadPoolExecutor() as executor:
        future = executor.submit(job.run_stage, "endless", 100, yield_forever)
        has_started.wait()
        cancel_embedded_jobs()
        assert isinstance(future.exception(timeout=30), CancelledError)
