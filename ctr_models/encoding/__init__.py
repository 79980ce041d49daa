"""Encoders, fitted on the training rows, that map feature columns to weighted embedding indices."""
