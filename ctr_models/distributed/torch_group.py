"""A process group on torch.distributed, for workers that `torchrun` started."""

import os
from collections.abc import Callable

import torch
from torch import Tensor, distributed

from ctr_models.common.process_group import ProcessGroup


class TorchProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        self.rank, self.world_size = distributed.get_rank(), distributed.get_world_size()
        self.local_rank, self.local_world_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])

    def all_reduce_async(self, tensor: Tensor, name: str) -> Callable[[], object]:
        return distributed.all_reduce(tensor, async_op=True).wait

    def all_to_all(
        self, tensor: Tensor, send_counts: list[int], name: str, receive_counts: list[int] | None = None
    ) -> tuple[Tensor, list[int]]:
        if receive_counts is None:
            counts = torch.empty(self.world_size, dtype=torch.int64)
            distributed.all_to_all_single(counts, torch.tensor(send_counts))
            receive_counts = counts.tolist()
        received = tensor.new_empty((sum(receive_counts), *tensor.shape[1:]))
        distributed.all_to_all_single(received, tensor.contiguous(), receive_counts, send_counts)
        return received, receive_counts

    def shutdown(self) -> None:
        distributed.destroy_process_group()
