"""Type inference by Spark's analyzer, for expressions that are not on the allowlist."""

import json

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import functions as F
from pyspark.sql import types as T

from jobs.engines.spark.session import get_session
from jobs.kernels.types import format_schema, parse_schema
from schemas.errors import UserError


def infer_spark_type(schema: pa.Schema, text: str) -> pa.DataType:
    """Return the type of the expression `text` on `schema`. Raises UserError unless it is a row-level expression."""
    row_type = T.StructType.fromJson(json.loads(format_schema(schema)))
    rows = get_session().range(0).select(F.lit(None).cast(row_type).alias("row")).select("row.*")
    try:
        # Unlike `select`, `where` rejects aggregates, windows and generators, which would mix or duplicate rows.
        rows.where(F.expr(text).isNull())
        result_schema = rows.select(F.expr(text)).schema
    except AnalysisException as error:
        reason = " ".join(error.getMessage().split("SQLSTATE")[0].split())
        raise UserError(reason) from None
    return parse_schema(result_schema.json()).types[0]
