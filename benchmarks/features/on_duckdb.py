"""`python -m benchmarks.features.on_duckdb DATA OUTPUT`: the plain job on DuckDB, with DuckDB's hash function."""

import sys
from pathlib import Path

import duckdb
import pandas as pd

from benchmarks.features.plain_sql import TABLES, build_features

_SPARK_FUNCTIONS = """
    SET lambda_syntax = 'ENABLE_SINGLE_ARROW';
    SET preserve_insertion_order = false;
    CREATE MACRO slice(items, start, size) AS list_slice(items, start, size);
    CREATE MACRO sort_array(items, is_asc) AS CASE WHEN is_asc THEN list_sort(items) ELSE list_reverse_sort(items) END;
    CREATE MACRO reverse_list(items) AS list_reverse(items);
    CREATE MACRO array_size(items) AS len(items);
    CREATE MACRO unix_seconds(time) AS epoch(time)::BIGINT;
"""
_DUCKDB_FUNCTION_NAMES = {"xxhash64(": "hash(", "transform(": "list_transform(", "collect_list(": "list("}


class DuckDBRunner:
    def __init__(self, data: str, spill_directory: str) -> None:
        self.database = duckdb.connect(
            config={"temp_directory": spill_directory, "autoinstall_known_extensions": False}
        )
        self.database.execute(_SPARK_FUNCTIONS)
        for name, (file, schema) in TABLES.items():
            columns = dict(column.split() for column in schema.split(", "))
            rows = self.database.read_csv(f"{data}/{file}*.tsv", sep="\t", header=True, quotechar="", columns=columns)
            rows.create_view(name)

    def _execute_sql(self, query: str) -> duckdb.DuckDBPyConnection:
        for spark_name, duckdb_name in _DUCKDB_FUNCTION_NAMES.items():
            query = query.replace(spark_name, duckdb_name)
        return self.database.execute(query)

    def define_table(self, name: str, query: str, materialize: bool = False) -> None:
        self._execute_sql(f"CREATE {'TABLE' if materialize else 'VIEW'} {name} AS {query}")

    def fetch_frame(self, query: str) -> pd.DataFrame:
        return self._execute_sql(query).df()

    def register_frame(self, name: str, rows: pd.DataFrame) -> None:
        self.database.register(name, rows)

    def write_parquet(self, query: str, directory: str, by_day: bool) -> None:
        Path(directory).parent.mkdir(parents=True, exist_ok=True)
        self._execute_sql(f"COPY ({query}) TO '{directory}' (FORMAT parquet{', PARTITION_BY day' * by_day})")

    def make_tokenize_sql(self, text: str) -> str:
        return rf"regexp_extract_all(lower({text}), '[\p{{L}}\p{{N}}\p{{M}}]+')"

    def make_params_sql(self, text: str) -> str:
        return rf"string_split(regexp_replace({text}[2:-2], ', ([0-9]+:)', chr(31) || '\1', 'g'), chr(31))"

    def make_struct_sql(self, *fields: str) -> str:
        return f"struct_pack({', '.join(fields)})"


if __name__ == "__main__":
    build_features(DuckDBRunner(sys.argv[1], f"{sys.argv[2]}.spill"), sys.argv[2])
