"""pandas, Polars, Arrow and Spark DataFrames as input. Each is written to Parquet, and then read like a raw file."""
