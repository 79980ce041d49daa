import csv

import pyarrow as pa

from jobs.scoring.output import write_output

UNCHANGED_KEYS = ["-Ab3xQ", "-", "--_-", "-é1", "_x", "a=b", "-12", "+1.5", "-0.5"]
ESCAPED_KEYS = ["=A1", "+Ab3", "@SUM(A1)", "-SUM(A1)", "-a b", "-a|b", "-a!b", "-a\n", "-a\n=b", "\tx", "\rx"]


def test_csv_escapes_only_keys_that_could_be_formulas(tmp_path):
    path = tmp_path / "scores.csv"
    write_output(str(path), iter([pa.table({"key": UNCHANGED_KEYS + ESCAPED_KEYS})]))
    with path.open(newline="", encoding="utf-8") as file:
        keys = [row["key"] for row in csv.DictReader(file)]
    assert keys == UNCHANGED_KEYS + [f"'{key}" for key in ESCAPED_KEYS]
