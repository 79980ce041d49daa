"""Backends of the models that are not a `Network`: boosted trees, batch logistic regression and blends."""
