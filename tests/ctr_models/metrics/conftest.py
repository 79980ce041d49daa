import pytest

from ctr_models.metrics import aggregation


@pytest.fixture(params=["in memory", "spilled"])
def aggregation_mode(request, monkeypatch):
    """Run a test twice: with all rows in memory, and with a buffer so small that they spill to disk."""
    if request.param == "spilled":
        monkeypatch.setattr(aggregation, "MAX_BUFFERED_ROWS", 200)
