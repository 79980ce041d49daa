from types import SimpleNamespace
from zipfile import ZipFile

from jobs.engines.spark import session


def test_archive_for_executors_contains_all_packages(tmp_path):
    archives = []
    session._ship_code(SimpleNamespace(sparkContext=SimpleNamespace(_temp_dir=tmp_path, addPyFile=archives.append)))
    with ZipFile(*archives) as archive:
        assert {"schemas/spec.py", "ctr_models/common/ragged.py", "jobs/cli.py"} <= set(archive.namelist())
