"""Hyperparameter search with Optuna, on validation rows only."""
