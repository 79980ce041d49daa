"""The predictor of `blend`."""

from collections.abc import Callable, Iterable
from typing import Self

import numpy as np
import pyarrow as pa

from ctr_models.bundle import PredictFunction, Predictor, Scorer, load_bundle, read_bundle_info


class BlendPredictor(Predictor):
    """A weighted mean of the calibrated logits of `members`, which are nested bundles.

    Each other target is predicted by the first member that outputs it.
    """

    def __init__(self, members: list[Scorer], weights: np.ndarray) -> None:
        self._members, self._weights = members, weights
        self.row_formats, self.item_formats = {}, {}
        for member in members:
            self.row_formats |= member.model.row_formats
            self.item_formats |= member.model.item_formats
        # The (member index, index into that member's outputs) of each target, by name.
        self._target_sources: dict[str, tuple[int, int]] = {}
        for member_index, member in enumerate(members):
            for output_index, name in enumerate(member.target_names, 1):
                self._target_sources.setdefault(name, (member_index, output_index))
        self.targets = [members[member].targets[output - 1] for member, output in self._target_sources.values()]

    @classmethod
    def load(cls, path: str, single_threaded: bool = False) -> Self:
        details = read_bundle_info(path).details
        members = [
            load_bundle(f"{path}/{directory}", single_threaded=single_threaded)
            for directory in details["parts"].values()
        ]
        return cls(members, np.array(details["shares"]))

    def bind_member_items(self, items: Iterable[pa.Table]) -> Callable[[pa.Table], np.ndarray]:
        """Return a function that computes logits [members, rows], calibrated and corrected for downsampling."""
        item_tables = list(items) if self.item_formats else []
        score_functions = [member.with_items(item_tables, validate=False) for member in self._members]

        def compute_member_logits(rows: pa.Table) -> np.ndarray:
            return _compute_logits([score_rows(rows) for score_rows in score_functions])

        return compute_member_logits

    def bind_items(self, items: Iterable[pa.Table]) -> PredictFunction:
        compute_member_logits = self.bind_member_items(items)
        return lambda rows: self._blend_logits(compute_member_logits(rows))

    def bind_target_items(self, items: Iterable[pa.Table]) -> PredictFunction:
        item_tables = list(items) if self.item_formats else []
        predict_functions = [member.model.bind_target_items(item_tables) for member in self._members]

        def predict_targets(rows: pa.Table) -> np.ndarray:
            outputs = [predict(rows) for predict in predict_functions]
            probabilities = [
                member.info.calibrator.predict_probabilities(member_outputs[0])
                for member, member_outputs in zip(self._members, outputs, strict=True)
            ]
            target_values = [outputs[member][output] for member, output in self._target_sources.values()]
            return np.array([self._blend_logits(_compute_logits(probabilities)), *target_values])

        return predict_targets

    def _blend_logits(self, member_logits: np.ndarray) -> np.ndarray:
        # A matrix product would use the threads of NumPy's BLAS.
        return (self._weights[:, None] * member_logits).sum(0)


def _compute_logits(member_probabilities: list[np.ndarray]) -> np.ndarray:
    probabilities = np.array(member_probabilities)
    return np.log(probabilities / (1 - probabilities))
