"""Utilities that depend on no other part of `ctr_models`."""
