"""`python -m benchmarks.features.on_pyspark DATA OUTPUT`: the plain job on Spark, in a tuned local session."""

import sys

import pandas as pd
from pyspark.sql import DataFrame

from benchmarks.features.plain_sql import TABLES, build_features
from ctr_models.common.resources import get_core_count
from jobs.engines.spark.session import get_session

# These add to the JVM options of Clickmill's session.
_SQL_SETTINGS = {
    "execution.arrow.pyspark.enabled": "true",
    "parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "shuffle.partitions": str(4 * get_core_count()),
    "autoBroadcastJoinThreshold": "32m",
    # A join whose partitions are all below this size uses a hash join, which needs no sort.
    "adaptive.maxShuffledHashJoinLocalMapThreshold": "64m",
    # Whole-stage codegen puts all features in one method, and the JIT skips methods with more bytecode than this.
    "codegen.hugeMethodLimit": "8000",
}


class SparkRunner:
    def __init__(self, data: str) -> None:
        self.spark = get_session()
        for key, value in _SQL_SETTINGS.items():
            self.spark.conf.set(f"spark.sql.{key}", value)
        for name, (file, schema) in TABLES.items():
            rows = self.spark.read.csv(f"{data}/{file}*.tsv", schema, sep="\t", header=True, quote="")
            rows.createOrReplaceTempView(name)

    def _execute_sql(self, query: str) -> DataFrame:
        return self.spark.sql(query.replace("array_filter(", "filter(").replace("reverse_list(", "reverse("))

    def define_table(self, name: str, query: str, materialize: bool = False) -> None:
        rows = self._execute_sql(query)
        (rows.cache() if materialize else rows).createOrReplaceTempView(name)

    def fetch_frame(self, query: str) -> pd.DataFrame:
        return self._execute_sql(query).toPandas()

    def register_frame(self, name: str, rows: pd.DataFrame) -> None:
        self.spark.createDataFrame(rows).hint("broadcast").createOrReplaceTempView(name)

    def write_parquet(self, query: str, directory: str, by_day: bool) -> None:
        self._execute_sql(query).write.parquet(directory, partitionBy=["day"] if by_day else [])

    def make_tokenize_sql(self, text: str) -> str:
        return rf"regexp_extract_all(lower({text}), r'[\p{{L}}\p{{N}}\p{{M}}]+', 0)"

    def make_params_sql(self, text: str) -> str:
        return f"split(substring({text}, 2, length({text}) - 2), ', (?=[0-9]+:)')"

    def make_struct_sql(self, *fields: str) -> str:
        return f"struct({', '.join(fields)})"


if __name__ == "__main__":
    build_features(SparkRunner(sys.argv[1]), sys.argv[2])
