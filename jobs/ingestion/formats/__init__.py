"""Format detection and parsing of delimited text, JSON Lines and Parquet, with Arrow."""
