"""Distributed training: launchers, the worker entry point, and process groups."""
