"""Batch scoring of unlabelled rows, with features from the same code that builds the feature table."""
