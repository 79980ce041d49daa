"""Data validation of each day before its labels enter the feature table.

`validator` drives the build, `state` tracks each day's result, `checker` selects baselines, and `checks` holds the
statistical tests. The other modules compute the statistics that those tests read.
"""
