"""Point-in-time aggregations on NumPy arrays, independent of the engine and of storage."""
