"""Looks up the Beta priors of smoothed click rates, which `prior_fitting` fits for each group and day."""

import numpy as np

from jobs.feature_table.aggregations.arrays import Arrays
lazy from jobs.kernels.search import update_exact_matches

# For days that start without labels: a rate of 5% with the weight of ten impressions.
DEFAULT_PRIOR = (0.5, 9.5)
GLOBAL_GROUP = 0


def lookup_priors(priors: Arrays, days: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's (a, b): its group's prior for its day, else the global one, else `DEFAULT_PRIOR`."""
    indices = np.full(len(days), -1)
    for row_groups in [np.full(len(days), GLOBAL_GROUP), *([] if groups is None else [groups])]:
        update_exact_matches(priors["group"], priors["day"], row_groups, days, indices)
    # The index -1 selects the default.
    a, b = (np.concatenate([priors[name], [default]]) for name, default in zip("ab", DEFAULT_PRIOR, strict=True))
    return a[indices], b[indices]
