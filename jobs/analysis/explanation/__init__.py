"""Explains one impression: its features, their raw values, and their contributions to the score."""
