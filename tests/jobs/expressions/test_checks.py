"""Overflow and conversion checks, compared with precomputed values."""

from datetime import date

import pandas as pd
import pytest

from jobs.engines.projection import plan_expression
from jobs.engines.spark.analysis import infer_spark_type
from jobs.expressions.checks import add_checks
from jobs.expressions.evaluator import UnsupportedExpressionError, evaluate_expression, infer_type
from jobs.feature_table.builder import build_features
from jobs.feature_table.catalog import load_row_counts
from jobs.kernels.types import parse_schema
from jobs.storage.store import Store
from schemas.errors import UserError
from tests.jobs.feature_table.random_logs import START, make_spec, read_table

ROW = """
    3000 AS a, 1000000 AS b, 0 AS zero, int(NULL) AS missing, -2147483648 AS lowest, 9000000000000000000 AS huge,
    'abc' AS word, '12' AS digits, '' AS blank, '2024-03-01' AS day, double('NaN') AS nan,
    array('1', 'x') AS words, array(2000000000, 2000000000) AS numbers, map('k', 'x') AS pairs
"""
OVERFLOW, CONVERSION = "overflows", "cannot convert"

EXPECTED_VALUES = {
    "a * b": 3_000_000_000,
    "-(a * b) + 1 AS renamed": -2_999_999_999,
    "if(a * b > 0, a * a * a, 0) / 2": 13_500_000_000,
    "case when a > 0 then cast(a * b as double) end": 3e9,
    "unix_seconds(timestamp_seconds(86400 * a))": 259_200_000,
    "hash(a + 1) = hash(3001)": True,
    "date_add(date(day), a - 2999)": date(2024, 3, 2),
    "date(day) + (a - 2999)": date(2024, 3, 2),
    "round(1.25D, 2 - 1)": 1.3,
    "a / zero": None,
    "a % zero + a div zero": None,
    "numbers[5] + element_at(numbers, 9)": None,
    "log(zero)": None,
    "missing * b": None,
    "int(blank)": None,
    "int('1.9') + digits::int": 13,
    "parse_json(to_json(struct(a))):a::int + 1": 3001,
    "interval 1 year div interval 1 month": 12,
    "digits * 2": 24,
    "digits > 3": True,
    "digits || a + 1": 123_001,
    "try_cast(word as int)": None,
    "try_multiply(a, b)": None,
    "int(word) is not null": False,
    r"word rlike '^\\d+$' and int(word) > 0": False,
    "word = 'abc' or int(word) > 0": True,
    "case word when 'abc' then 0 else int(word) end": 0,
    "coalesce(a, int(word))": 3000,
    "coalesce(to_date(day, 'dd/MM/yyyy'), to_date(day))": date(2024, 3, 1),
    "transform(words, (w, i) -> if(w = 'x', i, int(W)))": [1, 1],
    "aggregate(numbers, 0L, (total, n) -> total + n, total -> total * 2)": 8_000_000_000,
    "datediff(HOUR, day, day)": 0,
    "date(day) + interval 1 day > day": True,
}
EXPECTED_FAILURES = {
    "huge + huge": OVERFLOW,
    "a * b * huge": OVERFLOW,
    "hash(a * b)": OVERFLOW,
    "hash(-lowest)": OVERFLOW,
    "abs(lowest)": OVERFLOW,
    "int(huge)": OVERFLOW,
    "a::tinyint::string": OVERFLOW,
    "cast(nan as int)": OVERFLOW,
    "timestamp_seconds(huge)": OVERFLOW,
    "cast(huge as decimal(38, 0)) * huge * huge": OVERFLOW,
    "aggregate(numbers, 0, (total, n) -> total + n)": OVERFLOW,
    "zip_with(numbers, numbers, (x, y) -> x + y)": OVERFLOW,
    "array_sort(numbers, (x, y) -> x + y)": OVERFLOW,
    "cast(b as decimal(4, 1))": CONVERSION,
    "coalesce(cast(word as int), 0)": CONVERSION,
    "try_cast(double(word) as int)": CONVERSION,
    "boolean(word)": CONVERSION,
    "word * 2": CONVERSION,
    "sqrt(word)": CONVERSION,
    "word = 1": CONVERSION,
    "word between 1 and 2": CONVERSION,
    "year(word)": CONVERSION,
    r"to_timestamp(word, 'yyyy\'T\'')": CONVERSION,
    "cast(words as array<int>)": CONVERSION,
    "cast(struct(word) as struct<n: int>)": CONVERSION,
    "filter(words, w -> exists(numbers, n -> int(w) > n))": CONVERSION,
    "transform_values(pairs, (k, v) -> int(v))": CONVERSION,
}


# The expressions above that are not on the allowlist contain one of these.
SPARK_ONLY_SYNTAX = (
    "hash(", "parse_json(", "interval 1", "aggregate(", "(HOUR,", "zip_with(", "array_sort(", "struct(",
    "transform_values(",
)  # fmt: skip


@pytest.fixture
def frame(spark):
    return spark.sql(f"SELECT {ROW}")


def assert_expected_results(results):
    """`results` has the value and the failure description of each expression."""
    for expression, (value, failure) in results.items():
        if expression in EXPECTED_VALUES:
            assert (value, failure) == (EXPECTED_VALUES[expression], None), expression
        else:
            assert EXPECTED_FAILURES[expression] in (failure or ""), expression


def test_checks_on_spark_keep_exact_values_and_describe_failures(frame):
    schema, expressions, texts = parse_schema(frame.schema.json()), [*EXPECTED_VALUES, *EXPECTED_FAILURES], []
    for expression in expressions:
        checked = add_checks(schema, expression, keep_type=False, infer_type=infer_spark_type)
        texts += [checked.value if expression in EXPECTED_VALUES else "NULL", checked.failure or "NULL"]
    row = frame.selectExpr(*texts).first()
    assert_expected_results(dict(zip(expressions, zip(row[::2], row[1::2], strict=True), strict=True)))


def test_checks_on_the_evaluator_keep_exact_values_and_describe_failures(frame):
    rows, results = frame.toArrow().cast(parse_schema(frame.schema.json())), {}
    for expression in [*EXPECTED_VALUES, *EXPECTED_FAILURES]:
        if any(syntax in expression for syntax in SPARK_ONLY_SYNTAX):
            with pytest.raises(UnsupportedExpressionError):
                infer_type(rows.schema, expression)
            continue
        checked = add_checks(rows.schema, expression, keep_type=False, infer_type=infer_type)
        results[expression] = [evaluate_expression(text or "NULL", rows)[0].as_py() for text in checked]
    assert_expected_results(results)


@pytest.mark.parametrize("expression", ["avg(a)", "lead(a) OVER (ORDER BY b)", "explode(words)", "unknown + 1"])
def test_spark_rejects_what_is_not_a_row_level_expression(frame, expression):
    with pytest.raises(UserError, match="is neither a column nor a row-level expression"):
        plan_expression(parse_schema(frame.schema.json()), expression, "features.value")


SPEC = """
tables:
  log:
    path: log.parquet
    columns: {id: long, at: timestamp, size: int, code: string, click: int}
    derive: {scaled: size * 1000000, code_number: int(code)}
    max_unreadable: 0.5
impressions: {from: log, key: id, time: at, label: click}
history: {refresh: 1d}
features:
  scaled: {number: scaled}
  cube: {number: size * size * size}
"""


def test_failure_rejects_the_row_in_derive_and_raises_in_a_feature(tmp_path):
    rows = {"id": range(5), "at": START, "size": [2000, 3000, 1, 2, 3], "code": ["1", "2", "x", "4", None], "click": 0}
    pd.DataFrame(rows).to_parquet(tmp_path / "log.parquet")
    spec, store = make_spec(text=SPEC), Store(str(tmp_path / "store"))
    table = read_table(build_features(spec, str(tmp_path), store))
    assert {key: (row["scaled"], row["cube"]) for (key,), row in table.items()} == {
        0: (2e9, 8e9),
        3: (2e6, 8),
        4: (3e6, 27),
    }
    assert load_row_counts(spec, store)["set aside: unreadable"] == 2
    with pytest.raises(UserError, match=r"^features\.small: `tinyint\(size\)` overflows \(2000\)"):
        build_features(make_spec("features.small={number: tinyint(size)}", text=SPEC), str(tmp_path), store)
