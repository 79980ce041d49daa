import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from jobs.engines.spark.session import get_session
from jobs.kernels.tags import hash_tags, parse_tag_weights
from tests.jobs.kernels import spark_row_features as reference
from tests.jobs.kernels.kernel_inputs import (
    ALL_COLUMNS,
    add_nulls,
    assert_kernel_equals,
    evaluate_in_spark,
    make_lists,
    make_texts,
)

WEIGHT_PIECES = ["1", "0.1", "-2e3", "1e40", "7f", "inf", "x", "é", " ", "\t", ",", ",", ",", ", "]
generator = np.random.default_rng(2)
COLUMNS = {name: ALL_COLUMNS[name] for name in ("string", "float64", "list_string", "list_float64", "list_int64")}
COLUMNS["weights"] = add_nulls(generator, pa.array(make_texts(generator, pieces=WEIGHT_PIECES)))
COLUMNS["list_weights"] = make_lists(generator, pa.array([*WEIGHT_PIECES, "", None]))
# Each case is (column, separator, max_length).
TAG_CASES = [
    *(("string", separator, 64) for separator in (",", " ", "\t", "|", "||", ".", ", ", "\\", "ー", "😀")),
    *((name, ",", 2) for name in ("string", "float64", "list_string", "list_float64", "list_int64")),
]
WEIGHT_CASES = [
    (tags, weights)
    for tags in ("string", "list_string")
    for weights in ("weights", "list_weights", "list_float64", "list_int64", "float64")
]


def to_string_list(name, separator=","):
    return reference.to_string_list(F.col(name), COLUMNS[name].type, separator)


@pytest.fixture(scope="module")
def expected():
    spark = get_session()
    expressions = {}
    for index, (name, separator, max_length) in enumerate(TAG_CASES):
        expressions[f"tags_{index}"] = reference.hash_tags(to_string_list(name, separator), max_length)
    for tags, weights in WEIGHT_CASES:
        lists = to_string_list(tags), to_string_list(weights)
        expressions[f"weights_{tags}_{weights}"] = reference.parse_tag_weights(*lists, 3)
        expressions[f"errors_{tags}_{weights}"] = reference.describe_invalid_weights(*lists)
    return evaluate_in_spark(spark, COLUMNS, expressions)


@pytest.mark.parametrize("index", range(len(TAG_CASES)))
def test_tag_hashes_equal_spark(expected, index):
    name, separator, max_length = TAG_CASES[index]
    assert_kernel_equals(
        lambda tags: hash_tags(tags, separator, max_length), [COLUMNS[name]], expected[f"tags_{index}"]
    )


@pytest.mark.parametrize(("tags", "weights"), WEIGHT_CASES)
@pytest.mark.parametrize(("result_index", "result_name"), [(0, "weights"), (1, "errors")])
def test_weights_and_errors_equal_spark(expected, tags, weights, result_index, result_name):
    assert_kernel_equals(
        lambda *columns: parse_tag_weights(*columns, ",", 3)[result_index],
        [COLUMNS[tags], COLUMNS[weights]],
        expected[f"{result_name}_{tags}_{weights}"],
    )
