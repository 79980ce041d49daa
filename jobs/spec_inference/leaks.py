"""Detects columns that probably leak the label. Each function returns the reason, or None."""

import numpy as np
import pandas as pd
import pyarrow as pa

from jobs.analysis.screening.indicators import encode_indicators
from jobs.analysis.screening.statistics import compute_out_of_fold_log_odds, compute_univariate_auc, detect_leak
from jobs.spec_inference import naming

_OUTCOME_KEYWORDS = [
    "click", "clicks", "clicked", "ctr", "conversion", "conversions", "converted", "purchase", "purchased", "purchases",
    "revenue", "dwell", "scroll", "bounce", "bounced", "next", "after", "later", "future", "installed", "ordered",
]  # fmt: skip
_OUTCOME_PHRASES = ("read time", "time on", "watch time", "time spent", "post click")
_PRE_IMPRESSION_KEYWORDS = [
    "prev", "previous", "prior", "past", "hist", "historical", "history", "before", "predicted", "expected",
]  # fmt: skip
_TOTAL_KEYWORDS = ["total", "lifetime"]


def detect_leak_by_name(name: str, is_in_joined_table: bool) -> str | None:
    if naming.contains_keyword(name, _PRE_IMPRESSION_KEYWORDS):
        return None
    spaced_name = " ".join(naming.split_words(name))
    if naming.contains_keyword(name, _OUTCOME_KEYWORDS) or any(phrase in spaced_name for phrase in _OUTCOME_PHRASES):
        return "its name suggests an outcome of the impression"
    if is_in_joined_table and naming.contains_keyword(name, _TOTAL_KEYWORDS):
        return "a total in a joined table usually includes future events"
    return None


def detect_leak_by_values(values: pd.Series, labels: pd.Series, is_numeric: bool) -> str | None:
    """Apply the univariate test of `clickmill screen` to the labelled rows of the sample."""
    is_labelled = labels.notna().to_numpy()
    values, outcomes = values[is_labelled], labels[is_labelled].to_numpy(np.int8)
    if not 0 < outcomes.sum() < len(outcomes):
        return None
    if is_numeric:
        column = pa.array(values.to_numpy(float, na_value=np.nan))
    else:
        codes = pd.factorize(values)[0]
        column = pa.array(codes, mask=codes < 0)
    indicators = encode_indicators(pa.chunked_array([column]))
    log_odds = compute_out_of_fold_log_odds(indicators, outcomes)
    return detect_leak(indicators, outcomes, compute_univariate_auc(indicators, log_odds, outcomes))


def detect_future_timestamps(times: pd.Series, impression_times: pd.Series) -> str | None:
    future_fraction = (times > impression_times).sum() / max(1, (times.notna() & impression_times.notna()).sum())
    return f"{future_fraction:.0%} of its timestamps are after the impression" if future_fraction > 0.01 else None
