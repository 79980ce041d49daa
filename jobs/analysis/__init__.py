"""Offline analysis: model evaluation, model comparison, feature screening and their reports."""
