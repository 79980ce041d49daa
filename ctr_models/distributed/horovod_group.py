"""A process group on Horovod. It uses Gloo, and NCCL for GPU tensors if Horovod was built with NCCL."""

import os
import time
from collections.abc import Callable
from typing import Any

import horovod.torch as hvd
import torch
from torch import Tensor

from ctr_models.common.process_group import ProcessGroup


class HorovodProcessGroup(ProcessGroup):
    def __init__(self) -> None:
        # The negotiation interval in ms. A short one reduces GPU idle time, but on a CPU it competes with the step.
        os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.1" if torch.cuda.is_available() else "3")
        hvd.init()
        self.rank, self.world_size = hvd.rank(), hvd.size()
        self.local_rank, self.local_world_size = hvd.local_rank(), hvd.local_size()

    def all_reduce_async(self, tensor: Tensor, name: str) -> Callable[[], object]:
        handle = hvd.allreduce_async_(_to_transport_device(tensor), name=name, op=hvd.Sum)
        return lambda: tensor.copy_(_wait_for_result(handle))

    def all_to_all(
        self, tensor: Tensor, send_counts: list[int], name: str, receive_counts: list[int] | None = None
    ) -> tuple[Tensor, list[int]]:
        received, counts = _wait_for_result(
            hvd.alltoall_async(_to_transport_device(tensor).contiguous(), send_counts, name=name)
        )
        return received.to(tensor.device), counts.tolist()

    def shutdown(self) -> None:
        hvd.shutdown()


def _to_transport_device(tensor: Tensor) -> Tensor:
    """Copy a GPU tensor to host memory if Horovod was built without NCCL."""
    return tensor.cpu() if tensor.is_cuda and not hvd.nccl_built() else tensor


def _wait_for_result(handle: int) -> Any:
    """Poll with sleeps. `hvd.synchronize` alone spins with the GIL, which starves the reader and Horovod's thread."""
    while not hvd.poll(handle):
        time.sleep(2e-5)
    return hvd.synchronize(handle)
