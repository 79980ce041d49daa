"""Evaluation of one trained model on its test rows."""
