import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from jobs.engines.spark.session import get_session
from jobs.kernels.hashing import hash_columns
from jobs.kernels.json_rows import format_json_rows, parse_json_rows
from tests.jobs.kernels.kernel_inputs import ALL_COLUMNS, assert_kernel_equals, evaluate_in_spark

COLUMNS = ALL_COLUMNS | {'a "quoted" name': ALL_COLUMNS["int8"]}
TABLE = pa.table(COLUMNS)


def format_columns(names, columns):
    return format_json_rows(pa.table(list(columns), names))


def assert_tables_equal(actual, expected):
    """Compare hashes, because NaN differs from itself, and texts, because -0.0 has the hash of 0.0."""
    actual.validate(full=True)
    assert actual.schema == expected.schema
    np.testing.assert_array_equal(hash_columns(actual.columns), hash_columns(expected.columns))
    assert format_json_rows(actual).equals(format_json_rows(expected))


@pytest.fixture(scope="module")
def spark_texts():
    spark = get_session()
    options = {"timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX"}
    expressions = {name: F.to_json(F.struct(name), options) for name in COLUMNS}
    return evaluate_in_spark(spark, COLUMNS, expressions | {"row": F.to_json(F.struct(*COLUMNS), options)})


@pytest.mark.parametrize("name", COLUMNS)
def test_text_of_each_type_equals_spark(spark_texts, name):
    assert_kernel_equals(lambda column: format_columns([name], [column]), [COLUMNS[name]], spark_texts[name])


@pytest.mark.parametrize("name", COLUMNS)
def test_text_written_by_spark_restores_each_type(spark_texts, name):
    expected = TABLE.select([name])
    assert_tables_equal(parse_json_rows(spark_texts["row"], expected.schema), expected)


def test_text_of_a_row_equals_spark(spark_texts):
    assert format_json_rows(TABLE).equals(spark_texts["row"].combine_chunks())


def test_values_that_spark_writes_lossily_round_trip():
    columns = {
        "timestamp_ntz": pa.array([-1], pa.timestamp("us")),
        "binary_keys": pa.array([[(b"\xff", 1)]], pa.map_(pa.binary(), pa.int8())),
        "list_keys": pa.array([[(["a", None], 1)]], pa.map_(pa.list_(pa.string()), pa.int8())),
    }
    table = pa.table(columns)
    assert_tables_equal(parse_json_rows(format_json_rows(table), table.schema), table)


@pytest.mark.parametrize("row_count", [0, 20_000])
def test_any_number_of_rows_round_trips(row_count):
    table = TABLE.take(np.arange(row_count) % len(TABLE)).select(["int64", "timestamp", "list_int64"])
    assert_tables_equal(parse_json_rows(format_json_rows(table), table.schema), table)


def test_absent_fields_and_null_or_malformed_texts_give_nulls():
    schema = pa.schema({"id": pa.int64(), "tags": pa.list_(pa.string()), "unknown": pa.null()})
    texts = pa.array([None, "", "{}", '{"other":1}', '{"id":null}', '{"id":1', "7", '{"id":[1],"tags":2}'])
    assert parse_json_rows(texts, schema).to_pylist() == [dict.fromkeys(schema.names)] * len(texts)


def test_values_are_read_with_a_widened_type():
    schema = pa.schema({"a": pa.float64(), "b": pa.string(), "c": pa.string()})
    rows = parse_json_rows(pa.array(['{"a":1,"b":7,"c":true}']), schema)
    assert rows.to_pylist() == [{"a": 1.0, "b": "7", "c": "true"}]
