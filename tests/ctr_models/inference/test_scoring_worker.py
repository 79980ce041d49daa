import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest

from ctr_models.bundle import load_bundle
from ctr_models.inference.batch_prediction import predict_batches
from ctr_models.inference.scoring_worker import ScoringWorker
from schemas.errors import RetryableError, UserError
from tests.runs import train_job
from tests.tables import make_table


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    table = make_table(tmp_path_factory.mktemp("table"), 3000, signals=["ad", "price"])
    model = {"name": "blend", "members": [{"name": "gbdt", "trees": 5}, {"name": "deepfm", "size": 4}]}
    return train_job(table, tmp_path_factory.mktemp("blend"), model=model)


def start_worker(is_process):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if is_process:
            monkeypatch.delitem(sys.modules, "torch")
        return ScoringWorker()


@pytest.mark.parametrize("is_process", [False, True])
def test_worker_returns_the_scores_of_this_process(job, is_process):
    with start_worker(is_process) as worker:
        worker.load_bundle(job.output)
        actual = pa.concat_tables(worker.predict_batches(job.manifest, ["id"]))
    assert actual.equals(pa.concat_tables(predict_batches(load_bundle(job.output), job.manifest, None, ["id"])))


def test_loading_error_is_raised_in_the_caller(job, tmp_path):
    with start_worker(is_process=False) as worker:
        worker.load_bundle(str(tmp_path))
        with pytest.raises(UserError, match="no finished model"):
            next(worker.predict_batches(job.manifest, []))


def test_killed_worker_raises_a_retryable_error(job):
    with start_worker(is_process=True) as worker:
        worker._process.kill()
        worker.load_bundle(job.output)
        with pytest.raises(RetryableError, match="status -9"):
            next(worker.predict_batches(job.manifest, []))


def test_scoring_after_preloading_imports_no_slow_optional_library(job):
    program = """
import sys
from ctr_models.inference.preloading import preload_libraries
preload_libraries()
import pyarrow.parquet as pq
from ctr_models.bundle import load_bundle
load_bundle(sys.argv[1]).score(pq.ParquetFile(sys.argv[2]).read())
print([name for name in ("pandas", "scipy.linalg", "lightgbm", "sklearn") if name in sys.modules])
import pandas, scipy.linalg
"""
    command = [sys.executable, "-c", program, job.output, job.manifest.files[0].path]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True).strip() == "[]"
