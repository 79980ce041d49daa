"""The promotion gate: compares a challenger with the champion on rows that neither was fitted on.

The first model is compared with `impressions.baseline`, if the spec has one.

The gate fails closed: any condition that prevents the comparison raises `UserError` instead of returning a decision.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum, auto

import numpy as np
import pyarrow as pa

from ctr_models.data.row_filter import RowFilter
from ctr_models.metrics.accumulator import SCORE_COLUMN, MetricAccumulator, Metrics, get_weights
from ctr_models.metrics.alignment import AlignedPredictions
from ctr_models.metrics.intervals import ConfidenceInterval, MetricEstimates, estimate_aligned_metrics
from jobs.analysis.evaluation.baseline import make_baseline_predictions
from jobs.analysis.evaluation.predictions import predict_rows
from jobs.analysis.hash_lookup import ReverseHashLookup
from jobs.refreshing.segments import MIN_SEGMENT_ROWS, SEGMENTS_KEY, SegmentColumn, SegmentResults, compare_segments
from jobs.registry.versions import load_training_spec
from jobs.storage.store import Store
from jobs.training.runs import load_intact_bundle
from schemas.errors import UserError
from schemas.manifest import LABEL_COLUMN, Manifest
from schemas.operations import RefreshConfig
from schemas.spec import Spec

_CALIBRATION_STANDARD_ERRORS = 3
# The minimum fraction of each model's gate rows that must match the other's by key. A new spec may filter rows out.
_MIN_CHALLENGER_COVERAGE = 0.9
_MIN_CHAMPION_COVERAGE = 0.5
_MAX_NAMED_SEGMENTS = 3


class GateReason(StrEnum):
    FIRST_CHAMPION = auto()
    BETTER_LOGLOSS = auto()
    SIMILAR_LOGLOSS = auto()  # The confidence interval of the difference contains 0.
    ALREADY_CHAMPION = auto()
    FORCED = auto()
    WORSE_LOGLOSS = auto()
    WORSE_THAN_BASELINE = auto()
    WORSE_IN_SEGMENT = auto()
    MISCALIBRATED = auto()
    UNDEFINED_AUC = auto()
    NOT_COMPARABLE = auto()


PROMOTION_REASONS = {
    GateReason.FIRST_CHAMPION,
    GateReason.BETTER_LOGLOSS,
    GateReason.SIMILAR_LOGLOSS,
    GateReason.ALREADY_CHAMPION,
    GateReason.FORCED,
}


class InvalidScoresError(UserError):
    """A model has predicted NaN or infinity."""


@dataclass(frozen=True)
class GateDecision:
    reason: GateReason
    message: str  # A clause that follows "Promoted: " or "Not promoted: ".
    metrics: dict[str, float]  # The challenger's metrics on the gate slice.

    @property
    def should_promote(self) -> bool:
        return self.reason in PROMOTION_REASONS


@dataclass(frozen=True)
class GateCandidate:
    """A bundle directory and the feature table that its model reads."""

    bundle: str
    manifest: Manifest

    def predict(self, row_filter: RowFilter, columns: Sequence[str] = ()) -> Iterator[pa.Table]:
        """Yield the batches of `predict_rows`."""
        manifest, scorer = self.manifest, load_intact_bundle(self.bundle)
        try:
            for batch in predict_rows(scorer, manifest, row_filter, columns):
                if not np.isfinite(batch[SCORE_COLUMN].to_numpy()).all():
                    raise InvalidScoresError(f"The bundle {self.bundle} predicts NaN scores.")
                yield batch
        except pa.ArrowInvalid as error:
            raise UserError(f"Cannot read the feature table {manifest.table}: {error}") from None

    def compute_metrics(self, row_filter: RowFilter) -> Metrics:
        accumulator = MetricAccumulator()
        for batch in self.predict(row_filter):
            accumulator.add_batch(batch)
        return accumulator.compute_overall_metrics()


def evaluate_gate(
    challenger: GateCandidate, champion: GateCandidate | None, gate_slice: RowFilter, spec: Spec, store: Store
) -> GateDecision:
    """Score `gate_slice` with both models and decide. `champion` is None only if no model was ever promoted."""
    manifest, keys = challenger.manifest, challenger.manifest.keys
    if champion and sorted(keys) != sorted(champion.manifest.keys):
        raise UserError(f"impressions.key is {keys} for the challenger and {champion.manifest.keys} for the champion.")
    if not champion and spec.impressions.baseline and not manifest.has_baseline:
        raise UserError("Its feature table has no impressions.baseline to compare with. Train a model with this spec.")
    has_reference = champion is not None or manifest.has_baseline
    segment_values = spec.refresh.segment_values if has_reference else {}
    columns = [SegmentColumn(name, values, manifest, gate_slice) for name, values in segment_values.items()]

    accumulator = MetricAccumulator([column.column for column in columns], slice_option=SEGMENTS_KEY)
    predictions, click_weight_sums = AlignedPredictions(2, keys), np.zeros(2)
    for rows in challenger.predict(gate_slice, list(segment_values)):
        segmented_rows = rows
        for column in columns:
            segmented_rows = column.assign_segments(segmented_rows)
        predictions.add_batch(0, rows, accumulator.add_batch(segmented_rows))
        if has_reference and not champion:
            predictions.add_batch(1, make_baseline_predictions(rows))
        click_weight_sums += _sum_click_weights(rows)
    for rows in champion.predict(gate_slice) if champion else ():
        predictions.add_batch(1, rows)

    metrics = accumulator.compute_overall_metrics()
    weight_sum, squared_weight_sum = click_weight_sums
    effective_click_count = weight_sum**2 / squared_weight_sum if squared_weight_sum else 0
    difference = _estimate_difference(predictions, metrics.rows, champion) if has_reference else None
    decision = decide_promotion(metrics, champion is not None, difference, spec.refresh, effective_click_count)
    if not columns:
        return decision
    hash_lookup = ReverseHashLookup(load_training_spec(challenger.bundle, spec), store)
    segments = compare_segments(columns, accumulator, predictions, hash_lookup)
    return _apply_segment_results(decision, segments, "champion" if champion else "baseline")


def _sum_click_weights(rows: pa.Table) -> tuple[float, float]:
    """Return the sum of the clicked rows' weights and that of their squares, for Kish's effective sample size."""
    is_click, weights = rows[LABEL_COLUMN].to_numpy() > 0, get_weights(rows)
    click_weights = np.ones(is_click.sum()) if weights is None else weights[is_click]
    return click_weights.sum(), np.square(click_weights).sum()


def _estimate_difference(
    predictions: AlignedPredictions, row_count: int, champion: GateCandidate | None
) -> ConfidenceInterval | None:
    """Return the paired logloss difference. Raise UserError if the matched rows are too few to rely on."""
    difference = estimate_aligned_metrics(predictions)
    if champion:
        _check_coverage(difference, row_count, champion.manifest)
    elif difference.row_count < min(row_count, MIN_SEGMENT_ROWS):
        raise UserError(
            f"Only {difference.row_count:,} of the {row_count:,} gate rows have a score in impressions.baseline. "
            f"The comparison requires {MIN_SEGMENT_ROWS}."
        )
    if not _get_finite_bounds(difference.logloss):
        raise UserError(
            f"The {difference.row_count:,} gate rows give no confidence interval for the logloss difference."
        )
    return difference.logloss


def _apply_segment_results(decision: GateDecision, segments: SegmentResults, reference: str) -> GateDecision:
    """Reject a model that is worse than `reference` in a segment. An earlier reason for rejection takes precedence."""
    counts = f"{segments.tested_count:,} tested, {segments.untested_count:,} too small"
    if not segments.failures:
        return replace(decision, message=f"{decision.message}; no segment is significantly worse ({counts})")
    descriptions = [
        f"{name} ({interval.value:+.5f}, adjusted 95%: {interval.low:+.5f} to {interval.high:+.5f})"
        for name, interval in list(segments.failures.items())[:_MAX_NAMED_SEGMENTS]
    ]
    message = f"its logloss is worse than the {reference}'s in {', '.join(descriptions)}"
    if unnamed_count := len(segments.failures) - len(descriptions):
        message += f" and {unnamed_count:,} more"
    if decision.should_promote:
        return GateDecision(GateReason.WORSE_IN_SEGMENT, message, decision.metrics)
    return replace(decision, message=f"{decision.message}; {message}")


def summarize_metrics(metrics: Metrics) -> dict[str, float]:
    """Return the metrics that the registry stores, omitting undefined ones."""
    values = metrics.model_dump(include={"rows", "clicks", "auc", "logloss", "calibration"}, exclude_none=True)
    return {name: value for name, value in values.items() if math.isfinite(value)}


def decide_promotion(
    metrics: Metrics,
    has_champion: bool,
    logloss_difference: ConfidenceInterval | None,
    config: RefreshConfig,
    effective_click_count: float | None = None,
) -> GateDecision:
    """Decide from the challenger's `metrics` and `logloss_difference`, its logloss minus the champion's.

    Without a champion, the difference is from the baseline, or None. `effective_click_count` replaces the click count
    in the calibration test if the rows have weights.
    """
    summary = summarize_metrics(metrics)
    if not {"auc", "logloss", "calibration"} <= summary.keys():
        message = f"AUC is undefined on the gate's {metrics.rows:,} rows with {metrics.clicks:,} clicks"
        return GateDecision(GateReason.UNDEFINED_AUC, message, summary)
    if _is_miscalibrated(summary["calibration"], effective_click_count or metrics.clicks, config):
        message = f"its calibration is out of range: it predicts {summary['calibration']:.2f} times the observed clicks"
        return GateDecision(GateReason.MISCALIBRATED, message, summary)
    if not has_champion and logloss_difference is None:
        message = f"there is no champion to compare with, and its AUC is {metrics.auc:.4f}"
        return GateDecision(GateReason.FIRST_CHAMPION, message, summary)
    bounds, reference = _get_finite_bounds(logloss_difference), "champion" if has_champion else "baseline"
    if logloss_difference is None or not bounds:
        return GateDecision(GateReason.NOT_COMPARABLE, f"it cannot be compared with the {reference} by key", summary)
    low, high = bounds
    if low > 0:
        reason, comparison = GateReason.WORSE_LOGLOSS, "worse"
    elif high < 0:
        reason, comparison = GateReason.BETTER_LOGLOSS, "better"
    else:
        reason, comparison = GateReason.SIMILAR_LOGLOSS, "no worse"
    if not has_champion:
        reason = GateReason.WORSE_THAN_BASELINE if low > 0 else GateReason.FIRST_CHAMPION
    summary[f"logloss_less_{reference}"] = logloss_difference.value
    estimate = f"{logloss_difference.value:+.5f}, 95%: {low:+.5f} to {high:+.5f}"
    return GateDecision(reason, f"its logloss is {comparison} than the {reference}'s ({estimate})", summary)


def _is_miscalibrated(calibration: float, click_count: float, config: RefreshConfig) -> bool:
    """Whether `calibration`, predicted over observed clicks, is out of range and differs significantly from 1."""
    predicted_click_count = calibration * click_count
    # The calibrator was fitted on the validation slice, whose variance adds to the gate slice's.
    standard_error = math.sqrt(predicted_click_count * (1 + config.gate_share / config.valid_share))
    is_significant = abs(predicted_click_count - click_count) > _CALIBRATION_STANDARD_ERRORS * standard_error
    return is_significant and not 1 / config.calibration_factor <= calibration <= config.calibration_factor


def _get_finite_bounds(interval: ConfidenceInterval | None) -> tuple[float, float] | None:
    if interval is None or interval.low is None or interval.high is None:
        return None
    return (interval.low, interval.high) if math.isfinite(interval.high - interval.low) else None


def _check_coverage(difference: MetricEstimates, challenger_row_count: int, champion_manifest: Manifest) -> None:
    matched_count = difference.row_count
    total_count = matched_count + difference.unmatched_row_count
    if matched_count < max(1, _MIN_CHALLENGER_COVERAGE * challenger_row_count, _MIN_CHAMPION_COVERAGE * total_count):
        raise UserError(
            f"Only {matched_count:,} of the {total_count:,} gate rows match by key. The champion's feature table "
            f"{champion_manifest.table} is stale, or the two specs differ in their row filters or keys."
        )
