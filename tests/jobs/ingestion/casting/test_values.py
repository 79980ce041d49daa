from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from jobs.ingestion.casting.values import cast_column, describe_cast_failure
from schemas.tables import TableConfig

FAILED = "cast failed"
NOON = datetime(2015, 5, 18, 12, 4, 5, tzinfo=UTC)
MIDNIGHT = datetime(2015, 5, 18, tzinfo=UTC)


def cast_values(raw_values, type_name, **settings):
    """Return the cast values as a list, with `FAILED` for each value that failed."""
    table = TableConfig(path="x", columns={"c": type_name}, **settings)
    result = cast_column(pa.array(raw_values), type_name, table, "c")
    return [
        FAILED if index in result.unreadable_indices else value for index, value in enumerate(result.values.to_pylist())
    ]


@pytest.mark.parametrize(
    ("type_name", "expected_by_text"),
    [
        ("long", {"007": 7, "7.0": 7, " 7 ": 7, "+7": 7, "-7": -7, "": None, "NULL": None, "\\N": None, "7.5": FAILED}),
        (
            "long",
            {"9007199254740993.0": 2**53 + 1, str(2**63 - 1): 2**63 - 1, str(2**63): FAILED, "1.23457E+11": FAILED},
        ),
        ("long", {"1.200": FAILED, "7.000": FAILED, "7": 7}),
        ("int", {"true": 1, "FALSE": 0, "1": 1, "3000000000": FAILED, "abc": FAILED}),
        ("boolean", {"True": True, "no": False, "1.0": True, "0": False, "2": FAILED, "": None}),
        ("string", {"007": "007", "7.0": "7.0", "NULL": "NULL", "": None, "21e34567": "21e34567"}),
        ("double", {"1.234": 1.234, "1e3": 1000.0, "-inf": float("-inf"), "n/a": None, "12 kg": FAILED}),
        ("double", {"1,5": 1.5, "1,234": 1.234, "1.234,5": 1234.5, "1 234,5": 1234.5, "-0,25": -0.25}),
        ("double", {"1,234": 1234.0, "1,234.5": 1234.5}),
        ("double", {"1,234": FAILED, "5": 5.0}),
        ("double", {"1,5": 1.5, "2.5": 2.5, "1.234": FAILED}),
        ("double", {"1.400": FAILED, "950": 950.0}),
        ("double", {"1.400": 1400.0, "950": 950.0, "1.250.000": 1_250_000.0}),
        ("double", {"52.520": 52.52, "13.405": 13.405, "NULL": None}),
        ("double", {"1.400": 1.4, "950": 950.0, "0.125": 0.125}),
        ("string", {"Cafe\u0301": "Caf\u00e9", "": None, "и\u0306": "й", " a b ": "a b"}),
        ("string", {"я" * (128 * 1024): "я" * (128 * 1024), "я" * (128 * 1024) + "a": FAILED}),
        ("array<long>", {"1,2": [1, 2], "[3, 4.0]": [3, 4], "[]": [], "": None, "1,x": FAILED}),
        ("array<string>", {'["a, b", "c"]': ["a, b", "c"], "['d']": ["d"], "e,f": ["e", "f"]}),
        ("timestamp", {"2015-05-18 12:04:05.0": NOON, "2015-05-18": MIDNIGHT}),
        ("timestamp", {"2015-05-18T15:04:05+03:00": NOON, "2015-05-18 12:04:05": NOON, "2015-05-18T12:04:05Z": NOON}),
        ("timestamp", {"1431950645": NOON, "1431950645000": NOON, "1431950645000000": NOON, "12": FAILED}),
        ("timestamp", {"18.05.2015 12:04:05": NOON, "2015/05/18 12:04:05 UTC": NOON, "20150518": MIDNIGHT}),
        (
            "timestamp",
            {"03/04/2015": FAILED, "2015-02-30": FAILED, "now": FAILED, "2015": FAILED, "2015051812": FAILED},
        ),
    ],
)
def test_strings_are_parsed_and_invalid_or_ambiguous_values_are_unreadable(type_name, expected_by_text):
    assert cast_values(list(expected_by_text), type_name) == list(expected_by_text.values())


@pytest.mark.parametrize(
    ("raw_values", "type_name", "settings", "expected"),
    [
        (["1,234", "1.234"], "double", {"decimal": ","}, [1.234, 1234.0]),
        (["1,234", "1.234"], "double", {"decimal": "."}, [1234.0, 1.234]),
        (["1.200", "7,0"], "long", {"decimal": ","}, [1200, 7]),
        (["-1", "a|b"], "array<string>", {"null_values": ["-1"], "list_separator": "|"}, [None, ["a", "b"]]),
        (["18/05/2015", "30/02/2015"], "timestamp", {"time_format": "%d/%m/%Y"}, [MIDNIGHT, FAILED]),
        (["60"], "timestamp", {"time_format": {"c": "epoch_s"}}, [datetime(1970, 1, 1, 0, 1, tzinfo=UTC)]),
        (["2015-05-18 14:04:05", "2015-05-18T12:04:05Z"], "timestamp", {"time_zone": "Europe/Berlin"}, [NOON, NOON]),
        ([7.0, float("nan"), 7.5, 2.0**60], "long", {}, [7, None, FAILED, FAILED]),
        ([7.0, float("nan"), 7.5], "string", {}, ["7", None, "7.5"]),
        ([2**40, 1], "int", {}, [FAILED, 1]),
        ([0, 1, 2], "boolean", {}, [False, True, FAILED]),
        ([Decimal("1.50")], "double", {}, [1.5]),
        ([date(2015, 5, 18)], "timestamp", {}, [MIDNIGHT]),
        ([1431950645000], "timestamp", {}, [NOON]),
        ([[1], None], "long", {}, [FAILED, None]),
        ([[1, None], [], None], "array<string>", {}, [["1", None], [], None]),
    ],
)
def test_table_settings_and_non_string_inputs(raw_values, type_name, settings, expected):
    assert cast_values(raw_values, type_name, **settings) == expected


def test_failure_message_names_the_setting_to_change():
    assert "`time_format` to '%d/%m/%Y %H:%M' or '%m/%d/%Y %H:%M'" in describe_cast_failure(
        "03/04/2015 10:00", "timestamp", "t"
    )
    assert "`time_format` to '%d %b %Y %H:%M'" in describe_cast_failure("14 May 2024 09:05", "timestamp", "t")
    assert "limit of 256 KiB" in describe_cast_failure("a" * 300_000, "string", "title")
    assert "`decimal`" in describe_cast_failure("1,234", "double", "price")
