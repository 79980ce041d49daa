"""The paired test behind `train.stop_on_regression`."""

import numpy as np
import safetensors.numpy

from ctr_models.bundle import RunPaths
from ctr_models.common import files

_MIN_Z_SCORE = 2.0
_MIN_ROW_COUNT = 100  # The normal approximation is unreliable for fewer rows.


def is_significantly_worse(row_losses: np.ndarray, baseline_row_losses: np.ndarray) -> bool:
    """Return whether the mean of `row_losses` exceeds that of the baseline by two paired standard errors."""
    differences = row_losses - baseline_row_losses
    if len(differences) < _MIN_ROW_COUNT:
        return False
    return bool(differences.mean() > _MIN_Z_SCORE * differences.std() / np.sqrt(len(differences)))


class RegressionDetector:
    """Compares validations with the best one, whose row losses it stores so that a resumed run decides alike."""

    def __init__(self, paths: RunPaths) -> None:
        self._directory = f"{paths.work_directory}/validation"

    def detect_regression(self, step: int, row_losses: np.ndarray, best_step: int) -> bool:
        """Return whether `row_losses` are significantly worse than those of `best_step`, which may be `step`."""
        if step == best_step:
            tensors = {"losses": row_losses.astype(np.float32)}
            files.write_bytes(self._get_location(step), safetensors.numpy.save(tensors))
            return False
        best_row_losses = safetensors.numpy.load(files.read_bytes(self._get_location(best_step)))["losses"]
        return is_significantly_worse(row_losses, best_row_losses)

    def _get_location(self, step: int) -> str:
        return f"{self._directory}/{step}.safetensors"
