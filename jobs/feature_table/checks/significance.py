"""A significance test for the fraction of rows that have a defect, such as a null value or a join miss."""

lazy from scipy.special import betainc

# Rows of one page or user are correlated, so this many rows count as one independent observation.
ROWS_PER_OBSERVATION = 3
# A baseline without any defect does not prove that defects are impossible.
_MIN_BASELINE_RATE = 0.02
_SIGNIFICANCE_LEVEL = 1e-6


def is_rate_above(
    rate: float, baseline_rate: float, row_count: float, rows_per_observation: float = ROWS_PER_OBSERVATION
) -> bool:
    """One-sided binomial test of `rate`, measured on `row_count` rows, against `baseline_rate`."""
    baseline_rate = max(baseline_rate, _MIN_BASELINE_RATE)
    if rate <= baseline_rate:
        return False
    trial_count = row_count / rows_per_observation
    defect_count = rate * trial_count
    return bool(betainc(defect_count, trial_count - defect_count + 1, baseline_rate) < _SIGNIFICANCE_LEVEL)
