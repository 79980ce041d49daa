"""Row weights: the column of `impressions.weight`, and the decay of `train.half_life`."""

from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from ctr_models.common.columns import to_float64, to_int64
from ctr_models.data.row_filter import RowFilter, get_timestamps, scan_rows
from schemas.errors import UserError
from schemas.manifest import LABEL_COLUMN, TIME_COLUMN, WEIGHT_COLUMN, Manifest
from schemas.timing import parse_duration


class RowWeighting(BaseModel, frozen=True):
    """weight = `_weight` * 0.5 ** ((end_time - time) / half_life) / mean_weight. It is stored in prepared.json.

    The training rows have a mean weight of 1, so penalties and learning rates do not depend on the weights' unit.
    """

    has_weights: bool = False
    half_life: int | None = None  # In time units.
    end_time: int = 0  # The time of the last training row.
    mean_weight: float = 1.0
    mean_click_weight: float = 1.0  # Of the clicked training rows, after normalization.

    @classmethod
    def fit(cls, manifest: Manifest, train_filter: RowFilter, half_life: str | None) -> Self:
        """Scan the training rows, if they are weighted. Raise UserError if either label has a total weight of 0."""
        weighting = cls(has_weights=manifest.has_weights)
        if half_life:
            end_time = max(get_timestamps(rows).max() for rows in scan_rows(manifest, train_filter, [TIME_COLUMN]))
            weighting = cls(has_weights=manifest.has_weights, half_life=parse_duration(half_life), end_time=end_time)
        if not weighting.columns:
            return weighting
        row_counts, weight_sums = np.zeros(2), np.zeros(2)  # By label.
        for rows in scan_rows(manifest, train_filter, [LABEL_COLUMN, *weighting.columns]):
            labels = to_int64(rows[LABEL_COLUMN])
            row_counts += np.bincount(labels, minlength=2)
            weight_sums += np.bincount(labels, weighting.compute_weights(rows, decay=True), minlength=2)
        if weight_sums.min() <= 1e-12 * weight_sums.max():
            label = weight_sums.argmin()
            remedies = ["check impressions.weight"] * manifest.has_weights + ["raise train.half_life"] * bool(half_life)
            raise UserError(
                f"The {row_counts[label]:,.0f} training rows with label {label} have a total weight of "
                f"{weight_sums[label]:.3g}, and training needs both labels: {', or '.join(remedies)}."
            )
        mean_weight = float(weight_sums.sum() / row_counts.sum())
        mean_click_weight = float(weight_sums[1] / row_counts[1] / mean_weight)
        return weighting.model_copy(update={"mean_weight": mean_weight, "mean_click_weight": mean_click_weight})

    @property
    def columns(self) -> list[str]:
        """The columns that `compute_weights` reads."""
        return [WEIGHT_COLUMN] * self.has_weights + [TIME_COLUMN] * bool(self.half_life)

    def compute_weights(self, rows: pa.Table, decay: bool) -> np.ndarray | None:
        """Return float64 weights [N], or None if all rows count equally. `decay` is for training rows only."""
        weights = to_float64(rows[WEIGHT_COLUMN]) if self.has_weights else None
        if decay and self.half_life:
            decay_factors = np.exp2((get_timestamps(rows) - self.end_time) / self.half_life)
            weights = decay_factors if weights is None else weights * decay_factors
        return None if weights is None else weights / self.mean_weight
