"""Data quality checks on the row counts that a build or a retrieval returns."""
