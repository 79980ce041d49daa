"""Type names and schema JSON, compared with PySpark's."""

import pyarrow as pa
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema

from jobs.kernels.types import format_schema, format_type, parse_schema
from tests.jobs.expressions.spark_reference import make_rows


def test_names_and_json_equal_sparks():
    schema = make_rows().schema
    spark_schema = from_arrow_schema(schema, prefer_timestamp_ntz=True)
    assert format_schema(schema) == spark_schema.json()
    assert parse_schema(spark_schema.json()) == schema
    assert list(map(format_type, schema.types)) == [field.dataType.simpleString() for field in spark_schema]


def test_type_that_arrow_lacks_is_opaque_and_keeps_its_name():
    spark_schema = T.StructType().add("a", T.VariantType()).add("b", T.DayTimeIntervalType())
    schema = parse_schema(spark_schema.json())
    assert all(isinstance(data_type, pa.OpaqueType) for data_type in schema.types)
    assert format_schema(schema) == spark_schema.json()
