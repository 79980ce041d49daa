"""An embedding table that is sharded by row: worker r of n holds rows r, r + n, r + 2n and so on.

A training step fetches and updates only its batch's distinct rows, so its time does not depend on the table's size.
"""

from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ctr_models.common import files
from ctr_models.common.checksums import make_damage_error
from ctr_models.common.process_group import ProcessGroup
from ctr_models.data.batch import EmbeddingLookup
from ctr_models.embedding.optimizers import SparseOptimizer
from ctr_models.encoding.id_map import factorize_ids
from ctr_models.kernels.cpu.gather import gather_rows
from ctr_models.kernels.dispatch import should_use_cpu_kernels

_CHUNK_BYTES = 1 << 26  # Bounds the temporary memory for initializing, saving and loading a table.


@dataclass(frozen=True)
class TableShape:
    row_count: int
    embedding_dim: int
    has_linear_weight: bool  # Whether a first-order weight follows each embedding.

    @property
    def width(self) -> int:
        return self.embedding_dim + self.has_linear_weight


@dataclass
class LookupResult:
    """The weights of a lookup's rows, and the routing that returns their gradient to the workers that hold them."""

    weights: Tensor  # [distinct rows, width]
    counts_per_worker: list[int]  # How many of those rows each worker sent.
    local_rows: Tensor  # The distinct rows of this worker's shard that any worker requested.
    # These two are None with a single worker.
    request_indices: Tensor | None = None  # The index in `local_rows` of each row requested from this worker.
    request_counts: list[int] | None = None  # How many rows each worker requested from this worker.


class ShardedEmbeddingTable:
    """This worker's shard of an embedding table. `data` is [local rows, weights + optimizer state].

    The values are undefined until `initialize_weights` or `load` is called. Without an `optimizer`, it is read-only.
    """

    def __init__(
        self, name: str, shape: TableShape, optimizer: SparseOptimizer | None, group: ProcessGroup, device: torch.device
    ) -> None:
        self.name, self.shape, self.optimizer, self.group = name, shape, optimizer, group
        local_row_count = len(range(group.rank, shape.row_count, group.world_size))
        # Padded batches fetch and update an extra last row, which is not saved.
        storage_shape = local_row_count + 1, get_stored_width(shape, optimizer)
        # NumPy requests huge pages, which speed up random row access.
        self._storage = (
            torch.from_numpy(np.empty(storage_shape, np.float32))
            if device.type == "cpu"
            else torch.empty(storage_shape, device=device)
        )
        self._storage[-1] = 1
        self.data = self._storage[:-1]

    def initialize_weights(self, seed: int, std: float, learning_rate: float) -> None:
        """Draw uniform embeddings and zero the first-order weights. The values do not depend on the world size."""
        shape, chunk_rows = self.shape, max(1, _CHUNK_BYTES // (16 * self.shape.width))
        rng = np.random.default_rng([seed, *self.name.encode()])
        for start in range(0, shape.row_count, chunk_rows):
            uniform = rng.random((min(chunk_rows, shape.row_count - start), shape.width), np.float32)
            weights = torch.from_numpy(uniform).sub_(0.5).mul_(std * 12**0.5)
            weights[:, shape.embedding_dim :] = 0
            self.initialize_rows(torch.arange(start, start + len(weights)), weights, learning_rate)

    def initialize_rows(self, row_indices: Tensor, weights: Tensor, learning_rate: float) -> None:
        """Set the weights of the global rows `row_indices`, and reset their optimizer state."""
        assert self.optimizer
        state = self.optimizer.make_initial_state(weights, learning_rate)
        self._write_rows(row_indices, torch.cat([weights, state], 1))

    def fetch_rows(self, lookup: EmbeddingLookup) -> LookupResult:
        """Gather the lookup's rows from all shards. Every worker must call this collective."""
        group, device = self.group, self.data.device
        if group.world_size == 1:
            return LookupResult(self._read_weights(lookup.row_indices), lookup.split_sizes, lookup.row_indices)
        shard_rows = lookup.row_indices.cpu() // group.world_size
        requested_rows, request_counts = group.all_to_all(shard_rows, lookup.split_sizes, f"{self.name}.ids")
        first_indices, inverse_indices = factorize_ids(requested_rows.numpy())
        local_rows = torch.from_numpy(requested_rows.numpy()[first_indices]).to(device)
        request_indices = torch.from_numpy(inverse_indices).to(device).long()
        response = self._read_weights(local_rows[request_indices])
        weights, _ = group.all_to_all(response, request_counts, f"{self.name}.weights", lookup.split_sizes)
        return LookupResult(weights, lookup.split_sizes, local_rows, request_indices, request_counts)

    def apply_gradient(self, fetched: LookupResult, gradient: Tensor, learning_rate: Tensor, l2: float) -> None:
        """Sum the gradient of `fetched.weights` over the workers, and update the rows. This is a collective."""
        assert self.optimizer
        if fetched.request_indices is not None:
            name = f"{self.name}.gradient"
            received, _ = self.group.all_to_all(gradient, fetched.counts_per_worker, name, fetched.request_counts)
            gradient = gradient.new_zeros(len(fetched.local_rows), self.shape.width)
            gradient.index_add_(0, fetched.request_indices, received)
        if l2:
            gradient.add_(self._read_weights(fetched.local_rows), alpha=l2)
        self.optimizer.update_rows(self._storage, fetched.local_rows, gradient, learning_rate)

    def save(self, directory: str) -> None:
        """Write this shard in chunks. Each records its first global row and stride, so any world size can load it."""
        chunk_rows = max(1, _CHUNK_BYTES // (4 * self.data.shape[1]))
        for start in range(0, len(self.data), chunk_rows):
            first_row = start * self.group.world_size + self.group.rank
            chunk = {
                "rows": self.data[start : start + chunk_rows],
                "first_and_stride": torch.tensor([first_row, self.group.world_size]),
            }
            files.write_bytes(f"{directory}/{self.name}/{first_row:010}.safetensors", safetensors.torch.save(chunk))

    def load(self, directory: str, saved_row_count: int) -> None:
        """Read this shard's rows. If the table has grown since it was saved, the new rows keep their values.

        Raises UserError unless the files hold `saved_row_count` rows in total.
        """
        table_directory, row_count = f"{directory}/{self.name}", 0
        for file_name in files.list_files(table_directory):
            if not file_name.endswith(".safetensors"):
                continue
            chunk = safetensors.torch.load(files.read_bytes(f"{table_directory}/{file_name}"))
            first_row, stride = chunk["first_and_stride"].tolist()
            self._write_rows(first_row + stride * torch.arange(len(chunk["rows"])), chunk["rows"])
            row_count += len(chunk["rows"])
        if row_count != saved_row_count:
            raise make_damage_error(table_directory, f"holds {row_count:,} of {saved_row_count:,} table rows")

    def _read_weights(self, local_rows: Tensor) -> Tensor:
        if should_use_cpu_kernels(self._storage):
            return gather_rows(self._storage, local_rows, self.shape.width)
        return self._storage[:, : self.shape.width].index_select(0, local_rows)

    def _write_rows(self, row_indices: Tensor, values: Tensor) -> None:
        """Write those of the global rows that belong to this shard. A read-only table drops the optimizer state."""
        if self.group.world_size > 1:
            is_local = row_indices % self.group.world_size == self.group.rank
            row_indices, values = row_indices[is_local] // self.group.world_size, values[is_local]
        self.data.index_copy_(0, row_indices.to(self.data.device), values[:, : self.data.shape[1]].to(self.data.device))


def get_stored_width(shape: TableShape, optimizer: SparseOptimizer | None) -> int:
    """Return the number of fp32 values in a row, including its optimizer state."""
    return shape.width + (optimizer.state_width if optimizer else 0)
