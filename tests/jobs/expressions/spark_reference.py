"""Seeded rows of edge cases, and the comparison of the evaluator's results with Spark SQL's."""

import math
import random
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq

from jobs.kernels.types import TIMESTAMP, TIMESTAMP_NTZ, format_type, parse_schema

ROW_COUNT = 300
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -2.5, 1.005, 0.1, 1e7, 1e-3, 9.9e-4, 127.5, 2.0**31, 2.0**63, -1e19, 3e38]
FLOATS += [math.nan, math.inf, -math.inf, 1.4e-45, 16777216.0]
NUMBER_TEXTS = """
    |1|-1|+5| 12 |\t7\n|\x7f3|1.9|-1.9|.5|5.|.|-|+.|1e3|1E-2|1e|1d|2.5f|0x1F|0x1.8p1|1_000|1,5|007|-0|-0.0|127|128|32768
    |2147483647|2147483648|-2147483648|9223372036854775807|9223372036854775808|1e39|1e999|0e50|99.95|0.00005|NaN|nan|-nan
    |+NaN|inf|-Infinity|+INF|١٢|１|abc|true| T |no|Y|0|FALSE|1 2|--1|\u00a01|16777217.0000001|00000000000000000000001|
""".replace("\n    ", "").split("|")
TIME_TEXTS = """
    |2024|2024-3|2024-03-01|2024-3-1|2024-02-30|2024-02-29 |2023-02-29|24-03-01|+12024-03-01|-0044-03-15|0000-01-01
    |2024-03-01T|2024-03-01 x|2024-03-01T7|2024-03-01 07:08|2024-03-01 7:8:9|2024-03-01 07:08:09|2024-03-01T07:08:09.5Z
    |2024-03-01 07:08:09.|2024-03-01 07:08:09.123456789|2024-03-01 24:00:00|2024-03-01 23:59:60|2024-03-01 07:08Z
    |2024-03-01 07:08:09+05:30|2024-03-01 07:08:09-8|2024-03-01 07:08:09 +0530|2024-03-01 07:08:09+5:3|20240301
    |2024-03-01 07:08:09+19:00|2024-03-01 07:08:09 UTC+1|2024-03-10 02:30:00 America/New_York|2024-03-01 07:08:09 PST
    |2024-11-03 01:30:00 America/New_York|2024-03-01 07:08:09 Mars|2024-03-01 07:08:09 z|2024-03-01  07:08:09|01/03/2024
    |1/3/2024|31/04/2024|2024-03-01t07:08:09|2024-03-01T07:08:09|2024-03-01 07:08:09.12|1500-06-15 01:02:03|1709276889
    |20240301070809|2024-03-01 07:08:09.1.2|-0000-01-01|2024-13-01|2024-00-10|2024-01-00|2024-03 |2024-03-|+120240301|
""".replace("\n    ", "").split("|")
TEXTS = ["", " ", "a", "abc", " a b ", "a,b,,c", ",a,", "a::b:::c", "A_b%", "x\n", "x\r\n", "N3-1", "N3-1\n", "a\u2028"]
TEXTS += [
    "Straße",
    "İstanbul",
    "ΟΔΟΣ",
    "ΑΣ1Σ Α.Σ",
    "ǅŉﬁ",
    "😀é😀",
    "日本語,テキスト",
    "D12-H3",
    "D9999999999",
    "١٢",
    "a\\b",
    "\u212a",
]
TEXTS += ["{1:'a, b', 22:'я', 3}", "{5:x, , 6:, 7:y}", "logs/2024-03-01/a.csv", "a\tb\x0bc", "it's", "ab\0c"]
DURATION_TEXTS = ["1:02", "25:59", "1:60", "-1:02", " 1:2 ", "1:02:03", "1:02:03.1234567", "1:02:60", "1", "x", ""]
DURATION_TEXTS += ["INTERVAL '1:02' HOUR TO MINUTE", "interval -'1:02:03' hour to second", "INTERVAL '2' HOUR"]
MICROSECONDS = [0, -1, 1, 1709276889_123456, 1709251199_999999, -(10**17), 3 * 10**17, 951782400 * 10**6, -1_500_000]


def make_rows(seed=0):
    """Return columns that each have every edge case of their type, in random combinations."""
    generator = random.Random(seed)

    def make_column(values, data_type):
        values = [*values, None]
        column = values + generator.choices(values, k=ROW_COUNT - len(values))
        generator.shuffle(column)
        return pa.array(column, data_type)

    def make_integers(data_type):
        limit = 2 ** (data_type.bit_width - 1)
        random_values = [generator.randrange(-limit, limit) for _ in range(4)]
        return make_column([0, 1, -1, 2, 3, -7, 100, limit - 1, -limit, *random_values], data_type)

    def make_lists(values, data_type):
        lists = [generator.choices([*values, None], k=generator.randrange(6)) for _ in range(60)]
        return make_column(lists, pa.list_(data_type))

    doubles = [*FLOATS, 5e-324, 1e23, 1.7e308, *(generator.uniform(-99, 99) for _ in range(20))]
    powers = [float(base**exponent) for base in (2, 3, 10) for exponent in range(-12, 48)]
    columns = {
        "tiny": make_integers(pa.int8()),
        "small": make_integers(pa.int16()),
        "i": make_integers(pa.int32()),
        "j": make_integers(pa.int32()),
        "n": make_column(range(-4, 8), pa.int32()),
        "big": make_integers(pa.int64()),
        "f": make_column(FLOATS, pa.float32()),
        "x": make_column(doubles, pa.float64()),
        "y": make_column(FLOATS, pa.float64()),
        "powers": make_column([*powers, 1 + 1e-9, *(generator.expovariate(0.01) for _ in range(100))], pa.float64()),
        "price": make_column(map(Decimal, ["0", "0.05", "-2.5", "1", "9999.99", "-0.45"]), pa.decimal128(6, 2)),
        "wide": make_column(map(Decimal, ["0", "1e-10", "-1.5", "9" * 28, "123456.789"]), pa.decimal128(38, 10)),
        "flag": make_column([True, False], pa.bool_()),
        "other_flag": make_column([True, False], pa.bool_()),
        "s": make_column(TEXTS, pa.string()),
        "t": make_column(TEXTS[:8], pa.string()),
        "number_text": make_column(NUMBER_TEXTS, pa.string()),
        "time_text": make_column(TIME_TEXTS, pa.string()),
        "duration_text": make_column(DURATION_TEXTS, pa.string()),
        "d": make_column([0, -1, 19783, 19782, 11016, -800_000, 3_000_000], pa.date32()),
        "ts": make_column(MICROSECONDS, TIMESTAMP),
        "ntz": make_column(MICROSECONDS, TIMESTAMP_NTZ),
        "ints": make_lists([0, 1, 2, 3, -7, 2**31 - 1], pa.int32()),
        "doubles": make_lists([0.0, -0.0, 1.0, -2.5, math.nan, math.inf], pa.float64()),
        "words": make_lists(["", "a", "abc", "é", "1", "a:0.5", "b:x"], pa.string()),
        "bytes": make_column([b"", b"ab", "é".encode()], pa.binary()),
        "pairs": make_column([[], [("a", 1.0), ("b", None)]], pa.map_(pa.string(), pa.float64())),
        "item": make_column([{"id": 1, "Tag list": ["a", None]}, {"id": None, "Tag list": None}], None),
    }
    return pa.table(columns)


def load_rows(spark, rows, directory):
    """Read `rows` from a file with a session that interprets expressions, because compiling them takes longer."""
    spark = spark.newSession()
    spark.conf.set("spark.sql.codegen.wholeStage", "false")
    spark.conf.set("spark.sql.codegen.factoryMode", "NO_CODEGEN")
    pq.write_table(rows, directory / "rows.parquet")
    return spark.read.parquet(str(directory / "rows.parquet"))


def evaluate_on_spark(frame, texts):
    """Return the type and the values of each of `texts`."""
    selected = frame.selectExpr(*(f"({text}) AS c{index}" for index, text in enumerate(texts)))
    return list(zip(parse_schema(selected.schema.json()).types, selected.toArrow().columns, strict=True))


def _to_comparable(values):
    """Return values that distinguish -0.0 from 0.0, equate NaNs, and cover years that Python's dates do not."""
    if pa.types.is_temporal(values.type):
        values = values.cast(pa.int32() if values.type == pa.date32() else pa.int64())
    elif pa.types.is_list(values.type) and pa.types.is_temporal(values.type.value_type):
        return [_to_comparable(value.values) if value.is_valid else None for value in values]
    return list(map(repr, values.to_pylist()))


def find_difference(actual, expected_type, expected, max_ulps=0):
    """Return None if `actual` equals Spark's result. Otherwise return (row index, actual, expected)."""
    if actual.type != expected_type:
        return None, format_type(actual.type), format_type(expected_type)
    for index, (left, right) in enumerate(zip(_to_comparable(actual), _to_comparable(expected), strict=True)):
        if left == right:
            continue
        is_number = max_ulps and "None" not in (left, right) and math.isfinite(float(right))
        if not (is_number and abs(float(left) - float(right)) <= max_ulps * math.ulp(float(right))):
            return index, left, right
    return None
