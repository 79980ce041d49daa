"""Comparison of models and settings that are ranked on validation rows, with paired intervals on test rows."""
