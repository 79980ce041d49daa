"""The Spark engine: its session, worker daemon, shuffle and expression checks."""
