import os
from datetime import UTC, datetime

import pytest

from tests.commands import run_clickmill

DURING_DAY, AFTER_DAY = "2015-05-01T23:59", "2015-05-02T00:01"


def run_arrived(data_directory, modification_times, *options, day="2015-05-01"):
    for name, timestamp in modification_times.items():
        (data_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (data_directory / name).touch()
        os.utime(data_directory / name, (0, datetime.fromisoformat(timestamp).replace(tzinfo=UTC).timestamp()))
    return run_clickmill("arrived", "avito", "--data", data_directory, "--date", day, *options)


@pytest.mark.parametrize(
    ("modification_times", "exit_status"),
    [
        ({}, 1),
        ({"trainSearchStream.tsv": DURING_DAY}, 1),
        ({"trainSearchStream.tsv": AFTER_DAY}, 0),
        ({"trainSearchStream-2015-05-01.tsv": DURING_DAY}, 0),
        ({"trainSearchStream_2015050123.tsv.gz": DURING_DAY}, 0),
        ({"trainSearchStream.tsv/year=2015/month=5/day=1/part": DURING_DAY}, 0),
        ({"trainSearchStream.tsv/year=2015/month=5/day=10/part": DURING_DAY}, 1),
        ({"trainSearchStream-2015-04-30.tsv": AFTER_DAY}, 1),
        ({"trainSearchStream-2015-05-01.tsv": DURING_DAY, "SearchInfo-2015-04-30.tsv": DURING_DAY}, 1),
        ({"trainSearchStream-2015-05-01.tsv": DURING_DAY, "SearchInfo.tsv": DURING_DAY}, 0),
    ],
)
def test_a_day_has_arrived_once_a_file_is_named_for_it_or_written_after_it(tmp_path, modification_times, exit_status):
    assert run_arrived(tmp_path, modification_times).exit_status == exit_status


def test_marker_overrides_the_raw_files(tmp_path):
    marker = ("--marker", "done/{day}/_SUCCESS")
    result = run_arrived(tmp_path, {"trainSearchStream.tsv": AFTER_DAY}, *marker)
    assert (result.exit_status, result.stdout) == (1, f"There is no {tmp_path}/done/2015-05-01/_SUCCESS.\n")
    assert run_arrived(tmp_path, {"done/2015-05-01/_SUCCESS": DURING_DAY}, *marker, "--json").json["arrived"]


def test_a_day_that_has_not_ended_has_not_arrived(tmp_path):
    result = run_arrived(tmp_path, {"trainSearchStream-2999-01-01.tsv": AFTER_DAY}, day="2999-01-01")
    assert (result.exit_status, result.stdout) == (1, "2999-01-01 has not ended in UTC.\n")


def test_a_log_without_times_is_rejected(tmp_path):
    assert (
        "impressions.time"
        in run_clickmill("arrived", "criteo", "--data", tmp_path, "--date", "2015-05-01").error_message
    )
