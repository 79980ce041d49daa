"""Synthetic prediction tables."""

import numpy as np
import pyarrow as pa


def generate_predictions(row_count=1500, seed=0, decimals=2):
    """Return calibrated predictions in pages of three rows. One user has a third of the pages."""
    rng = np.random.default_rng(seed)
    scores = rng.uniform(0.02, 0.8, row_count).round(decimals)
    pages = np.arange(row_count) // 3
    users = np.where(pages % 3 == 0, 2**62, pages % 40)
    labels = (rng.random(row_count) < scores).astype(np.int8)
    return pa.table({"id": np.arange(row_count), "label": labels, "score": scores, "_user": users, "_page": pages})


def split_into_batches(table, batch_size=170):
    return [table.slice(start, batch_size) for start in range(0, len(table), batch_size)]


def set_columns(table, **columns):
    return pa.table({name: table[name] for name in table.column_names} | columns)


def add_weights(table):
    """Add skewed fractional weights, a tenth of which are 0."""
    rng = np.random.default_rng(1)
    return set_columns(table, _weight=rng.exponential(0.3, len(table)) * (rng.random(len(table)) < 0.9))
