"""Casting of raw Arrow columns to the types that a spec declares."""
