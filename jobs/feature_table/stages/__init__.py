"""The functions that an engine's tasks run for one batch of days.

Each stage receives the tables of one partition by topic, and yields shuffle blocks for later stages and results for the
driver. `messages` defines the stages, topics and results.
"""
