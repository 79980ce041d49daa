"""Seeded generators of files in the formats of public datasets, with labels drawn from a known model."""
