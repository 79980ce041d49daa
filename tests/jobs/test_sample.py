import json
import subprocess
import sys

import pytest

from jobs.sample import SampleDataset, command
from schemas.errors import UserError

MAIN_TABLES = {"avito": "trainSearchStream.tsv", "criteo": "train.txt", "zhihu": "invite_info_0926.txt"}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_the_command_prints_one_json_object(tmp_path):
    arguments = ["avito", tmp_path, "--rows", "3000", "--ctr", "0.3", "--days", "2", "--daily", "--json"]
    result = json.loads(subprocess.check_output([sys.executable, "-m", "jobs.sample", *arguments]))
    assert result["rows"] == 3000
    assert result["ctr"] == pytest.approx(0.3, abs=0.04)
    assert 0.7 < result["ceiling_auc"] < 0.9
    assert len(list(tmp_path.glob("trainSearchStream-*.tsv"))) == 2


@pytest.mark.parametrize("dataset", SampleDataset)
@pytest.mark.parametrize("rows", [1, 2, 101])
def test_the_main_table_has_exactly_the_requested_row_count(tmp_path, dataset, rows):
    command(dataset, str(tmp_path), rows)
    has_header = dataset == "avito"
    assert len((tmp_path / MAIN_TABLES[dataset]).read_text().splitlines()) == rows + has_header


@pytest.mark.parametrize("dataset", SampleDataset)
def test_seed_determines_the_files(tmp_path, dataset):
    for name, seed in {"first": 1, "again": 1, "other": 2}.items():
        command(dataset, str(tmp_path / name), 300, seed)
    assert read_files(tmp_path / "first") == read_files(tmp_path / "again") != read_files(tmp_path / "other")


def test_sample_replaces_every_file_of_the_previous_sample(tmp_path):
    command(SampleDataset.AVITO, str(tmp_path / "used"), 500, daily=True)
    for name in ("used", "fresh"):
        command(SampleDataset.AVITO, str(tmp_path / name), 300)
    assert read_files(tmp_path / "used") == read_files(tmp_path / "fresh")


@pytest.mark.parametrize("name", ["AdsInfo.tsv", "trainSearchStream-2015-04-25.tsv", "SearchInfo.tsv.gz"])
@pytest.mark.parametrize("after_a_sample", [False, True])
def test_existing_user_files_are_not_overwritten(tmp_path, name, after_a_sample):
    if after_a_sample:
        command(SampleDataset.AVITO, str(tmp_path), 50)
    (tmp_path / name).write_text("real data")
    before = read_files(tmp_path)
    with pytest.raises(UserError, match=f"{name} is not from an earlier sample"):
        command(SampleDataset.AVITO, str(tmp_path), 100)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    ("dataset", "settings", "message"),
    [
        (SampleDataset.AVITO, {"ctr": 6.0}, "--ctr is 6.0"),
        (SampleDataset.AVITO, {"ctr": float("nan")}, "--ctr is nan"),
        (SampleDataset.ZHIHU, {"days": 0}, "--days is 0"),
        (SampleDataset.CRITEO, {"daily": True}, "--daily does not apply to criteo"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, dataset, settings, message):
    with pytest.raises(UserError, match=message):
        command(dataset, str(tmp_path), 100, **settings)


def test_output_path_that_is_a_file_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write to"):
        command(SampleDataset.CRITEO, str(tmp_path / "file"), 10)
