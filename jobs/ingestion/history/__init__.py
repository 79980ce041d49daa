"""Bookkeeping for append-only tables. It works on table records and file listings, without an engine."""
