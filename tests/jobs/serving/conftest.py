from dataclasses import dataclass
from pathlib import Path

import pytest

from jobs.serving.ranker import Ranker
from jobs.storage.store import Store
from schemas.spec import Spec
from tests.jobs.feature_table.random_logs import RandomLog, get_date, make_random_log, make_spec
from tests.jobs.serving.exports import CONTEXT_MODEL, QUICK_TRAINING, train_and_export


@dataclass
class ExportedShop:
    directory: Path
    log: RandomLog
    spec: Spec
    store: Store
    ranker: Ranker


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """A model that reads every feature kind and context, exported in `export` with the history of days 0 to 3."""
    directory, log = tmp_path_factory.mktemp("shop"), make_random_log(1)
    spec, store = make_spec(CONTEXT_MODEL, QUICK_TRAINING, "encoding.min_count=1"), Store(str(directory / "store"))
    data_directory = log.write_files(directory / "data")
    ranker = train_and_export(spec, data_directory, store, directory / "export", through=get_date(3))
    return ExportedShop(directory, log, spec, store, ranker)
