"""Validation of a network on all workers."""

import math
from collections.abc import Generator
from contextlib import closing

import numpy as np
import torch

from ctr_models.common.calibration import Calibrator
from ctr_models.data.batch import Batch
from ctr_models.data.epoch_plan import EpochPlan, RowGroupIndex
from ctr_models.data.loader import DataLoader
from ctr_models.data.targets import TargetCalibrator, get_output_targets
from ctr_models.metrics.functional import compute_row_losses
from ctr_models.training.early_stopping import evaluate_logits
from ctr_models.training.step import TrainStep
from schemas.errors import UserError

DIVERGED_MESSAGE = "The loss is no longer finite. Lower train.learning_rate or train.embedding_learning_rate."
_BATCH_SIZE = 2_048  # Per worker.
_MAX_CACHED_ROWS = 100_000  # Per worker. A collated row without contexts takes about 1 kB.


class NetworkValidator:
    """Scores the fixed validation sample with the moving average of the network.

    On a CPU, a small sample is read and collated only once, unless it has contexts or texts.
    """

    def __init__(self, train_step: TrainStep, loader: DataLoader, index: RowGroupIndex) -> None:
        self._train_step, self._loader = train_step, loader
        config, world_size = train_step.config, train_step.group.world_size
        sample_rate = min(1, config.valid_rows / max(1, index.row_count))
        batch_size, seed = _BATCH_SIZE * world_size, (config.seed, 1, 0)
        self._plan = EpochPlan(index, batch_size, seed, sample_rate, sample_rate, mix_row_groups=False)
        self._is_cacheable = train_step.device.type == "cpu" and self._plan.row_count <= _MAX_CACHED_ROWS * world_size
        self._cached_batches: list[Batch] = []
        self._targets = get_output_targets(loader.supervision.targets)
        # Of the latest validation. Only rank 0 has them. The losses are calibrated and weighted.
        self.row_losses = np.empty(0)
        self.target_calibrators: dict[str, TargetCalibrator] = {}

    def compute_metrics(self) -> tuple[Calibrator, float | None, float | None]:
        """Return the calibrator, logloss and AUC. Rank 0 broadcasts them, so that all workers stop at the same step."""
        group, rows = self._train_step.group, self._score_rows()
        columns = (group.gather(rows, "validation logits") if self._plan.row_count else rows).numpy().T
        # The other ranks contribute zeros, so the all-reduce acts as a broadcast.
        metrics = self._evaluate_outputs(columns) if group.rank == 0 else np.zeros(4)
        slope, intercept, logloss, auc = group.all_reduce(torch.tensor(metrics), "validation metrics").tolist()
        if math.isnan(slope):
            raise UserError(DIVERGED_MESSAGE)
        calibrator = Calibrator(negative_rate=self._train_step.config.negative_rate, slope=slope, intercept=intercept)
        return calibrator, None if math.isnan(logloss) else logloss, None if math.isnan(auc) else auc

    def _score_rows(self) -> torch.Tensor:
        """Return this worker's rows of [weight, click logit, T target outputs, label, T target values]."""
        train_step, target_count = self._train_step, len(self._targets)
        chunks = [torch.empty(0, 3 + 2 * target_count, device=train_step.device)]
        with train_step.autocast(), closing(self._iterate_batches()) as batches:
            for batch in batches:
                assert batch.labels is not None
                outputs = train_step.embedder.compute_outputs(train_step.ema_network, batch, target_count)
                weights = torch.ones_like(batch.labels) if batch.weights is None else batch.weights
                target_values = [] if batch.targets is None else [batch.targets]
                chunks.append(torch.column_stack([weights, outputs, batch.labels, *target_values]))
        return torch.cat(chunks).cpu()

    def _iterate_batches(self) -> Generator[Batch, None, None]:
        if self._cached_batches or not self._plan.row_count:
            yield from self._cached_batches
            return
        batches = []
        with closing(self._loader.iterate_steps(self._plan)) as steps:
            for loaded_batch, _ in steps:
                batch = loaded_batch.to(self._train_step.device)
                if self._is_cacheable and not (batch.contexts or batch.texts):
                    batches.append(batch)
                yield batch
        self._cached_batches = batches

    def _evaluate_outputs(self, columns: np.ndarray) -> np.ndarray:
        """Set `row_losses` and `target_calibrators` from the columns of `_score_rows`.

        Return float64 [slope, intercept, logloss, AUC], with NaN for undefined values.
        """
        weights, (outputs, values) = columns[0].astype(np.float64), np.split(columns[1:], 2)
        if not np.isfinite(outputs).all():
            return np.full(4, np.nan)
        logits, labels, negative_rate = outputs[0], values[0], self._train_step.config.negative_rate
        click_weights = weights if self._loader.supervision.weighting.has_weights else None
        calibrator, logloss, auc = evaluate_logits(logits, labels, negative_rate, click_weights)
        self.row_losses = weights * compute_row_losses(labels, calibrator.predict_probabilities(logits))
        self.target_calibrators = {
            target.name: target.fit_calibrator(outputs[index], values[index], labels, weights)
            for index, target in enumerate(self._targets, 1)
        }
        return np.array([calibrator.slope, calibrator.intercept, logloss, auc], np.float64)
