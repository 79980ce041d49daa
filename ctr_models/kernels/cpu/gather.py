"""Gathering of embedding rows on a CPU. Prefetching overlaps the cache misses that `index_select` waits for in turn."""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from ctr_models.common.threads import parallel_for_rows
from ctr_models.kernels.cpu.lanes import intrinsic, load_lanes, store_lanes
from ctr_models.kernels.cpu.simd import LANES, jit_compile

_PREFETCH_DISTANCE = 16  # In rows.
_CACHE_LINE_VALUES = 16


def gather_rows(table: Tensor, row_indices: Tensor, width: int | None = None) -> Tensor:
    """Return `table[row_indices, :width]` of an fp32 matrix, without a gradient. Raise IndexError for a bad index."""
    rows = torch.empty(len(row_indices), table.shape[1] if width is None else width, dtype=table.dtype)
    parallel_for_rows(_gather_rows, [row_indices, rows], [table.contiguous()])
    return rows


@intrinsic
def _prefetch(typing_context: Any, array: Any, offset: Any) -> Any:
    """Start loading `array.flat[offset]` into the cache. Any offset is valid."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
        data, int32 = context.make_array(signature.args[0])(context, builder, arguments[0]).data, ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [data.type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # The constants select a read, all cache levels, and the data cache.
        builder.call(function, [builder.gep(data, [arguments[1]]), int32(0), int32(3), int32(1)])

    return numba.void(array, numba.int64), emit


@jit_compile
def _gather_rows(row_indices: np.ndarray, rows: np.ndarray, table: np.ndarray) -> None:
    width, stride = rows.shape[1], table.shape[1]
    for index, row in enumerate(row_indices):
        if not 0 <= row < len(table):
            raise IndexError("row_indices has an index outside the table.")
        upcoming = row_indices[min(index + _PREFETCH_DISTANCE, len(row_indices) - 1)] * stride
        for column in range(0, width + _CACHE_LINE_VALUES - 1, _CACHE_LINE_VALUES):
            _prefetch(table, upcoming + min(column, width - 1))
        if width < LANES:
            for column in range(width):
                rows[index, column] = table[row, column]
        else:
            for start in range(0, width, LANES):
                column = min(start, width - LANES)  # The last vector overlaps the previous one.
                store_lanes(rows, index * width + column, load_lanes(table, row * stride + column))
