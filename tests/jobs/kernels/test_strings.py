"""Case mapping, compared with Spark's."""

import random

import pyarrow as pa

from jobs.kernels.strings import lower_strings, map_distinct, upper_strings
from tests.jobs.expressions.spark_reference import evaluate_on_spark, find_difference, load_rows


def test_case_mapping_of_every_letter_and_of_final_sigmas_equals_sparks(spark, tmp_path):
    generator = random.Random(0)
    characters = [chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    words = ["".join(generator.choices("ΣΣΣΑa1 .,'-_:\u0301\u200d日אİ😀𠀀", k=5)) for _ in range(5000)]
    rows = pa.table({"text": characters + words})
    lower, upper = evaluate_on_spark(load_rows(spark, rows, tmp_path), ["lower(text)", "upper(text)"])
    assert not find_difference(lower_strings(rows["text"]), *lower)
    assert not find_difference(upper_strings(rows["text"]), *upper)


def test_map_distinct_passes_each_value_once():
    arguments = []

    def record_and_upper(values):
        arguments.append(values.to_pylist())
        return upper_strings(values)

    results = map_distinct(record_and_upper, pa.chunked_array([["a", None], ["b", "a"]]))
    assert results.to_pylist() == ["A", None, "B", "A"]
    assert arguments == [["a", "b"]]
