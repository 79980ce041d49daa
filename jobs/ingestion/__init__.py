"""Ingestion of raw files into typed, append-only Delta tables.

Each module or package imports only those listed after it. Only the first three use an engine.

    pipeline          the entry points: ingest, retract, read a file to score
    table_ingestion   stages and commits the next version of one table
    transforms/       transforms of relations, from scanning raw files to replacing redelivered rows
    history/          append-only bookkeeping: which files to read, retractions, watermarks
    writer            writes Parquet files in the engine's tasks
    formats/          detects file formats, and parses splits into Arrow batches
    casting/          casts raw values to their declared types
    discovery         lists a table's raw files
    records           the record that is stored with each table version
    table_plans       what the spec requires of each table
"""
