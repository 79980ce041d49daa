"""Replay of training steps as CUDA graphs. Launching a step's kernels takes longer than the GPU needs to run them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ctr_models.data.batch import Batch
from ctr_models.data.packing import PackedBatch


@dataclass
class _CapturedStep:
    key: Hashable
    layout: Any
    # A graph reads and writes fixed addresses, so these are its static input and output.
    buffer: Tensor
    loss: Tensor
    graph: torch.cuda.CUDAGraph | None = None  # None until the second step with this key and layout.


class CudaGraphCache:
    """One graph per step function and batch layout. The graphs never run concurrently, so they share a memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self._entries: list[_CapturedStep] = []

    def __len__(self) -> int:
        return sum(entry.graph is not None for entry in self._entries)

    def run_step(self, key: Hashable, step: Callable[[Batch], Tensor], batch: PackedBatch) -> Tensor:
        """Return `step(batch)`, which is valid until the next call. `key` identifies the function `step`."""
        entry = next((item for item in self._entries if item.key == key and item.layout == batch.tensor_layout), None)
        if entry is None:
            # The first step of a layout runs eagerly, because CUDA libraries cannot initialize during a capture.
            loss = step(batch.to(self._device))
            self._entries.insert(0, _CapturedStep(key, batch.tensor_layout, torch.empty_like(batch.buffer), loss))
            return loss
        if entry.graph is None:
            entry.graph, entry.loss = self._capture_graph(step, replace(batch, buffer=entry.buffer).to(self._device))
        entry.buffer.copy_(batch.buffer)
        entry.graph.replay()
        return entry.loss

    def _capture_graph(self, step: Callable[[Batch], Tensor], batch: Batch) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        # `torch.cuda.graph` would also empty the allocator caches, which the data loader's threads are using.
        graph, current_stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current_stream)
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                loss = step(batch)
            finally:
                graph.capture_end()
        current_stream.wait_stream(self._stream)
        return graph, loss
