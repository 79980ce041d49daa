"""Checks on one feature's values.

A day fails only if it differs from every baseline day, and by much more than those differ from each other. That
tolerates ids with high churn, drifting numbers and raw calendar columns. Messages omit the feature's name.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

import numpy as np

from jobs.feature_table.checks.significance import ROWS_PER_OBSERVATION, is_rate_above
from jobs.refreshing.day_validation.checks.baseline import BaselineDay
from jobs.refreshing.day_validation.profiles import SKETCH_SIZE, FeatureProfile
from jobs.storage.quarantine import CheckFailure, FailureReason

Baseline = Sequence[BaselineDay[FeatureProfile]]

_MAX_NULL_RATE_INCREASE = 0.2
# A distribution is compared only if it has this many values.
_MIN_VALUE_COUNT = 100
# Thresholds on `mode_fraction`: a feature is constant from the first, and clearly not constant up to the second.
_CONSTANT_FRACTION, _VARIED_FRACTION = 0.99, 0.9
# Pairs (minimum, fraction): if the histogram intersection of consecutive baseline days is at least `minimum`, a day
# fails if its intersection is below `fraction` of theirs.
_SIMILARITY_LIMITS = ((0.8, 0.5), (0.5, 0.05))
_MIN_OVERLAP_FRACTION = 0.25
_MAX_KS_DISTANCE = 0.6
# If the baseline's median magnitudes are within the first factor, a change by the second factor fails.
_STABLE_SCALE_FACTOR, _MAX_SCALE_FACTOR = 3, 30


def check_feature(day: int, profile: FeatureProfile, baseline: Baseline) -> CheckFailure | None:
    if failure := _check_null_rate(profile, [entry.value for entry in baseline if entry.value.row_count]):
        return failure
    baseline = [entry for entry in baseline if entry.value.value_count >= _MIN_VALUE_COUNT]
    # The variation between days cannot be estimated from a single day.
    if len(baseline) < 2 or profile.value_count < _MIN_VALUE_COUNT:
        return None
    if profile.known_key_rate is not None:
        return _check_known_keys(day, profile, baseline)
    if profile.id_sketch:
        return _check_constant(profile, baseline) or _check_ids(day, profile, baseline)
    return _check_constant(profile, baseline) or _check_numbers(day, profile, baseline)


def _check_null_rate(profile: FeatureProfile, baseline: Sequence[FeatureProfile]) -> CheckFailure | None:
    if not baseline or not profile.row_count:
        return None
    rates = [entry.null_rate for entry in baseline]
    rate, expected = profile.null_rate, max(rates)
    # A sparse feature fails if it loses nearly all of its values.
    max_increase = min(max(_MAX_NULL_RATE_INCREASE, expected - min(rates)), 0.9 * (1 - expected))
    sample_size = min(profile.row_count, sum(entry.row_count for entry in baseline))
    if rate - expected <= max_increase or not is_rate_above(rate, expected, sample_size):
        return None
    message = f"is null in {rate:.1%} of the rows, baseline {expected:.1%}"
    return CheckFailure(reason=FailureReason.NULL_RATE, message=message, value=rate)


def _check_constant(profile: FeatureProfile, baseline: Baseline) -> CheckFailure | None:
    expected = max(entry.value.mode_fraction for entry in baseline)
    if profile.mode_fraction < _CONSTANT_FRACTION or expected > _VARIED_FRACTION:
        return None
    if not is_rate_above(profile.mode_fraction, expected, profile.value_count):
        return None
    message = (
        f"has collapsed to a constant: {profile.mode_fraction:.1%} of its values are equal, baseline {expected:.1%}"
    )
    return CheckFailure(reason=FailureReason.DISTRIBUTION_SHIFT, message=message, value=profile.mode_fraction)


def _check_known_keys(day: int, profile: FeatureProfile, baseline: Baseline) -> CheckFailure | None:
    """Check the fraction of a feedback feature's rows whose key has history."""
    rate = profile.known_key_rate or 0
    baseline_rate = median(entry.value.known_key_rate or 0 for entry in baseline[-3:])
    # Quarantined days add no history, so keys that churn become unknown.
    expected = baseline_rate ** (day - baseline[-1].day)
    if baseline_rate < 0.5 or rate >= 0.1 * expected or not is_rate_above(1 - rate, 1 - expected, profile.value_count):
        return None
    message = f"has unseen ids: {rate:.1%} of the rows have a key with history, baseline {baseline_rate:.1%}"
    return CheckFailure(reason=FailureReason.UNSEEN_IDS, message=message, value=rate)


def _check_ids(day: int, profile: FeatureProfile, baseline: Baseline) -> CheckFailure | None:
    profiles = [entry.value for entry in baseline]
    # A column that is constant within a day, such as a month or a weekend flag, changes all at once.
    if any(entry.mode_fraction >= _CONSTANT_FRACTION or not entry.id_sketch for entry in profiles):
        return None
    retention = _estimate_retention(day, baseline)
    daily_overlap = min(_compute_overlap(*pair) for pair in pairwise(profiles))
    overlap, expected = max(_compute_overlap(profile, entry) for entry in profiles), daily_overlap * retention
    id_count = min(len(entry.id_sketch) for entry in [profile, *profiles])
    is_significant = is_rate_above(1 - overlap, 1 - expected, id_count, rows_per_observation=2)

    daily_similarity = min(_compute_similarity(*pair) for pair in pairwise(profiles))
    similarity = max(_compute_similarity(profile, entry) for entry in profiles)
    has_shifted = any(
        daily_similarity >= min_daily_similarity and similarity < fraction * daily_similarity * retention
        for min_daily_similarity, fraction in _SIMILARITY_LIMITS
    )
    if overlap < _MIN_OVERLAP_FRACTION * expected and (is_significant or has_shifted):
        message = f"has unseen ids: {1 - overlap:.1%} of its ids are new, baseline {1 - daily_overlap:.1%}"
        return CheckFailure(reason=FailureReason.UNSEEN_IDS, message=message, value=1 - overlap)
    if has_shifted:
        message = (
            f"has shifted: its histogram overlaps earlier days' by {similarity:.1%}, baseline {daily_similarity:.1%}"
        )
        return CheckFailure(reason=FailureReason.DISTRIBUTION_SHIFT, message=message, value=similarity)
    return None


def _estimate_retention(day: int, baseline: Baseline) -> float:
    """Estimate the fraction of ids that are still in use after the untrusted days between `baseline` and `day`."""
    first, previous, last = baseline[0], baseline[-2], baseline[-1]
    daily_retention = adjacent_overlap = _compute_overlap(previous.value, last.value)
    if first is not previous and adjacent_overlap:
        ratio = min(1, _compute_overlap(first.value, last.value) / adjacent_overlap)
        daily_retention = ratio ** (1 / (previous.day - first.day))
    # The exponent is doubled because ids with a fixed lifetime expire faster than geometrically.
    return daily_retention ** (2 * (day - last.day - 1))


def _compute_overlap(first: FeatureProfile, second: FeatureProfile) -> float:
    """Return the overlap coefficient of two days' id sets, within the hash range that both sketches cover."""
    sketches = first.id_sketch, second.id_sketch
    limit = min((sketch[-1] for sketch in sketches if len(sketch) == SKETCH_SIZE), default=math.inf)
    left, right = ({value for value in sketch if value <= limit} for sketch in sketches)
    return len(left & right) / max(1, min(len(left), len(right)))


def _compute_similarity(first: FeatureProfile, second: FeatureProfile) -> float:
    """Return the histogram intersection of two days' most frequent ids."""
    return sum(min(fraction, second.top_ids.get(value, 0)) for value, fraction in first.top_ids.items())


def _check_numbers(day: int, profile: FeatureProfile, baseline: Baseline) -> CheckFailure | None:
    baseline = [entry for entry in baseline if entry.value.quantiles]
    if len(baseline) < 2 or not profile.quantiles:
        return None
    profiles = [entry.value for entry in baseline]
    scale, scales = _compute_median_magnitude(profile), [_compute_median_magnitude(entry) for entry in profiles]
    has_stable_scale = max(scales) <= _STABLE_SCALE_FACTOR * min(scales)
    is_rescaled = has_stable_scale and not min(scales) / _MAX_SCALE_FACTOR < scale < max(scales) * _MAX_SCALE_FACTOR

    daily_distance = max(_compute_ks_distance(*pair) for pair in pairwise(profiles))
    is_drifting = len(profiles) == 2 or _compute_ks_distance(profiles[0], profiles[-1]) > 1.5 * daily_distance
    expected = daily_distance * (day - baseline[-1].day if is_drifting else 1)
    sampling_error = math.sqrt(ROWS_PER_OBSERVATION / min(entry.nonzero_count for entry in [profile, *profiles]))
    distance = min(_compute_ks_distance(profile, entry) for entry in profiles)
    is_constant = any(entry.quantiles[0] == entry.quantiles[-1] for entry in profiles)
    if not is_rescaled and (is_constant or distance <= max(_MAX_KS_DISTANCE, 2 * expected) + sampling_error):
        return None
    value, baseline_value = median(profile.quantiles), median(profiles[-1].quantiles)
    message = f"has shifted: its median is {value:.6g}, baseline {baseline_value:.6g} (KS distance {distance:.2f})"
    return CheckFailure(reason=FailureReason.DISTRIBUTION_SHIFT, message=message, value=value)


def _compute_median_magnitude(profile: FeatureProfile) -> float:
    return median(map(abs, profile.quantiles))


def _compute_ks_distance(first: FeatureProfile, second: FeatureProfile) -> float:
    """Return the Kolmogorov-Smirnov statistic of two days' quantiles."""
    points = [*first.quantiles, *second.quantiles]
    left, right = (
        np.searchsorted(entry.quantiles, points, "right") / len(entry.quantiles) for entry in (first, second)
    )
    return float(np.abs(left - right).max())
