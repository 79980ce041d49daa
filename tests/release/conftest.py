import pytest

from tests.release.archive import unpack_release


@pytest.fixture
def release(tmp_path):
    return unpack_release(tmp_path)


@pytest.fixture(scope="session")
def read_only_release(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("read_only"))
