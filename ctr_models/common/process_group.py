"""The collective operations that training needs."""

from collections.abc import Callable

import torch
from torch import Tensor


class ProcessGroup:
    """A group of one process. `ctr_models.distributed` has the subclasses for Horovod and torch.distributed.

    Every worker must call the same collectives in the same order. Horovod matches the calls by their `name`.
    """

    rank = 0
    world_size = 1
    local_rank = 0
    local_world_size = 1

    def all_reduce_async(self, tensor: Tensor, name: str) -> Callable[[], object]:
        """Start summing `tensor` over all workers, in place. Return a function that waits for completion."""
        return lambda: None

    def all_reduce(self, tensor: Tensor, name: str) -> Tensor:
        """Sum `tensor` over all workers, in place, and return it."""
        self.all_reduce_async(tensor, name)()
        return tensor

    def all_to_all(
        self, tensor: Tensor, send_counts: list[int], name: str, receive_counts: list[int] | None = None
    ) -> tuple[Tensor, list[int]]:
        """Send `send_counts[r]` consecutive rows of `tensor` to each rank r.

        Return the received rows, and their count by source rank. A caller that knows these counts passes them as
        `receive_counts`, which can save one collective.
        """
        return tensor, send_counts

    def gather(self, tensor: Tensor, name: str) -> Tensor:
        """Return the concatenated rows of all workers on rank 0, and an empty tensor on the other ranks."""
        return self.all_to_all(tensor, [len(tensor)] + [0] * (self.world_size - 1), name)[0]

    def barrier(self, name: str) -> None:
        self.all_reduce(torch.zeros(1), name)

    def shutdown(self) -> None:
        """Release the group after the last collective."""
