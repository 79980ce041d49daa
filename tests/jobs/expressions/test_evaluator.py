"""The evaluator, compared with Spark SQL on every function of the allowlist."""

import re
from itertools import batched
from pathlib import Path

import pyarrow as pa
import pytest

from jobs.expressions.checks import add_checks
from jobs.expressions.evaluator import UnsupportedExpressionError, evaluate_expression, evaluate_expressions, infer_type
from jobs.expressions.functions import FUNCTIONS
from jobs.expressions.functions.arrays import HIGHER_ORDER_FUNCTIONS
from jobs.expressions.syntax import Call, parse_term
from schemas.errors import UserError
from tests.jobs.expressions.cases import APPROXIMATE_CASES, EXACT_CASES
from tests.jobs.expressions.spark_reference import evaluate_on_spark, find_difference, load_rows, make_rows

ALLOWLIST = {*FUNCTIONS, *HIGHER_ORDER_FUNCTIONS}
CASES = [*EXACT_CASES, *APPROXIMATE_CASES]
ROWS = make_rows()


def get_checked_texts(expression):
    """Return `expression`, its widened form and its failure check."""
    checked = add_checks(ROWS.schema, expression, keep_type=False, infer_type=infer_type)
    return list(dict.fromkeys(filter(None, [expression, *checked])))


def test_values_types_and_failures_equal_sparks(spark, tmp_path):
    results = {}
    for texts in map(get_checked_texts, CASES):
        results.update(zip(texts, evaluate_expressions(texts, ROWS), strict=True))
    frame, differences = load_rows(spark, ROWS, tmp_path), {}
    for texts in batched(results, 90):
        for text, expected in zip(texts, evaluate_on_spark(frame, texts), strict=True):
            if difference := find_difference(results[text], *expected, max_ulps=int(text in APPROXIMATE_CASES)):
                differences[text] = difference
    assert differences == {}


def test_every_function_on_the_allowlist_is_the_outermost_call_of_a_case():
    terms = [parse_term(case) for case in CASES]
    assert ALLOWLIST - {term.name for term in terms if isinstance(term, Call)} == set()


def test_documented_allowlist_equals_the_code():
    page = (Path(__file__).parents[3] / "docs/expressions.md").read_text()
    table = page.partition("\n## The allowlist\n")[2].partition("\n#")[0]
    cells = (re.split(r"(?<!\\)\|", line)[2] for line in table.splitlines() if line.startswith("|"))
    assert {name.replace("\\", "") for cell in cells for name in re.findall("`(.+?)`", cell)} == ALLOWLIST


def test_regular_expressions_match_equally_in_python_and_re2(monkeypatch):
    expressions, results = [case for case in CASES if re.search("rlike|regexp|split", case, re.IGNORECASE)], []
    for max_bytes in (-1, 2**40):
        monkeypatch.setattr("jobs.expressions.functions.patterns._MAX_PYTHON_BYTES", max_bytes)
        results.append({expression: evaluate_expression(expression, ROWS).to_pylist() for expression in expressions})
    assert results[0] == results[1]


def test_results_do_not_depend_on_slicing_or_chunking():
    chunked_rows = pa.concat_tables([ROWS.slice(7, 2), ROWS.slice(9, 3)])
    for expression in CASES:
        values = evaluate_expression(expression, ROWS)
        assert values.type == infer_type(ROWS.schema, expression), expression
        for rows in (ROWS.slice(7, 5), ROWS.slice(7, 1), chunked_rows, pa.Table.from_batches([], ROWS.schema)):
            expected = values.slice(7, rows.num_rows)
            assert not find_difference(evaluate_expression(expression, rows), values.type, expected), expression


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("soundex(s)", "`soundex` is not on the allowlist"),
        ("timestampadd(HOUR, 1, ts)", "`timestampadd` is not"),
        ("datediff(HOUR, ts, ts)", "`datediff` with a unit"),
        ("price % 2", "`%` of (decimal(6,2), int) is not on the allowlist"),
        ("length(s, s)", "`length` of (string, string)"),
        ("string(bytes)", "`string` of (binary)"),
        ("split(s, t)", "the pattern must be a constant"),
        ("split(s, ',*')", "cannot match the empty string"),
        (r"s rlike r'\p{L}'", "not supported at offset 0"),
        ("s rlike 'a++'", "not supported at offset 2"),
        ("s rlike '[a-z&&[^b]]'", "not supported at offset 0"),
        ("regexp_extract(s, '(?:(a)|b)+')", "not supported at offset 10"),
        ("regexp_extract(s, 'a')", "no group 1"),
        ("element_at(ints, 0)", "the position cannot be 0"),
        ("date_format(ts, 'EEE')", "the pattern can have only"),
        ("date('epoch')", "a date must be written in digits"),
        ("cast(s as varchar(2))", "the type `varchar(2)`"),
        ("+number_text", "`+number_text` is not"),
        ("-1::string", "`-1::string` is not"),
        ("not i in (1) = flag", "is not on the allowlist"),
        ("'a' 'b'", "is not on the allowlist"),
        ("array(1)[0]", "is not on the allowlist"),
        ("s like 'a' escape '!'", "is not on the allowlist"),
        ("i & 1", "`i & 1` is not"),
        ("interval 1 day", "an interval as the result"),
    ],
)
def test_unsupported_expression_is_rejected_without_data(expression, message):
    with pytest.raises(UnsupportedExpressionError, match=re.escape(message)):
        evaluate_expression(expression, ROWS.slice(0, 0))


@pytest.mark.parametrize(
    ("expression", "message"),
    [("prise * 2", "no column 'prise'. Did you mean 'price'?"), ("item.idd", "no field 'idd'. Did you mean 'id'?")],
)
def test_unknown_name_gets_a_suggestion(expression, message):
    with pytest.raises(UserError, match=re.escape(message)):
        infer_type(ROWS.schema, expression)
