"""Sparse optimizers, which update only the rows that a batch used. A table row holds its weights, then their state.

Gradients are of the loss summed over the batch, not averaged. The size of a row's first updates then depends on how
often its id occurs and not on the batch size, so a rare id's embedding stays near zero.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

_INITIAL_ACCUMULATOR = 1.0


class SparseOptimizer(Protocol):
    @property
    def state_width(self) -> int:
        """The number of state values that follow each row's weights."""

    def make_initial_state(self, weights: Tensor, learning_rate: float) -> Tensor:
        """Return the state for newly initialized rows. [rows, width] -> [rows, state_width]."""

    def update_rows(self, table: Tensor, row_indices: Tensor, gradient: Tensor, learning_rate: Tensor) -> None:
        """Apply `gradient` [rows, width] to `table` in place. `row_indices` must be distinct."""


@dataclass(frozen=True)
class RowwiseAdagrad:
    """Adagrad with one accumulator for each segment of a row: the embedding, and the first-order weight."""

    segment_widths: tuple[int, ...]

    @property
    def state_width(self) -> int:
        return len(self.segment_widths)

    def make_initial_state(self, weights: Tensor, learning_rate: float) -> Tensor:
        return weights.new_full((len(weights), self.state_width), _INITIAL_ACCUMULATOR)

    def update_rows(self, table: Tensor, row_indices: Tensor, gradient: Tensor, learning_rate: Tensor) -> None:
        widths = self.segment_widths
        with _edit_rows(table, row_indices, sum(widths)) as (weights, state):
            for segment, accumulator, segment_gradient in zip(
                weights.split(widths, 1), state.split(1, 1), gradient.split(widths, 1), strict=True
            ):
                norm = torch.linalg.vector_norm(segment_gradient, dim=1, keepdim=True)
                step_size = accumulator.addcmul_(norm, norm).rsqrt().mul_(learning_rate)
                segment.addcmul_(segment_gradient, step_size, value=-1)


@dataclass(frozen=True)
class FtrlProximal:
    """FTRL-Proximal (McMahan et al., 2013) with beta = 1. The state is the paper's z and sqrt(n) for each weight."""

    width: int
    l1: float
    l2: float

    @property
    def state_width(self) -> int:
        return 2 * self.width

    def make_initial_state(self, weights: Tensor, learning_rate: float) -> Tensor:
        z = -weights * (1 / learning_rate + self.l2) - weights.sign() * self.l1
        return torch.cat([z, torch.zeros_like(weights)], 1)

    def update_rows(self, table: Tensor, row_indices: Tensor, gradient: Tensor, learning_rate: Tensor) -> None:
        with _edit_rows(table, row_indices, self.width) as (weights, state):
            z, sqrt_n = state.chunk(2, 1)
            new_sqrt_n = torch.hypot(sqrt_n, gradient)
            z += gradient - (new_sqrt_n - sqrt_n) / learning_rate * weights
            sqrt_n.copy_(new_sqrt_n)
            weights.copy_((z.clamp(-self.l1, self.l1) - z) / ((1 + new_sqrt_n) / learning_rate + self.l2))


@contextmanager
def _edit_rows(table: Tensor, row_indices: Tensor, weight_width: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield a copy of the rows as (weights, state), and write it back to `table` on exit."""
    rows = table.index_select(0, row_indices)
    yield rows[:, :weight_width], rows[:, weight_width:]
    table.index_copy_(0, row_indices, rows)
