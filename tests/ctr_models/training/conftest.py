import pytest

from tests.tables import make_table


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    return make_table(tmp_path_factory.mktemp("table"), 3000, signals=["ad", "price"])
