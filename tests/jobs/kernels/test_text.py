import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from ctr_models.common.hashing import hash_strings
from jobs.engines.spark.session import get_session
from jobs.kernels.text import compute_overlap, extract_words, hash_words
from tests.jobs.kernels import spark_row_features as reference
from tests.jobs.kernels.kernel_inputs import ALL_COLUMNS, assert_kernel_equals, evaluate_in_spark, make_lists

TEXT_NAMES = ["string", "int64", "float64", "timestamp", "list_string", "list_float64", "list_int64"]
generator = np.random.default_rng(1)
COLUMNS = {name: ALL_COLUMNS[name] for name in TEXT_NAMES} | {
    name: make_lists(generator, pa.array(range(-3, 4))) for name in ("query", "document")
}


@pytest.fixture(scope="module")
def expected():
    spark = get_session()
    expressions = {name: reference.hash_words(F.col(name), COLUMNS[name].type) for name in TEXT_NAMES}
    expressions["overlap"] = reference.compute_overlap("query", "document")
    return evaluate_in_spark(spark, COLUMNS, expressions)


@pytest.mark.parametrize("name", TEXT_NAMES)
def test_word_hashes_equal_spark(expected, name):
    assert_kernel_equals(hash_words, [COLUMNS[name]], expected[name])


def test_overlap_equals_spark(expected):
    assert_kernel_equals(compute_overlap, [COLUMNS["query"], COLUMNS["document"]], expected["overlap"])


def test_every_code_point_is_tokenised_as_in_spark(spark):
    """Each class gives other words between two letters. The last text is longer than a block of the tokeniser."""
    characters = [chr(code_point) for code_point in range(0x110000) if not 0xD800 <= code_point < 0xE000]
    texts = ["a".join(["", *characters[start : start + 16], ""]) for start in range(0, len(characters), 16)]
    texts = pa.array([*texts, "Шина " * 150_000])
    expressions = {"words": reference.hash_words(F.col("text"), pa.string())}
    expected = evaluate_in_spark(spark, {"text": texts}, expressions)["words"].combine_chunks()
    actual = hash_words(texts)
    np.testing.assert_array_equal(actual.value_lengths(), expected.value_lengths())
    np.testing.assert_array_equal(actual.flatten(), expected.flatten())


@pytest.mark.parametrize("name", TEXT_NAMES)
def test_extracted_words_have_the_word_hashes(expected, name):
    assert hash_strings(extract_words(COLUMNS[name])).equals(expected[name].combine_chunks().flatten())


def test_overlap_does_not_depend_on_the_block(expected):
    row_indices = np.arange(10_000) % len(expected)
    overlap = compute_overlap(COLUMNS["query"].take(row_indices), COLUMNS["document"].take(row_indices))
    assert overlap.equals(expected["overlap"].take(row_indices).combine_chunks())
