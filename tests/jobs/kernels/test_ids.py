import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from jobs.engines.spark.session import get_session
from jobs.kernels.ids import hash_composite_key, hash_ids, to_id_strings
from tests.jobs.kernels import spark_row_features as reference
from tests.jobs.kernels.kernel_inputs import ALL_COLUMNS, SCALAR_COLUMNS, assert_kernel_equals, evaluate_in_spark

SCALAR_NAMES = [name for name in SCALAR_COLUMNS if name != "binary"]
ID_NAMES = [*SCALAR_NAMES, "list_int64", "list_float64", "list_string"]
COMPOSITE_KEYS = [
    (("string", "float64", "int64"), 0),
    (("string", "float64", "int64"), 2),
    (("int64", "int32"), 1),
    (("near_zero", "near_maximum"), 0),
    (("near_minimum", "near_zero"), 1),
    (("near_zero", "int8", "near_zero"), 3),
    (("near_zero",), 0),
]


@pytest.fixture(scope="module")
def expected():
    spark = get_session()
    strings = {name: reference.to_id_strings(F.col(name), ALL_COLUMNS[name].type) for name in ID_NAMES}
    expressions = strings | {f"hash_{name}": reference.hash_string(strings[name]) for name in SCALAR_NAMES}
    for index, (names, required_count) in enumerate(COMPOSITE_KEYS):
        expressions[f"key_{index}"] = reference.hash_composite_key([strings[name] for name in names], required_count)
    return evaluate_in_spark(spark, {name: ALL_COLUMNS[name] for name in ID_NAMES}, expressions)


@pytest.mark.parametrize("name", ID_NAMES)
def test_id_strings_equal_spark(expected, name):
    assert_kernel_equals(to_id_strings, [ALL_COLUMNS[name]], expected[name])


@pytest.mark.parametrize("name", SCALAR_NAMES)
def test_id_hashes_equal_spark(expected, name):
    assert_kernel_equals(hash_ids, [ALL_COLUMNS[name]], expected[f"hash_{name}"])


@pytest.mark.parametrize("index", range(len(COMPOSITE_KEYS)))
def test_composite_keys_equal_spark(expected, index):
    names, required_count = COMPOSITE_KEYS[index]
    columns = [ALL_COLUMNS[name] for name in names]
    assert_kernel_equals(lambda *parts: hash_composite_key(parts, required_count), columns, expected[f"key_{index}"])


@pytest.mark.parametrize("data_type", [pa.null(), pa.int32(), pa.float64(), pa.string()])
def test_column_of_nulls(data_type):
    nulls, sevens = pa.nulls(1000, data_type), pa.array([7] * 1000)
    assert hash_ids(nulls).equals(pa.nulls(1000, pa.int64()))
    assert hash_composite_key([sevens, nulls], 2).equals(pa.nulls(1000, pa.int64()))
    assert hash_composite_key([sevens, nulls], 1).equals(hash_ids(pa.array(["7\x1f"] * 1000)))
