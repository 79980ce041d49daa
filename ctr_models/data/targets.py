"""The outcomes that a network learns beside the click: their kinds, transforms and calibrators."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from ctr_models.common.calibration import Calibrator, MeanCalibrator, apply_signed_log
from ctr_models.common.columns import to_float64, to_int64
from ctr_models.data.row_filter import RowFilter, scan_rows
from ctr_models.data.weighting import RowWeighting
from schemas.errors import UserError
from schemas.manifest import LABEL_COLUMN, Manifest, get_outcome_column
from schemas.training import TargetConfig, TargetKind

SCORE_COLUMN = "score"

# Only a `MeanCalibrator` has required fields, so it must be tried first.
TargetCalibrator = Annotated[MeanCalibrator | Calibrator, Field(union_mode="left_to_right")]


class Target(BaseModel, frozen=True):
    """A `TargetConfig` with its statistics on the training rows. Its fields are stored in bundles.

    `offset + scale * output` converts the output of its head to a logit, or to the signed log of a numeric value. With
    `after_click`, the head and the calibrator are conditional on a click.
    """

    name: str
    kind: TargetKind
    weight: float
    after_click: bool
    auxiliary: bool
    offset: float
    scale: float
    minimum: float
    maximum: float
    known_fraction: float  # The weighted fraction of the rows (clicked rows, with `after_click`) that have a value.
    calibrator: TargetCalibrator | None = None  # None if `auxiliary`, and until training ends.

    @property
    def column(self) -> str:
        return get_outcome_column(self.name)

    @property
    def score_column(self) -> str:
        return get_score_column(self.name)

    def get_values(self, rows: pa.Table) -> np.ndarray:
        """Return the values [N] that `score_column` predicts, with NaN where the outcome is null or infinite."""
        values = _read_outcome(rows, self.name)
        if self.kind == "binary":
            values = values.clip(0, 1)
        return np.where(to_int64(rows[LABEL_COLUMN]), values, 0) if self.after_click else values

    def encode_values(self, values: np.ndarray) -> np.ndarray:
        """Return the labels of the head's loss, with 0 for NaN."""
        return np.nan_to_num(values if self.kind == "binary" else (apply_signed_log(values) - self.offset) / self.scale)

    def fit_calibrator(
        self, outputs: np.ndarray, values: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> TargetCalibrator:
        """Fit on the head's `outputs` for validation rows, whose `values` are from `get_values`."""
        mask = ~np.isnan(values) & (weights > 0) & ((labels > 0) | (not self.after_click))
        predictions = self._decode_outputs(outputs[mask])
        if self.kind == "binary":
            return Calibrator.fit(predictions, values[mask], weights=weights[mask])
        return MeanCalibrator.fit(predictions, values[mask], weights[mask], is_signed=self.minimum < 0)

    def predict_values(self, outputs: np.ndarray) -> np.ndarray:
        """Return the calibrated probabilities or expected values. With `after_click`, they are given a click."""
        assert self.calibrator, f"target '{self.name}' has no calibrator"
        if isinstance(self.calibrator, Calibrator):
            return self.calibrator.predict_probabilities(self._decode_outputs(outputs))
        return self.calibrator.predict_means(self._decode_outputs(outputs))

    def _decode_outputs(self, outputs: np.ndarray) -> np.ndarray:
        predictions = self.offset + self.scale * outputs.astype(np.float64)
        if self.kind == "binary":
            return predictions
        return predictions.clip(*apply_signed_log(np.array([self.minimum, self.maximum])))


def get_score_column(target_name: str) -> str:
    return f"{SCORE_COLUMN}_{target_name}"


def get_output_targets(targets: Sequence[Target]) -> list[Target]:
    """Return those that are not auxiliary. They precede the others in a network's heads."""
    return [target for target in targets if not target.auxiliary]


def _read_outcome(rows: pa.Table, name: str) -> np.ndarray:
    values = to_float64(rows[get_outcome_column(name)])
    return np.where(np.abs(values) <= np.finfo(np.float32).max, values, np.nan)  # Batches hold float32.


class _OutcomeStatistics:
    """Accumulates the weighted moments and the range of one outcome."""

    def __init__(self, config: TargetConfig) -> None:
        self._config = config
        self._total_weight, self._moments = 0.0, np.zeros(3)  # The sums of weight * signed log ** (0, 1, 2).
        self._minimum, self._maximum = math.inf, -math.inf
        self._non_binary_value: float | None = None

    def add_rows(self, rows: pa.Table, weights: np.ndarray) -> None:
        if self._config.after_click:
            weights = weights * to_int64(rows[LABEL_COLUMN])
        self._total_weight += weights.sum()
        values = _read_outcome(rows, self._config.name)
        mask = ~np.isnan(values) & (weights > 0)
        values, weights = values[mask], weights[mask]
        logs = apply_signed_log(values)
        self._moments += [weights.sum(), (weights * logs).sum(), (weights * logs**2).sum()]
        self._minimum, self._maximum = values.min(initial=self._minimum), values.max(initial=self._maximum)
        if len(non_binary_values := values[(values != 0) & (values != 1)]):
            self._non_binary_value = non_binary_values[0]

    def make_target(self, previous: Target | None) -> Target:
        """Keep the kind and the transform of `previous`, whose head a warm start continues to train."""
        config, known_weight = self._config, self._moments[0]
        inferred_kind: TargetKind = "binary" if self._non_binary_value is None else "numeric"
        kind = previous.kind if previous else config.kind or inferred_kind
        if kind == "binary" != inferred_kind and (config.kind or not config.auxiliary):
            raise UserError(
                f"model.targets: '{config.name}' is binary, but has the value {self._non_binary_value:g}. Convert it "
                "to 0 or 1, or set `kind: numeric` and train from scratch."
            )
        if not (known_weight or config.auxiliary):
            raise UserError(
                f"model.targets: '{config.name}' is null in all {'clicked ' * config.after_click}training rows. "
                "Check impressions.outcomes, or remove the target."
            )
        offset, scale = (previous.offset, previous.scale) if previous else self._compute_transform(kind)
        return Target(
            **config.model_dump(exclude={"kind"}),
            kind=kind,
            offset=offset,
            scale=scale,
            minimum=self._minimum if known_weight else 0,
            maximum=self._maximum if known_weight else 0,
            known_fraction=known_weight / self._total_weight,
        )

    def _compute_transform(self, kind: TargetKind) -> tuple[float, float]:
        """Return the (offset, scale) with which an output of 0 predicts the mean."""
        known_weight, log_sum, squared_log_sum = self._moments
        if kind == "binary":
            positive_weight = log_sum / math.log(2)
            return math.log((positive_weight + 0.5) / (known_weight - positive_weight + 0.5)), 1.0
        if not known_weight:
            return 0.0, 1.0
        mean = log_sum / known_weight
        variance = squared_log_sum / known_weight - mean**2
        return mean, math.sqrt(variance) if variance > 1e-12 * mean**2 else 1.0


def fit_targets(
    configs: Sequence[TargetConfig],
    manifest: Manifest,
    train_filter: RowFilter,
    weighting: RowWeighting,
    previous_targets: Sequence[Target] = (),
) -> list[Target]:
    """Scan the training rows' outcomes. `previous_targets` are those of the warm-start bundle."""
    if not configs:
        return []
    statistics = {config.name: _OutcomeStatistics(config) for config in configs}
    columns = [LABEL_COLUMN, *weighting.columns, *map(get_outcome_column, statistics)]
    for rows in scan_rows(manifest, train_filter, columns):
        weights = weighting.compute_weights(rows, decay=True)
        for outcome_statistics in statistics.values():
            outcome_statistics.add_rows(rows, np.ones(len(rows)) if weights is None else weights)
    previous_by_name = {target.name: target for target in previous_targets}
    return [statistics[name].make_target(previous_by_name.get(name)) for name in statistics]
