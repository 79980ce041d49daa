"""Builds the feature table: one row of point-in-time features for each impression.

`builder` extends the table and `retrieval` computes features for rows outside the log. Both call `pipeline`, which
joins and hashes the rows in `inputs` and shuffles them through `stages`, where `aggregations` look up history.
"""
