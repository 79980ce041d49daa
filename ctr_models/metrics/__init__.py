"""Evaluation metrics for binary classification, computed exactly and in bounded memory."""
