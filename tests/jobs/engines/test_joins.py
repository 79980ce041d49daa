"""Joins, compared with nested loops."""

import random
from decimal import Decimal

import pyarrow as pa
import pytest

from jobs.engines import joins
from jobs.engines.joins import AsOf, anti_join, left_join, semi_join
from jobs.engines.scans import scan_table, scan_tasks
from schemas.errors import UserError

KEY_VALUES = {
    "dense": [None, -3, 0, 1, 2, 5, 8],
    "sparse": [None, -(2**63), -(2**40), 0, 7, 2**62, 2**63 - 1],
    "string": [None, "", "a", "A", "a ", "я", "0"],
}


@pytest.fixture(params=["broadcast", "shuffle"])
def strategy(request, monkeypatch):
    if request.param == "shuffle":
        monkeypatch.setattr(joins, "_MIN_BROADCAST_BYTES_PER_TASK", 0)
        monkeypatch.setattr(joins, "choose_partition_count", lambda *_: 3)
    # A relation's row count is an estimate. This one leaves a broadcast no bytes per row.
    return 10**12 if request.param == "shuffle" else 10_000


def scan_rows(rows, row_count):
    table = pa.Table.from_pylist(rows)
    return scan_tasks(table.schema, row_count, lambda start: [table.slice(start, 40)], range(0, len(table), 40))


def make_rows(seed, values, count, **names):
    generator = random.Random(seed)
    return [
        {"id": index, "a": generator.choice(values), "b": generator.choice([None, 1, 2])}
        | {name: generator.randrange(limit) for name, limit in names.items()}
        for index in range(count)
    ]


def collect_by_id(relation, column):
    return {row["id"]: row[column] for row in relation.collect().to_pylist()}


@pytest.mark.parametrize("kind", KEY_VALUES)
@pytest.mark.parametrize("is_forward", [False, True])
def test_as_of_join_takes_the_nearest_row_of_the_key(strategy, kind, is_forward):
    left, right = make_rows(1, KEY_VALUES[kind], 120, at=30), make_rows(2, KEY_VALUES[kind][:-1], 50, since=30)
    as_of = AsOf("at", "since", is_forward)
    joined = left_join(scan_rows(left, 120), scan_rows(right, strategy), ["a"], ["a"], ["since"], as_of=as_of)

    def find_nearest(row):
        times = [other["since"] for other in right if row["a"] is not None and other["a"] == row["a"]]
        if is_forward:
            return min((time for time in times if time >= row["at"]), default=None)
        return max((time for time in times if time <= row["at"]), default=None)

    assert collect_by_id(joined, "since") == {row["id"]: find_nearest(row) for row in left}


@pytest.mark.parametrize("key", [["a"], ["a", "b"]], ids="".join)
def test_left_join_gives_the_default_row_to_null_and_unknown_keys(engine, strategy, key):
    left = make_rows(3, KEY_VALUES["sparse"], 120)
    right = [row | {"value": [str(row[name]) for name in key]} for row in make_rows(4, KEY_VALUES["sparse"][:-2], 50)]
    default_row = pa.table({"value": [["default"]]})
    joined = left_join(scan_rows(left, 120), scan_rows(right, strategy), key, key, ["value"], default_row=default_row)

    def find_value(row):
        matches = (other for other in right if all(row[name] is not None and row[name] == other[name] for name in key))
        return next((other["value"] for other in matches), ["default"])

    assert collect_by_id(joined, "value") == {row["id"]: find_value(row) for row in left}


@pytest.mark.parametrize("kind", KEY_VALUES)
def test_semi_and_anti_joins_treat_nulls_as_equal(strategy, kind):
    left, right = make_rows(5, KEY_VALUES[kind], 120), make_rows(6, KEY_VALUES[kind], 12)
    matched_ids = {row["id"] for row in left if any((row["a"], row["b"]) == (o["a"], o["b"]) for o in right)}
    relations = scan_rows(left, 120), scan_rows(right, strategy)
    assert collect_by_id(semi_join(*relations, ["a", "b"]), "a").keys() == matched_ids
    assert collect_by_id(anti_join(*relations, ["a", "b"]), "a").keys() == set(range(120)) - matched_ids


@pytest.mark.parametrize(
    ("left_keys", "right_keys"),
    [
        (pa.array([7, 8], pa.int32()), pa.array([7, 2**32 + 8])),
        (pa.array([2**53 + 1, 2**53]), pa.array([str(2**53 + 1), f"0{2**53}"])),
        (pa.array([0, 1]), pa.array([-0.0, 1.5])),
        (pa.array([2**60, 2**60 + 1]), pa.array([Decimal(2**60), Decimal("0.5")])),
    ],
)
def test_keys_of_different_types_match_by_value(left_keys, right_keys):
    left, right = scan_table(pa.table({"id": [0, 1], "a": left_keys})), scan_table(pa.table({"b": right_keys}))
    assert collect_by_id(left_join(left, right, ["a"], ["b"], [], match_column="match"), "match") == {0: True, 1: False}


def test_incomparable_keys_are_rejected():
    left, right = scan_table(pa.table({"a": [1]})), scan_table(pa.table({"b": [[1]]}))
    with pytest.raises(UserError, match="type bigint with one of type array<bigint>"):
        left_join(left, right, ["a"], ["b"], [])
