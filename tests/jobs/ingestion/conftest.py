import pytest

from jobs.engines import embedded, joins, relation
from jobs.engines.selection import use_engine
from tests.jobs.ingestion.daily_log import DailyLog


@pytest.fixture
def daily_log(tmp_path):
    return DailyLog(tmp_path)


@pytest.fixture(params=["embedded", "shuffled"])
def engine(request, monkeypatch):
    """Select an engine. `shuffled` is the embedded engine with three partitions, and without broadcast joins."""
    if request.param == "shuffled":
        monkeypatch.setattr(embedded, "_BROADCAST_BYTES_PER_THREAD", 0)
        monkeypatch.setattr(joins, "_MIN_BROADCAST_BYTES_PER_TASK", 0)
        monkeypatch.setattr(joins, "_MAX_DRIVER_ROWS", 0)
        for module in (joins, relation):
            monkeypatch.setattr(module, "choose_partition_count", lambda *_: 3)
    with use_engine("spark" if request.param == "spark" else "embedded"):
        yield
