"""Seeded columns of every Spark type, and the comparison of a kernel's results with Spark's."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema

ROW_COUNT = 600
_TEXT_PIECES = [
    *(
        "red",
        "Lamp",
        "7",
        "3.5",
        "x" * 33,
        "Шина",
        "ЁЛКА",
        "İstanbul",
        " ΟΔΟΣ ",
        "Straße",
        "e\u0301",
        "हिन्दी",
        "عربى",
        "한국어",
    ),
    *(
        "日本語",
        "カタカナ",
        "ー",
        "ภาษาไทย",
        "𠀀",
        "𐐀",
        "😀",
        "²",
        "_",
        "-",
        "'",
        '"',
        "\\",
        "/",
        "\x00",
        "\x1f",
        "\x7f",
    ),
    *(" ", "  ", "\t", "\n", "\x0b", "\x0c", "\r", "\x08", "\xa0", "\u2028", ",", ",", ", ", " , ", "|", "||", "."),
]
_SPECIAL_FLOATS = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 7.0, 1e7, 1e-4, 2.0**53, 2.0**63, -(2.0**63), 1e19]


def make_texts(generator, count=ROW_COUNT, pieces=_TEXT_PIECES):
    piece_counts = generator.choice([0, 1, 2, 3, 5, 12, 90], count)
    return ["".join(pieces[index] for index in generator.integers(len(pieces), size=size)) for size in piece_counts]


def add_nulls(generator, values):
    """Set a tenth of `values` to null, keeping the data under them."""
    validity = pa.array(generator.random(len(values)) > 0.1).buffers()[1]
    return pa.Array.from_buffers(values.type, len(values), [validity, *values.buffers()[1:]])


def make_lists(generator, elements):
    """Return lists of up to 5 random `elements`. A tenth of the lists are null."""
    is_null = generator.random(ROW_COUNT) < 0.1
    offsets = np.concatenate([[0], np.cumsum(generator.integers(6, size=ROW_COUNT) * ~is_null)])
    elements = elements.take(generator.integers(len(elements), size=offsets[-1]))
    return pa.ListArray.from_arrays(offsets, elements, mask=pa.array(is_null))


def make_scalar_columns(generator):
    columns = {"boolean": pa.array(generator.random(ROW_COUNT) < 0.5)}
    for dtype in (np.int8, np.int16, np.int32, np.int64):
        limits = np.iinfo(dtype)
        integers = generator.integers(limits.min, limits.max, ROW_COUNT, dtype)
        columns[dtype.__name__] = pa.array(integers >> generator.integers(limits.bits, size=ROW_COUNT, dtype=dtype))
    for name, minimum in (("near_zero", -5), ("near_minimum", -(2**63)), ("near_maximum", 2**63 - 20)):
        columns[name] = pa.array(generator.integers(20, size=ROW_COUNT) + minimum)
    numbers = generator.normal(size=ROW_COUNT) * 10.0 ** generator.integers(-8, 22, ROW_COUNT)
    numbers[::3] = generator.choice(_SPECIAL_FLOATS, ROW_COUNT // 3)
    columns |= {"float32": pa.array(numbers.astype(np.float32)), "float64": pa.array(numbers)}
    for precision, scale in ((9, 2), (18, 10), (20, 0), (38, 4), (38, 30)):
        decimals = [_make_decimal(generator, precision, scale) for _ in range(ROW_COUNT)]
        columns[f"decimal_{precision}_{scale}"] = pa.array(decimals, pa.decimal128(precision, scale))
    # From about 16,000 BC to AD 20,000, with more values close to 1970.
    ticks = generator.integers(-(2**59), 2**59, ROW_COUNT) >> generator.integers(12, size=ROW_COUNT)
    columns["date"] = pa.array((ticks // 86_400_000_000).astype(np.int32), pa.date32())
    columns["timestamp"] = pa.array(ticks, pa.timestamp("us", "UTC"))
    columns["timestamp_ntz"] = pa.array(ticks // 1000 * 1000, pa.timestamp("us"))
    columns["string"] = pa.array(make_texts(generator))
    columns["binary"] = pa.array([generator.bytes(size) for size in generator.integers(100, size=ROW_COUNT)])
    return {name: add_nulls(generator, values) for name, values in columns.items()}


def make_nested_columns(generator, scalars):
    columns = {f"list_{name}": make_lists(generator, scalars[name]) for name in ("int64", "float64", "string")}
    fields = {name: scalars[name] for name in ("int32", "string", "timestamp")} | {"list": columns["list_float64"]}
    is_null = pa.array(generator.random(ROW_COUNT) < 0.1)
    columns["struct"] = pa.StructArray.from_arrays(list(fields.values()), list(fields), mask=is_null)
    columns["list_struct"] = make_lists(generator, columns["struct"])
    columns["list_list"] = make_lists(generator, columns["list_string"])
    for name in ("string", "int64", "date"):
        keys = scalars[name].drop_null().unique()
        lists = make_lists(generator, scalars["float64"])
        entry_keys = keys.take(np.arange(len(lists.values)) % len(keys))
        offsets = pa.array(lists.offsets.to_numpy())
        columns[f"map_{name}"] = pa.MapArray.from_arrays(offsets, entry_keys, lists.values, mask=lists.is_null())
    return columns


def _make_decimal(generator, precision, scale):
    """Return an integer, a number just above one, or a number with random digits."""
    sign = generator.choice(["", "-"])
    if generator.random() < 0.4:
        digits = f"{generator.integers(300)}{generator.integers(2):0{scale}}" if scale else generator.integers(300)
    else:
        digits = "".join(map(str, generator.integers(10, size=generator.integers(precision) + 1)))
    return Decimal(f"{sign}{digits}E-{scale}")


def evaluate_in_spark(spark, columns, expressions):
    """Return a table with the named Spark `expressions`, evaluated on the named Arrow `columns`."""
    table = pa.table(columns)
    rows = spark.createDataFrame(table, from_arrow_schema(table.schema, prefer_timestamp_ntz=True))
    return rows.select(*(expression.alias(name) for name, expression in expressions.items())).toArrow()


def assert_kernel_equals(kernel, columns, expected):
    """Check `kernel(*columns)` on whole arrays, on a short slice, on chunks and on empty inputs."""
    expected_values = expected.to_pylist()
    layouts = [
        (columns, expected_values),
        ([column[11:50] for column in columns], expected_values[11:50]),
        ([pa.chunked_array([column[3:9], column[9:]]) for column in columns], expected_values[3:]),
        ([column[:0] for column in columns], []),
        ([pa.chunked_array([], column.type) for column in columns], []),
    ]
    for arguments, expected_rows in layouts:
        result = kernel(*arguments)
        result = pa.array(result) if isinstance(result, np.ndarray) else result
        result.validate(full=True)
        assert result.type == expected.type or result.type.value_type == expected.type.value_type
        assert result.to_pylist() == expected_rows


_generator = np.random.default_rng(0)
SCALAR_COLUMNS = make_scalar_columns(_generator)
NESTED_COLUMNS = make_nested_columns(_generator, SCALAR_COLUMNS)
ALL_COLUMNS = SCALAR_COLUMNS | NESTED_COLUMNS
