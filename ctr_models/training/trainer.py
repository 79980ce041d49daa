"""The training loop of `Network` models."""

import math
import time
from contextlib import closing, nullcontext
from dataclasses import replace

import torch

from ctr_models.bundle import LabelCounts, TrainingResult, ValidationResult, read_bundle_info
from ctr_models.common.device import get_loader_thread_count
from ctr_models.common.process_group import ProcessGroup
from ctr_models.common.progress import logger, report_progress
from ctr_models.common.records import load_record
from ctr_models.data.batch import BatchCollator
from ctr_models.data.epoch_plan import EpochPlan
from ctr_models.data.loader import CudaDataLoader, DataLoader
from ctr_models.data.padding import BatchPadder
from ctr_models.data.reader import EpochReader, get_block_reader
from ctr_models.data.row_filter import merge_column_names, scan_items
from ctr_models.data.supervision import SupervisionEncoder
from ctr_models.embedding.model import ModelDefinition
from ctr_models.encoding.encoder import FeatureEncoder
from ctr_models.training.checkpoints import CheckpointManager, TrainState, load_weights
from ctr_models.training.job import TrainingJob, commit_bundle
from ctr_models.training.preparation import PreparedRun
from ctr_models.training.regression import RegressionDetector
from ctr_models.training.step import TrainStep
from ctr_models.training.validation import DIVERGED_MESSAGE, NetworkValidator
from schemas.errors import UserError


def train_network(job: TrainingJob, group: ProcessGroup) -> None:
    """Run one worker of a job for which `prepare_training_data` has finished."""
    Trainer(job, group).train()


def get_default_batch_size(row_count: int) -> int:
    """Return a power of two near sqrt(`row_count`): small data sets need many steps, and large ones throughput."""
    return min(4096, max(64, 2 ** round(math.log2(max(row_count, 1)) / 2)))


class Trainer:
    """Runs the epochs, validations and checkpoints on one worker. Rank 0 reports progress and commits the bundle.

    The constructor resumes from the latest checkpoint, if there is one.
    """

    def __init__(self, job: TrainingJob, group: ProcessGroup) -> None:
        self._lap_start_time = time.monotonic()
        self.job, self.group, self.config = job, group, job.spec.train
        prepared = load_record(PreparedRun, PreparedRun.get_location(job.paths))
        self.train_index, self.valid_index = prepared.train, prepared.valid
        encoder, definition = FeatureEncoder.load(job.output), ModelDefinition.from_spec(job.spec.model)
        self.weighting, self.targets = prepared.weighting, prepared.targets
        self.train_step = TrainStep(definition, encoder, self.config, group, self.targets)
        self.downsampled_row_count = self.train_index.get_sampled_row_count(self.config.negative_rate)
        self.batch_size = self.config.batch_size or get_default_batch_size(round(self.downsampled_row_count))
        self.click_weight = self.train_index.click_count * self.weighting.mean_click_weight
        negative_weight = self.train_index.row_count - self.click_weight
        self.downsampled_weight = self.click_weight + negative_weight * self.config.negative_rate
        self.loader = self._create_loader(encoder)
        self.validator = NetworkValidator(self.train_step, self.loader, self.valid_index)
        self.regression_detector = RegressionDetector(job.paths)
        self.pretraining_objectives = [] if job.warm_start else list(self.train_step.network.pretraining())
        self.checkpoints = CheckpointManager(job.paths, self.train_step)
        self.table_row_counts = encoder.config.table_rows
        resumed_state = self.checkpoints.resume(self.table_row_counts)
        self.state = resumed_state or TrainState(epoch=-len(self.pretraining_objectives))
        if resumed_state:
            logger.info("Resuming from step %d", resumed_state.step)
        elif job.warm_start:
            details = read_bundle_info(job.warm_start).details
            load_weights(self.train_step, f"{job.warm_start}/{details['weights']}", details["table_rows"])
        elif definition.needs.word_vectors:
            self.train_step.load_word_vectors(definition.needs.word_vectors, encoder)
        # This worker's totals since the last all-reduce. The loss stays on the device, to avoid synchronization.
        self._local_loss = torch.zeros((), dtype=torch.float64, device=self.train_step.device)
        self._local_row_count = 0

    def _create_loader(self, encoder: FeatureEncoder) -> DataLoader:
        manifest, features, group, device = self.job.manifest, encoder.config.choice, self.group, self.train_step.device
        sampled_fraction = self.downsampled_weight / self.train_index.row_count
        supervision = SupervisionEncoder(self.weighting, self.targets, self.config.negative_rate, sampled_fraction)
        columns = merge_column_names(features.row_columns, supervision.columns)
        reader = EpochReader(manifest, columns, get_block_reader(self.config.reader), group.rank, group.world_size)
        collator = BatchCollator(encoder, scan_items(manifest, features.item_columns), group.world_size)
        if device.type == "cpu":
            return DataLoader(reader, collator, supervision)
        thread_count = get_loader_thread_count(self.config, group)
        padder = BatchPadder(encoder.config, self.batch_size) if self.train_step.uses_cuda_graphs else None
        reader = replace(reader, thread_count=thread_count)
        return CudaDataLoader(reader, collator, supervision, device, padder, thread_count)

    def train(self) -> None:
        """Train until the last epoch or early stopping, and commit the best checkpoint as the bundle."""
        self._record_lap_time()
        while self.state.epoch < self.config.epochs and not self.state.should_stop(self.config.patience):
            self._train_epoch()
        if self.group.rank == 0:
            commit_bundle(self.job, self._make_result())
            self.checkpoints.prune_checkpoints({self.state.get_best().check.step})
        self.group.barrier("bundle committed")

    def _train_epoch(self) -> None:
        """Train from the saved read position to the end of its epoch, or until early stopping."""
        state, config, train_step = self.state, self.config, self.train_step
        epoch, is_pretraining = state.epoch, state.epoch < 0
        pass_index = epoch + len(self.pretraining_objectives)
        seed = config.seed, 0, pass_index
        plan = EpochPlan(self.train_index, self.batch_size, seed, negative_rate=config.negative_rate)
        if is_pretraining:
            title = f"Pretraining {pass_index + 1} of {len(self.pretraining_objectives)}"
            objective, validation_steps = self.pretraining_objectives[epoch], set()
        else:
            title = f"Epoch {epoch + 1}"
            objective, validation_steps = train_step.network.loss, self._get_validation_steps(plan.step_count)
        remaining_steps = plan.step_count - state.epoch_step
        progress = report_progress(title, remaining_steps) if self.group.rank == 0 else nullcontext(lambda _: None)
        with progress as advance, closing(self.loader.iterate_steps(plan, state.epoch_step, training=True)) as steps:
            for batch, global_batch_size in steps:
                is_new_objective = epoch <= 0 and state.epoch_step == 0
                if is_new_objective and not self.job.warm_start:
                    train_step.reset_optimizer()
                    click_rate = self.click_weight / (self.downsampled_weight + 1)
                    train_step.initialize_output_bias(objective, batch.to(train_step.device), click_rate)
                train_step.seed_generator(state.step)
                lr_multiplier = config.decay ** max(0, epoch + state.epoch_step / plan.step_count)
                self._local_loss += train_step.train_on_batch(
                    objective, batch, global_batch_size, lr_multiplier, regularize=not is_pretraining
                )
                self._local_row_count += batch.row_count
                state.step += 1
                state.epoch_step += 1
                advance(1)
                should_validate = state.epoch_step in validation_steps
                if should_validate or state.step % config.checkpoint_steps == 0:
                    self._all_reduce_loss()
                    state.step_seconds += self._record_lap_time()
                    if should_validate:
                        self._run_validation(epoch + state.epoch_step / plan.step_count)
                    if state.should_stop(config.patience):
                        return
                    self.checkpoints.save(state)
                    self._record_lap_time()
        self._all_reduce_loss()
        if state.epoch_rows != plan.row_count:
            raise RuntimeError(f"{title} read {state.epoch_rows:,} rows, but {plan.row_count:,} were planned.")
        state.epoch, state.epoch_step, state.epoch_rows = epoch + 1, 0, 0
        state.loss, state.loss_rows = 0.0, 0

    def _get_validation_steps(self, step_count: int) -> set[int]:
        """Return evenly spaced steps of an epoch, including its last."""
        validation_count = self.config.checks_per_epoch or min(4, max(1, step_count // 50))
        return {math.ceil(step_count * (index + 1) / validation_count) for index in range(validation_count)}

    def _record_lap_time(self) -> float:
        """Add the seconds since the previous call to `state.seconds`, and return them."""
        now = time.monotonic()
        lap_seconds, self._lap_start_time = now - self._lap_start_time, now
        self.state.seconds += lap_seconds
        return lap_seconds

    def _all_reduce_loss(self) -> None:
        """Add all workers' local totals to `state`, and reset them. Raise `UserError` if training has diverged."""
        totals = torch.tensor([self._local_loss.item(), self._local_row_count], dtype=torch.float64)
        loss, row_count = self.group.all_reduce(totals, "loss").tolist()
        if not math.isfinite(loss):
            raise UserError(DIVERGED_MESSAGE)
        self._local_loss.zero_()
        self._local_row_count = 0
        self.state.loss += loss
        self.state.loss_rows += int(row_count)
        self.state.epoch_rows += int(row_count)

    def _run_validation(self, epoch: float) -> None:
        state = self.state
        calibrator, logloss, auc = self.validator.compute_metrics()
        train_loss = state.loss / state.loss_rows
        self._record_lap_time()
        result = ValidationResult(
            step=state.step,
            epoch=epoch,
            train_loss=train_loss,
            valid_logloss=logloss,
            valid_auc=auc,
            seconds=state.seconds,
        )
        state.record_validation(result, calibrator, self.validator.target_calibrators)
        if self.config.stop_on_regression:
            # In the first epoch every row is new, so a regression there is not overfitting.
            state.has_regressed = self._detect_regression() and epoch > 1
        state.loss, state.loss_rows = 0.0, 0
        metrics = ("undefined" if metric is None else f"{metric:.4f}" for metric in (logloss, auc))
        logger.info("  %.2f epochs: training loss %.4f, validation logloss %s, AUC %s", epoch, train_loss, *metrics)

    def _detect_regression(self) -> bool:
        """Return, on every worker, whether the latest validation is significantly worse than the best."""
        step, best_step = self.state.step, self.state.get_best().check.step
        has_regressed = self.group.rank == 0 and self.regression_detector.detect_regression(
            step, self.validator.row_losses, best_step
        )
        return bool(self.group.all_reduce(torch.tensor([float(has_regressed)]), "regression"))

    def _make_result(self) -> TrainingResult:
        best = self.state.get_best()
        return TrainingResult(
            calibrator=best.calibrator,
            targets=[
                target.model_copy(update={"calibrator": best.target_calibrators.get(target.name)})
                for target in self.targets
            ],
            train=LabelCounts(rows=self.train_index.row_count, clicks=self.train_index.click_count),
            valid=LabelCounts(rows=self.valid_index.row_count, clicks=self.valid_index.click_count),
            seconds=self.state.seconds,
            curve=self.state.curve,
            best_step=best.check.step,
            details={
                "weights": self.checkpoints.get_directory(best.check.step).removeprefix(f"{self.job.output}/"),
                "table_rows": self.table_row_counts,
                "batch_size": self.batch_size,
                "step_seconds": self.state.step_seconds,
                "workers": self.group.world_size,
                "device": self.train_step.device.type,
                "precision": "bf16" if self.train_step.uses_bf16 else "fp32",
            },
        )
