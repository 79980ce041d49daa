"""Predictors, which load a bundle's weights and compute logits, and batch prediction. No training code is imported."""
