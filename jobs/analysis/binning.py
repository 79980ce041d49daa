"""Quantile binning of numeric columns, with readable bin labels."""

from collections.abc import Sequence

import numpy as np


class QuantileBins:
    """Bins whose edges are the `quantiles` of `values`. With few distinct values, each has its own bin."""

    def __init__(self, values: np.ndarray, quantiles: Sequence[float]) -> None:
        values = values[~np.isnan(values)]
        distinct_values = maxima = np.unique(values)
        if len(distinct_values) > 2 * len(quantiles):
            maxima = np.unique(np.quantile(values, [*quantiles, 1], method="lower"))
        self._edges = maxima[:-1]
        minima = np.append(distinct_values[:1], distinct_values[np.searchsorted(distinct_values, self._edges, "right")])
        self.names = [_format_range(low, high) for low, high in zip(minima, maxima, strict=True)]
        self.distinct_count = len(distinct_values)

    def assign_bins(self, values: np.ndarray) -> np.ndarray:
        """Return each value's index into `names`, or `len(names)` for NaN."""
        return np.where(np.isnan(values), len(self.names), np.searchsorted(self._edges, values))


def _format_range(low: float, high: float) -> str:
    if low == high:
        return f"{low:.10g}"
    digits = 4 if f"{low:.3g}" != f"{high:.3g}" else 10
    low, high = float(f"{low:.{digits}g}"), float(f"{high:.{digits}g}")
    return f"{low:.10g} to {high:.10g}"
