import pytest

from jobs.feature_table import plan
from jobs.feature_table.builder import build_features
from jobs.storage.store import Store


@pytest.fixture
def build_table(tmp_path, monkeypatch):
    """A function that runs `build_features` on `tmp_path / "data"` with a fixed partition count."""

    def run_build(spec, partition_count=1, store_name="store", **options):
        monkeypatch.setattr(plan, "choose_partition_count", lambda *_: partition_count)
        return build_features(spec, str(tmp_path / "data"), Store(str(tmp_path / store_name)), **options)

    return run_build
