"""Casts that ingestion and hashing call directly. tests/jobs/expressions covers those on the allowlist."""

import numpy as np
import pyarrow as pa
import pytest

from jobs.kernels.casts import cast_values, try_cast_values
from jobs.kernels.types import TIMESTAMP, format_type
from tests.jobs.expressions.spark_reference import evaluate_on_spark, find_difference, load_rows, make_rows


def assert_casts_equal_sparks(frame, rows, targets):
    """`targets` has pairs of a column name and a target type."""
    expected = evaluate_on_spark(frame, [f"CAST({name} AS {format_type(target)})" for name, target in targets])
    for (name, target), result in zip(targets, expected, strict=True):
        assert not find_difference(cast_values(rows[name], target), *result), (name, target)


def test_every_type_is_formatted_and_nested_types_are_cast_as_in_spark(spark, tmp_path):
    rows = make_rows()
    targets = [(name, pa.string()) for name in rows.column_names] + [
        ("pairs", pa.map_(pa.string(), pa.int32())),
        ("item", pa.struct({"a": pa.string(), "b": pa.list_(pa.int32())})),
        ("s", pa.binary()),
        ("i", pa.binary()),
        ("d", pa.int32()),
        ("flag", TIMESTAMP),
        ("ts", pa.bool_()),
    ]
    assert_casts_equal_sparks(load_rows(spark, rows, tmp_path), rows, targets)


def test_random_floating_point_numbers_are_formatted_as_in_java(spark, tmp_path):
    generator = np.random.default_rng(0)
    moderate = generator.normal(size=10_000) * 10.0 ** generator.integers(-4, 9, 10_000)
    rows = pa.table(
        {
            "doubles": np.append(np.frombuffer(generator.bytes(80_000), np.float64), moderate),
            "floats": np.append(np.frombuffer(generator.bytes(40_000), np.float32), moderate.astype(np.float32)),
        }
    )
    assert_casts_equal_sparks(
        load_rows(spark, rows, tmp_path), rows, [(name, pa.string()) for name in rows.column_names]
    )


@pytest.mark.parametrize("cast", [cast_values, try_cast_values])
@pytest.mark.parametrize("target", [pa.int8(), pa.int64(), pa.float32(), pa.float64(), pa.date32(), TIMESTAMP], ids=str)
def test_fast_paths_parse_a_string_as_it_is_parsed_among_invalid_ones(cast, target):
    rows = make_rows()
    strings = pa.concat_arrays([rows["number_text"].unique(), rows["time_text"].unique()])
    separately = pa.concat_arrays([cast(strings.slice(index, 1), target) for index in range(len(strings))])
    assert not find_difference(separately, target, cast(strings, target))


def test_cast_that_spark_lacks_raises():
    with pytest.raises(TypeError, match="Cannot cast array<bigint> to int"):
        cast_values(pa.array([[1]]), pa.int32())
