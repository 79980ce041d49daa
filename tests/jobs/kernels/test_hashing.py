import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from jobs.engines.spark.session import get_session
from jobs.kernels.hashing import hash_columns, hash_key_columns, hash_typed
from tests.jobs.kernels.kernel_inputs import ALL_COLUMNS, ROW_COUNT, assert_kernel_equals, evaluate_in_spark

# The cast of invalid UTF-8 to a string belongs to the tests of casts.
KEY_NAMES = ["int32", "string", "float64", "date", "timestamp", "decimal_9_2", "boolean"]


def hash_with_null_flags(columns):
    return F.xxhash64(*(operand for column in columns for operand in (column, column.isNull())))


@pytest.fixture(scope="module")
def expected():
    spark = get_session()
    expressions = {name: F.xxhash64("int32", name) for name in ALL_COLUMNS}
    expressions["row"] = hash_with_null_flags(map(F.col, ALL_COLUMNS))
    expressions["key"] = hash_with_null_flags(F.col(name).cast("string") for name in KEY_NAMES)
    spark.conf.set("spark.sql.legacy.allowHashOnMapType", "true")
    try:
        return evaluate_in_spark(spark, ALL_COLUMNS, expressions)
    finally:
        spark.conf.unset("spark.sql.legacy.allowHashOnMapType")


@pytest.mark.parametrize("name", ALL_COLUMNS)
def test_chained_hash_of_each_type_equals_spark(expected, name):
    columns = [ALL_COLUMNS["int32"], ALL_COLUMNS[name]]
    assert_kernel_equals(lambda *columns: hash_typed(columns), columns, expected[name])


def test_hash_with_null_flags_equals_spark(expected):
    assert_kernel_equals(lambda *columns: hash_columns(columns), list(ALL_COLUMNS.values()), expected["row"])


def test_key_hash_equals_spark(expected):
    columns = [ALL_COLUMNS[name] for name in KEY_NAMES]
    assert_kernel_equals(lambda *columns: hash_key_columns(columns), columns, expected["key"])


def test_hashes_do_not_depend_on_the_block(expected):
    row_indices = np.random.default_rng(0).integers(ROW_COUNT, size=70_000)
    columns = [ALL_COLUMNS["int32"].take(row_indices), ALL_COLUMNS["string"].take(row_indices)]
    np.testing.assert_array_equal(hash_typed(columns), expected["string"].to_numpy()[row_indices])


def test_hashes_do_not_depend_on_the_arrow_encoding():
    strings = ALL_COLUMNS["string"]
    for encoded in (strings.dictionary_encode(), strings.cast(pa.large_string()), strings.cast(pa.string_view())):
        np.testing.assert_array_equal(hash_typed([encoded, pa.nulls(ROW_COUNT)]), hash_typed([strings]))


def test_unsigned_integers_are_rejected():
    with pytest.raises(TypeError, match="uint32"):
        hash_typed([pa.array([1], pa.uint32())])
