import os

import pytest
from hypothesis import settings

# The tests' jobs are tiny, so the optimizing JIT compiler and extra threads would cost more than they save.
os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@pytest.fixture(params=["embedded", "spark"])
def engine(request):
    """Runs a test on each engine. Other tests use `auto`, which is the embedded engine."""
    from jobs.engines.selection import use_engine

    with use_engine(request.param):
        yield request.param


@pytest.fixture
def spark():
    """The session that all tests in this process share."""
    from jobs.engines.spark.session import get_session

    return get_session()
