"""Packing of batches into one contiguous buffer, so that a single copy transfers them to a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctr_models.data.batch import Batch, map_leaves

_ALIGNMENT_BYTES = 256  # The tensor alignment that CUDA kernels with vectorized loads may assume.


class _TensorSlice(NamedTuple):
    """A tensor's byte range in the buffer."""

    start: int
    end: int
    dtype: torch.dtype
    shape: torch.Size


@dataclass(frozen=True)
class PackedBatch:
    """A batch whose tensors are serialized into `buffer`."""

    row_count: int  # Without padding.
    tensor_layout: Any  # The `Batch` with a `_TensorSlice` for each tensor. Equal shapes give equal layouts.
    buffer: Tensor  # uint8

    def to(self, device: torch.device) -> Batch:
        """Unpack into a batch whose tensors are views of the buffer on `device`."""
        buffer = self.buffer.to(device)

        def make_view(location: _TensorSlice) -> Tensor:
            # `.data` gives each view a separate version counter, so autograd tracks in-place changes per tensor.
            return buffer[location.start : location.end].view(location.dtype).view(location.shape).data

        return map_leaves(self.tensor_layout, _TensorSlice, make_view)


def pack_batches(batches: Sequence[Batch], row_counts: Sequence[int], device: torch.device) -> list[PackedBatch]:
    """Copy `batches` to `device` from pinned memory on the current stream, and block until the copy completes.

    `row_counts` has each batch's row count before padding.
    """
    layouts, arrays_by_batch, byte_counts = zip(*map(_compute_layout, batches), strict=True)
    staging_buffer = torch.empty(sum(byte_counts), dtype=torch.uint8, pin_memory=device.type == "cuda")
    batch_buffers = np.split(staging_buffer.numpy(), np.cumsum(byte_counts)[:-1])
    for arrays, batch_buffer in zip(arrays_by_batch, batch_buffers, strict=True):
        for start, array in arrays:
            batch_buffer[start : start + array.nbytes] = array.ravel().view(np.uint8)
    return list(map(PackedBatch, row_counts, layouts, staging_buffer.to(device).split(byte_counts)))


def _compute_layout(batch: Batch) -> tuple[Any, list[tuple[int, np.ndarray]], int]:
    """Return the tensor layout, the (byte offset, data) of each tensor, and the total size in bytes."""
    arrays, byte_count = [], 0

    def allocate_slice(tensor: Tensor) -> _TensorSlice:
        nonlocal byte_count
        start, end = byte_count, byte_count + tensor.nbytes
        arrays.append((start, tensor.numpy()))
        byte_count = end + -end % _ALIGNMENT_BYTES
        return _TensorSlice(start, end, tensor.dtype, tensor.shape)

    layout = map_leaves(batch, Tensor, allocate_slice)
    return layout, arrays, byte_count
