"""Columns as a graph of Arrow kernels. Equal nodes are computed once, and a node can be computed before a join."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from ctr_models.common.columns import ArrowColumn
from jobs.engines.projection import PlannedExpression
from jobs.kernels.casts import keep_where
from schemas.base import compute_config_hash
from schemas.errors import UserError

_FAILURE_HINT = "Cast to a wider type, or use `try_cast`, `try_multiply`, `try_to_timestamp` or the like to get null."


@dataclass(frozen=True)
class ColumnNode:
    """A stored column, the value or failure of a user's expression, or a kernel applied to other nodes."""

    name: str
    """Equal definitions have equal names. A table that has a column of this name has the node's values."""
    data_type: pa.DataType
    aliases: frozenset[str]
    """The tables that it is computed from."""
    inputs: tuple[ColumnNode, ...] = ()
    kernel: Callable[..., ArrowColumn] | None = None
    expression: tuple[tuple[str, str], PlannedExpression] | None = None
    """An entry for `add_expressions`, which must run before `evaluate_nodes`."""
    failures: Mapping[str, tuple[str, ColumnNode]] = field(default_factory=dict)
    """The spec key and the node of each failure that makes this value invalid, by the node's name."""
    is_nullable: bool = True
    """The nullability of its field in the result of `project_rows`."""


def make_row_node(name: str, data_type: pa.DataType) -> ColumnNode:
    """Return the node of a column that belongs to the joined row, but to none of its tables."""
    return ColumnNode(name, data_type, aliases=frozenset([""]))


def apply_kernel(kernel: Callable[..., Any], *inputs: ColumnNode, **options: Any) -> ColumnNode:
    """Return the node `kernel(*inputs, **options)`. The kernel's name identifies it, so it must not be a closure."""

    def run_kernel(*columns: ArrowColumn) -> ArrowColumn:
        values = kernel(*columns, **options)
        return values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)

    definition = [kernel.__module__, kernel.__qualname__, [node.name for node in inputs], repr(options)]
    return ColumnNode(
        name=f"_{compute_config_hash(definition)}",
        data_type=run_kernel(*(pa.array([], node.data_type) for node in inputs)).type,
        aliases=frozenset().union(*(node.aliases for node in inputs)),
        inputs=inputs,
        kernel=run_kernel,
        failures={name: failure for node in inputs for name, failure in node.failures.items()},
    )


def add_failure(node: ColumnNode, spec_key: str, failure: ColumnNode) -> ColumnNode:
    """Return `node`, which now raises UserError on a row whose string `failure` is not null."""
    return replace(node, failures={**node.failures, failure.name: (spec_key, failure)})


def restrict_failures(node: ColumnNode, condition: ColumnNode) -> ColumnNode:
    """Return `node`, which now fails only on the rows that satisfy `condition`."""
    restricted = replace(node, failures={})
    for spec_key, failure in node.failures.values():
        restricted = add_failure(restricted, spec_key, apply_kernel(keep_where, condition, failure))
    return restricted


def add_failure_nodes(nodes: Iterable[ColumnNode]) -> list[ColumnNode]:
    """Return `nodes` and their failures, which is all that `project_rows` evaluates."""
    return [required for node in nodes for required in [node, *(failure for _, failure in node.failures.values())]]


def walk_nodes(nodes: Iterable[ColumnNode], is_boundary: Callable[[ColumnNode], bool]) -> Iterator[ColumnNode]:
    """Yield `nodes` and everything that they are computed from, once each, but not the inputs of a boundary."""
    visited, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()).name not in visited:
            visited.add(node.name)
            yield node
            pending += [] if is_boundary(node) else node.inputs


def evaluate_nodes(outputs: Mapping[str, ColumnNode], rows: pa.Table) -> pa.Table:
    """Return a column for each of `outputs`, without checking their failures."""
    values = dict(zip(rows.column_names, rows.columns, strict=True))
    result = rows.select([])
    for name, node in outputs.items():
        result = result.append_column(name, _evaluate_node(node, values))
    return result


def project_rows(outputs: Mapping[str, ColumnNode], rows: pa.Table) -> pa.Table:
    """Return a column for each of `outputs`. Raises UserError if one fails on a row."""
    values = dict(zip(rows.column_names, rows.columns, strict=True))
    for node in outputs.values():
        for spec_key, failure in node.failures.values():
            check_failure(spec_key, _evaluate_node(failure, values))
    columns = {name: _evaluate_node(node, values) for name, node in outputs.items()}
    schema = pa.schema(pa.field(name, column.type, outputs[name].is_nullable) for name, column in columns.items())
    return pa.table(columns, schema)


def check_failure(spec_key: str, messages: ArrowColumn) -> None:
    """Raise UserError with the first of a failure node's `messages` that is not null."""
    if messages.null_count < len(messages):
        raise UserError(f"{spec_key}: {messages.drop_null()[0].as_py()}. {_FAILURE_HINT}")


def _evaluate_node(node: ColumnNode, values: dict[str, ArrowColumn]) -> ArrowColumn:
    if node.name not in values:
        assert node.kernel, f"the rows lack the column {node.name}"
        values[node.name] = node.kernel(*(_evaluate_node(input_node, values) for input_node in node.inputs))
    return values[node.name]
