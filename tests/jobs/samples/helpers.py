"""Helpers that measure whether a ground-truth effect is present in the generated files."""

import csv

import pandas as pd
from sklearn.metrics import roc_auc_score


def read_tsv(path, names=None):
    """Read every field as a raw string, with no quoting or null handling."""
    return pd.read_csv(path, sep="\t", names=names, dtype=str, keep_default_na=False, quoting=csv.QUOTE_NONE)


def compute_reference_auc(labels, scores):
    return roc_auc_score(labels[scores.notna()], scores.dropna())


def compute_held_out_auc(rows, keys):
    """Return the AUC on odd rows of the CTR by `keys` on even rows."""
    rates = rows.iloc[::2].groupby(keys).label.mean().rename("rate")
    held_out = rows.iloc[1::2].join(rates, on=keys)
    return compute_reference_auc(held_out.label, held_out.rate)
