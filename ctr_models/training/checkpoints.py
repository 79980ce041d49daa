"""Saving and restoring the state of a training run."""

import torch

from ctr_models.bundle import OPTIMIZER_STATE_FILE, SCORING_WEIGHTS_FILE, TRAINING_WEIGHTS_FILE, RunPaths
from ctr_models.common import files
from ctr_models.common.records import load_optional_record, save_record
from ctr_models.embedding.model import load_tensors, save_tensors
from ctr_models.training.early_stopping import EarlyStopping
from ctr_models.training.step import TrainStep
from schemas.base import VersionedRecord

_EMA_STEP_COUNT_KEY = "averaged"


class TrainState(VersionedRecord, EarlyStopping):
    """The content of `work/progress.json`: all state of a run except its tensors."""

    # The read position. Pretraining epochs are negative.
    epoch: int
    epoch_step: int = 0
    epoch_rows: int = 0
    step: int = 0
    # The summed training loss and its row count, since the last validation.
    loss: float = 0.0
    loss_rows: int = 0
    seconds: float = 0.0
    step_seconds: float = 0.0  # Excludes setup, validation and checkpointing.
    has_regressed: bool = False  # Whether `train.stop_on_regression` has ended the run.

    def should_stop(self, patience: int) -> bool:
        return self.has_regressed or super().should_stop(patience)

    @property
    def retained_steps(self) -> set[int]:
        """The latest checkpoint, to resume from, and the best, which becomes the bundle's weights."""
        return {self.step, self.best.check.step} if self.best else {self.step}


def save_weights(train_step: TrainStep, directory: str) -> None:
    """Write this worker's table shards. Rank 0 also writes the network, its moving average and the optimizer state."""
    for table in train_step.embedder.tables.values():
        table.save(directory)
    if train_step.group.rank == 0:
        optimizer_state = train_step.optimizer.state | {_EMA_STEP_COUNT_KEY: torch.tensor(train_step.ema_step_count)}
        save_tensors(f"{directory}/{SCORING_WEIGHTS_FILE}", train_step.ema_network.state_dict())
        save_tensors(f"{directory}/{TRAINING_WEIGHTS_FILE}", train_step.network.state_dict())
        save_tensors(f"{directory}/{OPTIMIZER_STATE_FILE}", optimizer_state)


def load_weights(train_step: TrainStep, directory: str, table_row_counts: dict[str, int]) -> None:
    """Restore what `save_weights` wrote, under any world size. `table_row_counts` are the sizes of the saved tables."""
    for name, table in train_step.embedder.tables.items():
        table.load(directory, table_row_counts[name])
    train_step.ema_network.load_state_dict(load_tensors(f"{directory}/{SCORING_WEIGHTS_FILE}"))
    train_step.network.load_state_dict(load_tensors(f"{directory}/{TRAINING_WEIGHTS_FILE}"))
    optimizer_state = load_tensors(f"{directory}/{OPTIMIZER_STATE_FILE}")
    train_step.ema_step_count = int(optimizer_state[_EMA_STEP_COUNT_KEY])
    train_step.optimizer.load_state(optimizer_state)


class CheckpointManager:
    """Keeps the latest and the best checkpoint. A checkpoint is committed once `progress.json` names its step.

    `resume` and `save` are collectives.
    """

    def __init__(self, paths: RunPaths, train_step: TrainStep) -> None:
        self._paths, self._train_step, self._group = paths, train_step, train_step.group
        self._state_file = f"{paths.work_directory}/progress.json"

    def get_directory(self, step: int) -> str:
        return f"{self._paths.weights_directory}/{step}"

    def resume(self, table_row_counts: dict[str, int]) -> TrainState | None:
        """Load the latest checkpoint and return its state, or return None if there is none."""
        state = load_optional_record(TrainState, self._state_file)
        if state:
            load_weights(self._train_step, self.get_directory(state.step), table_row_counts)
        # An uncommitted checkpoint may contain shards of another world size, which the next save would not overwrite.
        self._prune_and_wait(state.retained_steps if state else set())
        return state

    def save(self, state: TrainState) -> None:
        save_weights(self._train_step, self.get_directory(state.step))
        self._group.barrier("checkpoint saved")
        if self._group.rank == 0:
            save_record(self._state_file, state)
        self._prune_and_wait(state.retained_steps)

    def prune_checkpoints(self, retained_steps: set[int]) -> None:
        """Remove all other checkpoints. Call this on one worker only."""
        directory_names = {path.split("/")[0] for path in files.list_files(self._paths.weights_directory)}
        for name in directory_names - set(map(str, retained_steps)):
            files.remove_path(f"{self._paths.weights_directory}/{name}")

    def _prune_and_wait(self, retained_steps: set[int]) -> None:
        if self._group.rank == 0:
            self.prune_checkpoints(retained_steps)
        self._group.barrier("checkpoints pruned")
