"""What the peers have in common: an untimed warm-up, and a plain loop for peers without a trainer."""

import multiprocessing
import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.training.workloads import FIELDS, Trial, compute_vocabulary_sizes

# Under Python's default, each epoch would wait seconds for FuxiCTR's loader processes to import torch again.
multiprocessing.set_start_method("fork", force=True)


class Peer:
    def __init__(self, trial: Trial, directory: str) -> None:
        torch.manual_seed(0)
        self.trial, self.batch_size = trial, trial.workload.batch_size
        self.sizes = dict(zip(FIELDS, compute_vocabulary_sizes(trial.table_rows), strict=True))

    def run_epoch(self, split: str) -> None:
        """Read a split's file and train on each of its batches."""
        raise NotImplementedError

    def train(self) -> dict:
        self.run_epoch("warm-up")
        started = time.perf_counter()
        self.run_epoch("train")
        return {"rate": self.trial.split_sizes["train"] / (time.perf_counter() - started)}

    def prepare_to_score(self) -> None:
        """Drops what only training needs."""


class PlainLoop(Peer):
    """Reads a whole file of ready indexes into memory, and slices batches from it by indexing."""

    model: nn.Module  # From a batch to logits, or to logits and an auxiliary loss.
    optimizers: list[torch.optim.Optimizer]

    def _iter_batches(self, split: str, shuffle: bool) -> Iterator[dict[str, Tensor]]:
        arrays = dict(np.load(self.trial.get_file_path(split, "ids.npz")))
        arrays["fields"] = np.stack([arrays.pop(name) for name in FIELDS], 1)
        order = (torch.randperm if shuffle else torch.arange)(len(arrays["fields"]))
        for row_indices in order.split(self.batch_size):
            yield {name: torch.from_numpy(array).index_select(0, row_indices) for name, array in arrays.items()}

    def _forward(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor | float]:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.trial.precision == "bf16"):
            output = self.model(batch)
        return output if isinstance(output, tuple) else (output, 0.0)

    def run_epoch(self, split: str) -> None:
        for batch in self._iter_batches(split, shuffle=True):
            logits, penalty = self._forward(batch)
            (functional.binary_cross_entropy_with_logits(logits.float(), batch["label"].float()) + penalty).backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()

    @torch.no_grad()
    def score(self) -> np.ndarray:
        return torch.cat(
            [self._forward(batch)[0].float() for batch in self._iter_batches("test", shuffle=False)]
        ).numpy()


def build_mlp(inputs: int, widths: tuple[int, ...]) -> nn.Sequential:
    layers = []
    for width in widths:
        layers, inputs = [*layers, nn.Linear(inputs, width), nn.ReLU(inplace=True)], width
    return nn.Sequential(*layers)


def compute_fm_interaction(fields: Tensor) -> Tensor:
    return (fields.sum(1).square() - fields.square().sum(1)).sum(1) / 2
