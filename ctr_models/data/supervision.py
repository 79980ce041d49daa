"""What a labelled batch has beside its inputs: labels, row weights, and the values of the extra targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import to_int64
from ctr_models.data.targets import Target, get_output_targets
from ctr_models.data.weighting import RowWeighting
from schemas.manifest import LABEL_COLUMN


@dataclass(frozen=True)
class SupervisionEncoder:
    """Computes the fields of `Batch` that a loss or a validation reads."""

    weighting: RowWeighting
    targets: Sequence[Target] = ()
    negative_rate: float = 1.0
    sampled_fraction: float = 1.0  # The fraction of the training rows' weight that negative downsampling keeps.

    @property
    def columns(self) -> list[str]:
        return [LABEL_COLUMN, *self.weighting.columns, *(target.column for target in self.targets)]

    def encode_rows(self, rows: pa.Table, training: bool) -> dict[str, np.ndarray]:
        """Return float32 arrays, each with a first dimension of `len(rows)`, by the name of their field."""
        labels = to_int64(rows[LABEL_COLUMN])
        arrays = {"labels": labels}
        if (weights := self.weighting.compute_weights(rows, decay=training)) is not None:
            arrays["weights"] = weights
        if training and self.targets:
            encoded_targets = [self._encode_target(target, rows, labels) for target in self.targets]
            arrays["targets"], arrays["target_weights"] = np.stack(encoded_targets, 2)
        elif output_targets := get_output_targets(self.targets):
            arrays["targets"] = np.stack([target.get_values(rows) for target in output_targets], 1)
        return {name: array.astype(np.float32) for name, array in arrays.items()}

    def _encode_target(self, target: Target, rows: pa.Table, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels of the target's loss, and each row's weight in it before the row weights apply."""
        if not target.after_click:  # Inverse sampling probabilities undo the negative downsampling.
            unclicked_weight, clicked_weight = self.sampled_fraction / self.negative_rate, self.sampled_fraction
        elif target.kind == "binary":
            # The click's logit already accounts for the downsampling. Clicked rows with a null outcome add no loss, so
            # unclicked rows must lose the same fraction of their weight, or the loss would lower p(click).
            unclicked_weight, clicked_weight = target.known_fraction, 1.0
        else:
            unclicked_weight, clicked_weight = 0.0, 1.0
        values = target.get_values(rows)
        weights = target.weight * np.where(labels, clicked_weight, unclicked_weight) * ~np.isnan(values)
        return target.encode_values(values), weights
