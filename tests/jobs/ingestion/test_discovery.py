"""Which files a table's `path` selects, and in which order."""

import pytest

from jobs.ingestion.discovery import find_raw_files, matches_path


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def find_names(directory, path):
    return [file.name for file in find_raw_files(str(directory), path)]


@pytest.mark.parametrize(
    "path",
    ["log", "log/", "log/*", "*/day=*/p.csv", "**/p.csv", "log/**.csv", "log/day={2,10}", "log/day=[0-9]*"],
)
def test_directories_and_globs_select_data_files_in_natural_order(tmp_path, path):
    create_files(tmp_path, "log/day=2/p.csv", "log/day=10/p.csv.gz")
    create_files(tmp_path, "log/day=10/_SUCCESS", "log/.p.csv.crc", "log/_tmp/p.csv", "l.csv")
    expected = ["log/day=2/p.csv", "log/day=10/p.csv"]
    assert find_names(tmp_path, path) == expected
    assert [name for name in [*expected, "l.csv"] if matches_path(name, path)] == expected


@pytest.mark.parametrize("suffix", [".bak", "~", ".part", "._COPYING_", ".crdownload", ".TMP", ".bak.gz"])
def test_backups_and_partial_files_are_skipped(tmp_path, suffix):
    create_files(tmp_path, "log/0.csv", f"log/1.csv{suffix}")
    assert find_names(tmp_path, "log") == ["log/0.csv"]
