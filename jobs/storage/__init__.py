"""The store: its directory layout, its lock, its Delta tables and its JSON records."""
