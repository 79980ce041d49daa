"""Typed expression nodes, and the batch of rows on which they are evaluated."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import get_null_mask
from jobs.kernels.casts import to_numpy


class UnsupportedExpressionError(Exception):
    """The expression is outside the allowlist, so only Spark can evaluate it. The message names the cause."""


class UnsupportedArgumentsError(Exception):
    """A function is on the allowlist, but not with these arguments. The optional message states the requirement."""


@dataclass(eq=False)
class Node:
    """A typed expression. Equal subexpressions share one node, so a batch evaluates them once."""

    type: pa.DataType
    compute: Callable[[Batch], pa.Array] | None = None
    """None for a constant, and for a column or a lambda parameter, whose values the batch provides."""
    constant: pa.Scalar | None = None
    is_literal: bool = False
    casts: dict[pa.DataType, Node] = field(default_factory=dict)


class Batch:
    """Memoizes the values of nodes on `row_count` rows. A child batch has the rows of `parent` at `indices`."""

    def __init__(
        self, row_count: int, values: dict[Node, pa.Array], parent: Batch | None = None, indices: Any = None
    ) -> None:
        self.row_count, self._values, self._parent, self._indices = row_count, values, parent, indices

    def evaluate(self, node: Node) -> pa.Array:
        if node not in self._values:
            if node.constant is not None:
                # Arrow cannot repeat a list zero times.
                values = pa.repeat(node.constant, self.row_count or 1)
                self._values[node] = values if self.row_count else values[:0]
            elif self._parent and self._parent._has_values(node):
                self._values[node] = self._parent.evaluate(node).take(self._indices)
            else:
                assert node.compute
                self._values[node] = node.compute(self)
        return self._values[node]

    def select_rows(self, indices: Any, parameter_values: dict[Node, pa.Array]) -> Batch:
        return Batch(len(indices), parameter_values, self, indices)

    def _has_values(self, node: Node) -> bool:
        return node in self._values or bool(self._parent and self._parent._has_values(node))


def apply_kernel(
    kernel: Callable[..., pa.Array], result_type: pa.DataType, *arguments: Node, accepts_scalars: bool = False
) -> Node:
    """Return a node that calls `kernel` on arrays. With `accepts_scalars`, a constant argument may be a scalar."""
    if all(argument.constant is not None for argument in arguments):
        return Node(result_type, constant=kernel(*map(Batch(1, {}).evaluate, arguments))[0])

    def compute(batch: Batch) -> pa.Array:
        values = [
            argument.constant if accepts_scalars and argument.constant is not None else batch.evaluate(argument)
            for argument in arguments
        ]
        return kernel(*values)

    return Node(result_type, compute)


def apply_numpy(function: Callable[..., np.ndarray], result_type: pa.DataType, *arguments: Node) -> Node:
    """Return a node that calls `function` on the numbers that store `arguments`, and is null where any is null."""

    def kernel(*arrays: pa.Array) -> pa.Array:
        null_masks = [get_null_mask(array) for array in arrays if array.null_count]
        with np.errstate(all="ignore"):
            results = function(*map(to_numpy, arrays))
        results = results.astype(f"{results.dtype.kind}{result_type.byte_width}", copy=False)
        return pa.array(results, mask=np.logical_or.reduce(null_masks) if null_masks else None).view(result_type)

    return apply_kernel(kernel, result_type, *arguments)


def make_literal(value: Any, data_type: pa.DataType | None = None) -> Node:
    scalar = pa.scalar(value, data_type)
    return Node(scalar.type, constant=scalar, is_literal=True)


def require(condition: object, requirement: str = "") -> None:
    if not condition:
        raise UnsupportedArgumentsError(requirement)


def get_constant(node: Node, data_type: pa.DataType, parameter_name: str) -> Any:
    """Return the Python value of `node`, which must be a non-null constant of `data_type`."""
    require(node.type == data_type)
    value = None if node.constant is None else node.constant.as_py()
    require(value is not None, f"the {parameter_name} must be a constant")
    return value
