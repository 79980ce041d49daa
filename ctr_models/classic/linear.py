"""`lr-owlqn`: full-batch logistic regression with L1 and L2 penalties."""

from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import PositiveInt
from scipy import sparse
from scipy.special import expit, log_expit

from ctr_models.bundle import LINEAR_WEIGHTS_FILE
from ctr_models.classic import owlqn
from ctr_models.classic.backend import ClassicBackend, SampleConfig
from ctr_models.classic.sampling import RowSample
from ctr_models.classic.validation import SampleValidator
from ctr_models.common import files
from ctr_models.common.progress import report_progress
from ctr_models.data.encoder_fitting import fit_encoder
from ctr_models.inference.linear import LinearPredictor, make_design_matrix
from ctr_models.network import Needs
from ctr_models.training.job import TrainingJob
from schemas.training import Penalty


class BatchLRConfig(SampleConfig):
    l1: Penalty = 1.0
    """The L1 penalty, relative to the summed loss. It makes the weights sparse."""
    l2: Penalty = 10.0
    """The L2 penalty, relative to the summed loss."""
    iterations: PositiveInt = 300
    """The maximum number of quasi-Newton iterations."""


def fit_logistic_regression(
    inputs: sparse.csr_array, labels: np.ndarray, config: BatchLRConfig, row_weights: np.ndarray | None = None
) -> np.ndarray:
    """Return [D + 1] parameters for `inputs` [N, D]: the weights, and then the bias, which is not penalized."""
    multipliers = np.ones(len(labels)) if row_weights is None else row_weights
    # Diagonal preconditioning by each column's curvature makes frequent and rare ids converge at a similar rate.
    squared_values = inputs.data**2 * np.repeat(multipliers, np.diff(inputs.indptr))
    squared_norms = np.append(np.bincount(inputs.indices, squared_values, inputs.shape[1]), multipliers.sum())
    scale = 1 / np.sqrt(1 + config.l2 + squared_norms * labels.var())
    penalty_mask, signs = np.append(np.ones(inputs.shape[1]), 0), 2.0 * labels - 1

    def compute_loss_and_gradient(scaled_weights: np.ndarray) -> tuple[float, np.ndarray]:
        weights = scaled_weights * scale
        logits = inputs @ weights[:-1] + weights[-1]
        residuals, l2_gradient = multipliers * (expit(logits) - labels), config.l2 * penalty_mask * weights
        loss = l2_gradient @ weights / 2 - (multipliers * log_expit(signs * logits)).sum()
        return loss, (np.append(residuals @ inputs, residuals.sum()) + l2_gradient) * scale

    return owlqn.minimize(compute_loss_and_gradient, config.l1 * penalty_mask * scale, config.iterations) * scale


class BatchLRBackend(ClassicBackend):
    """Logistic regression, trained by OWL-QN."""

    Config = BatchLRConfig

    def fit_model(
        self, job: TrainingJob, config: BatchLRConfig, train: RowSample, validator: SampleValidator
    ) -> dict[str, Any]:
        encoder = fit_encoder(job.spec, job.manifest, job.splits.train, train.split_counts.rows, Needs(0, linear=True))
        encoder.save(job.output)
        with report_progress("Fitting by OWL-QN"):
            inputs = make_design_matrix(encoder, train.rows)
            weights = fit_logistic_regression(inputs, train.labels, config, train.weights)
        files.write_bytes(f"{job.output}/{LINEAR_WEIGHTS_FILE}", safetensors.numpy.save({"weights": weights}))
        validator.record_logits(1, LinearPredictor(job.output).compute_logits(validator.sample.rows))
        return {"nonzero_weights": int(np.count_nonzero(weights[:-1]))}
