"""Reduces a vector column to one number for each row, which is then screened like any numeric column."""

import numpy as np
import pyarrow as pa

from ctr_models.encoding.stacking import split_rows
from ctr_models.encoding.vector import VectorEncoder, VectorProjector, VectorSample

_COMPONENT_COUNT = 64
_L2_PENALTY = 1.0


def compute_probe_scores(name: str, vectors: pa.ChunkedArray, labels: np.ndarray) -> pa.ChunkedArray:
    """Return the predictions of a ridge regression of `labels` on the vectors' principal components.

    The regression is fitted on a random half of the rows and predicts the other, and vice versa, so that a column of
    noise does not appear predictive. A missing vector gives NaN.
    """
    sample, chunks = VectorSample(name), split_rows(pa.table({name: vectors}))
    for chunk in chunks:
        sample.add_column(chunk[name])
    projector = VectorProjector(name, VectorEncoder.fit(sample, _COMPONENT_COUNT))
    components = np.concatenate([projector.project_column(chunk[name]) for chunk in chunks])
    is_present, scores = vectors.is_valid().to_numpy(), np.full(len(labels), np.nan)
    is_first_half = np.random.default_rng(0).random(len(labels)) < 0.5
    for is_fitted in (is_first_half, ~is_first_half):
        inputs, targets = components[is_present & is_fitted], labels[is_present & is_fitted] - labels.mean()
        weights = np.linalg.solve(inputs.T @ inputs + _L2_PENALTY * np.eye(inputs.shape[1]), inputs.T @ targets)
        scores[is_present & ~is_fitted] = components[is_present & ~is_fitted] @ weights
    return pa.chunked_array([scores])
