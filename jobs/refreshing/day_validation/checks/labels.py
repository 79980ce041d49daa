"""Checks on a day's labels. Each `baseline` lists the same statistic on trusted days, nearest last."""

import math
from collections.abc import Sequence
from statistics import median

from jobs.feature_table.checks.significance import is_rate_above
from jobs.storage.quarantine import CheckFailure, FailureReason
from schemas.impressions import ClicksConfig
from schemas.operations import RefreshConfig

# Significance thresholds in standard errors. Clicks are correlated, so their variance exceeds the binomial one.
_CTR_DEVIATIONS, _AUC_DEVIATIONS = 4, 2
_MIN_EXPECTED_CLICK_COUNT = 5
_MAX_UNMATCHED_RATE_INCREASE = 0.15


def _get_expected_range(baseline: Sequence[float]) -> tuple[float, float]:
    """Return the range from the median to the nearest day's value, so that one accepted day sets a new level."""
    return min(median(baseline), baseline[-1]), max(median(baseline), baseline[-1])


def check_ctr(
    labelled_count: int, click_count: int, baseline: Sequence[float], config: RefreshConfig
) -> CheckFailure | None:
    if not labelled_count:
        return CheckFailure(reason=FailureReason.NO_LABELS, message="none of its rows has a label")
    if not click_count and (
        not baseline or labelled_count * _get_expected_range(baseline)[0] >= _MIN_EXPECTED_CLICK_COUNT
    ):
        message = f"none of its {labelled_count:,} labelled rows is a click"
        return CheckFailure(reason=FailureReason.NO_CLICKS, message=message)
    if not baseline:
        return None
    low, high = _get_expected_range(baseline)
    rate = click_count / labelled_count
    expected = min(max(rate, low), high)
    sampling_error = _CTR_DEVIATIONS * math.sqrt(expected * (1 - expected) / labelled_count)
    if low / config.ctr_factor <= rate <= high * config.ctr_factor or abs(rate - expected) <= sampling_error:
        return None
    return CheckFailure(
        reason=FailureReason.CTR_SHIFT, message=f"its CTR is {rate:.3%}, baseline {expected:.3%}", value=rate
    )


def check_auc(
    auc: float, positive_count: int, negative_count: int, baseline: Sequence[float], config: RefreshConfig
) -> CheckFailure | None:
    if not baseline:
        return None
    expected = _get_expected_range(baseline)[0]
    # The standard error of an AUC near 0.5, which bounds that of a higher one.
    standard_error = math.sqrt((positive_count + negative_count + 1) / (12 * positive_count * negative_count))
    if expected - auc <= max(config.auc_loss * (expected - 0.5), _AUC_DEVIATIONS * standard_error):
        return None
    message = f"the champion's AUC drops to {auc:.3f}, baseline {expected:.3f}"
    return CheckFailure(reason=FailureReason.AUC_DROP, message=message, value=auc)


def check_unmatched_clicks(
    clicks: ClicksConfig, rate: float, click_count: int, baseline: Sequence[float]
) -> CheckFailure | None:
    """`rate` is the fraction of `click_count` rows of the click table that match no impression."""
    if not baseline:
        return None
    expected = _get_expected_range(baseline)[1]
    if rate - expected <= _MAX_UNMATCHED_RATE_INCREASE or not is_rate_above(rate, expected, click_count):
        return None
    message = (
        f"{rate:.1%} of its clicks in table '{clicks.table}' match no impression by {', '.join(clicks.on)}, "
        f"baseline {expected:.1%}"
    )
    return CheckFailure(reason=FailureReason.UNMATCHED_CLICKS, message=message, subject=clicks.table, value=rate)
