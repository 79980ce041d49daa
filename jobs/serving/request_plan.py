"""The steps that compute the batch job's projection from the columns that a request has.

A column that all rows share has one value, and so has whatever is computed from such columns alone. A node that reads
one joined table is looked up in the export, unless the request replaces one of the columns that it reads.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from ctr_models.common.buffers import make_contiguous, wrap_numbers
from ctr_models.common.columns import to_int64
from ctr_models.common.ragged import make_list_array
from jobs.engines.projection import PlannedExpression, evaluate_planned
from jobs.feature_table.columns import EVENT_TIME, PAGE_INDEX
from jobs.feature_table.inputs.graph import ColumnNode, add_failure_nodes, check_failure
from jobs.feature_table.inputs.sources import EVENT_TIME_NODE, TIME_NODE
from jobs.kernels.casts import cast_values
from jobs.serving.joined_tables import JoinedTable
from jobs.serving.mapped_tables import RowSelector
from jobs.serving.request_graph import RequestGraph
from jobs.serving.request_pages import find_pages
from schemas.errors import UserError
from schemas.lineage import ColumnRef
from schemas.manifest import PAGE_COLUMN, TIME_COLUMN, USER_COLUMN


class MissingColumnError(UserError):
    """The request lacks a column that the model needs."""


@dataclass
class _Step:
    compute: Callable[..., Sequence[pa.Array | None]]
    """Receives the request's row count and the inputs, which have equal lengths."""
    inputs: list[str]
    outputs: list[str] = field(default_factory=list)


class RequestColumns:
    """The values of one request's nodes, by name."""

    def __init__(self, values: dict[str, pa.Array], row_count: int) -> None:
        self.values, self.row_count = values, row_count
        self._broadcast_values: dict[str, pa.Array] = {}
        self._zeros = wrap_numbers(np.zeros(row_count, np.int32))

    def align(self, names: Sequence[str]) -> list[pa.Array]:
        """Return columns of equal length, which have one value if all of them are shared."""
        columns = [self.values[name] for name in names]
        return self.broadcast(names) if len(columns) > 1 and len(set(map(len, columns))) > 1 else columns

    def broadcast_integers(self, name: str) -> np.ndarray:
        integers = to_int64(self.values[name])
        return integers.repeat(self.row_count // len(integers))

    def broadcast(self, names: Sequence[str]) -> list[pa.Array]:
        """Return a value for every row."""
        values, cache = self.values, self._broadcast_values
        if shared := [name for name in names if len(values[name]) < self.row_count and name not in cache]:
            cache |= zip(
                shared,
                pa.record_batch([values[name] for name in shared], shared).take(self._zeros).columns,
                strict=True,
            )
        return [cache.get(name, values[name]) for name in names]


class RequestPlan:
    """The plan for requests that have `columns`. Raises UserError if they do not suffice.

    Args:
        is_single_page: Whether the rows are one page, which then needs no id.
        first_row_time: The time of the first row, in a log without timestamps.

    Attributes:
        inputs: Those of `columns` that are read.
        order_nodes: What orders the rows of a page, as far as the request has it.
    """

    def __init__(
        self,
        graph: RequestGraph,
        tables: Mapping[str, JoinedTable],
        columns: Collection[ColumnRef],
        is_single_page: bool,
        first_row_time: int,
    ) -> None:
        self._graph, self._tables, self._columns = graph, tables, columns
        self._is_single_page, self._first_row_time = is_single_page, first_row_time
        self.inputs: list[ColumnRef] = []
        self._steps: list[_Step] = []
        self._join_steps: dict[str, _Step] = {}
        self._planned_names: set[str] = set()
        self._add_nodes([TIME_NODE, *add_failure_nodes(graph.outputs.values())])
        # Without the position, rows keep their input order, so the key must not sort them.
        has_position = bool(graph.order_nodes) and self._try_add_node(graph.order_nodes[0])
        self.order_nodes = [node for node in graph.order_nodes if has_position and self._try_add_node(node)]
        self._steps = [step for step in self._steps if step.outputs]
        for alias, step in self._join_steps.items():
            step.compute = partial(step.compute, tables[alias].table.select(step.outputs))
        nodes = [*graph.outputs.values(), *self.order_nodes]
        failures = {name: spec_key for node in nodes for name, (spec_key, _) in node.failures.items()}
        self._failures = {name: spec_key for name, spec_key in failures.items() if name in self._planned_names}

    def run(self, inputs: Mapping[ColumnRef, pa.Array], row_count: int) -> RequestColumns:
        """Compute the graph's outputs, `TIME_COLUMN` and, if the spec has pages, `PAGE_INDEX`."""
        values = {self._graph.column_nodes[column].name: inputs[column] for column in self.inputs}
        request = RequestColumns(values, row_count)
        for step in self._steps:
            columns = request.align(step.inputs)
            values.update(zip(step.outputs, step.compute(row_count, *columns), strict=False))  # type: ignore[arg-type]
        for name, spec_key in self._failures.items():
            check_failure(spec_key, values[name])
        return request

    def _add_step(self, compute: Callable[..., Sequence], inputs: Sequence[ColumnNode], outputs: list[str]) -> _Step:
        self._add_nodes(inputs)
        self._steps.append(_Step(compute, [node.name for node in inputs], outputs))
        self._planned_names.update(outputs)
        return self._steps[-1]

    def _add_nodes(self, nodes: Iterable[ColumnNode]) -> None:
        for node in nodes:
            if node.name not in self._planned_names:
                self._add_node(node)
                self._planned_names.add(node.name)

    def _try_add_node(self, node: ColumnNode) -> bool:
        try:
            self._add_nodes([node])
        except MissingColumnError:
            return False
        return True

    def _add_node(self, node: ColumnNode) -> None:
        graph = self._graph
        column, alias = graph.columns.get(node.name), graph.get_table_alias(node)
        if column and column in self._columns and not self._is_derivable(column, node):
            self.inputs.append(column)
        elif alias and self._is_stored(alias, node):
            self._add_lookup(alias).outputs.append(node.name)
        elif derivation := graph.derivations.get(node.name):
            self._check_servable(derivation.planned, derivation.spec_key, node)
            compute = partial(_derive_column, derivation.planned, derivation.spec_key, node.data_type)
            self._add_step(compute, derivation.inputs, [node.name])
        elif column:
            self._add_implied_column(column, node)
        elif node.expression:
            names, planned = node.expression
            self._check_servable(planned, graph.resolver.spec_keys[names[0]], node)
            make_scope = graph.resolver.names.bind_scope(planned.column_names, [node.name for node in node.inputs])
            self._add_step(partial(_evaluate_expression, planned, make_scope), node.inputs, list(names))
        elif node.kernel:
            self._add_step(partial(_run_kernel, node.kernel), node.inputs, [node.name])
        elif node.name == EVENT_TIME:
            self._add_event_time()
        else:
            assert node.name == TIME_COLUMN, node.name
            self._add_page_time()

    def _is_derivable(self, column: ColumnRef, node: ColumnNode) -> bool:
        """The batch job ignores an input column that is named like a derived one, so the raw columns take priority."""
        derivation = self._graph.derivations.get(node.name)
        if not derivation or derivation.planned.needs_spark or column.alias != self._graph.spec.impressions.table:
            return False
        return all(map(self._is_available, derivation.inputs))

    def _is_available(self, node: ColumnNode) -> bool:
        if self._graph.columns.get(node.name) in self._columns:
            return True
        derivation = self._graph.derivations.get(node.name)
        return derivation is not None and all(map(self._is_available, derivation.inputs))

    def _is_stored(self, alias: str, node: ColumnNode) -> bool:
        is_replaced = any(column in self._columns for column in self._graph.find_columns([node]))
        return not is_replaced and alias in self._tables and node.name in self._tables[alias].table.columns

    def _check_servable(self, planned: PlannedExpression, spec_key: str, node: ColumnNode) -> None:
        if planned.needs_spark:
            replaced = [column for column in self._graph.find_columns([node]) if column in self._columns]
            names = ", ".join(sorted({f"'{self._graph.get_column_name(column)}'" for column in replaced}))
            raise UserError(
                f"{spec_key}: the Ranker cannot evaluate this{f' on {names}' if names else ''} without Spark: "
                f"{planned.spark_reason}. Use only functions on the allowlist, or log the value as a column."
            )

    def _add_lookup(self, alias: str) -> _Step:
        if alias not in self._join_steps:
            table = self._tables[alias]
            describe_miss = partial(self._describe_miss, alias) if alias == self._graph.time_alias else None
            inputs = [*table.key.left_nodes, *([TIME_NODE] if table.is_versioned else [])]
            self._join_steps[alias] = self._add_step(partial(_lookup_rows, table, describe_miss), inputs, [])
        return self._join_steps[alias]

    def _describe_miss(self, alias: str) -> str:
        """The table that has the time has a row for each page, so a miss means that the request is incomplete."""
        graph, stored_names = self._graph, self._join_steps[alias].outputs
        nodes = [node for node in graph.table_nodes[alias] if node.name in stored_names]
        names = [graph.get_column_name(column) for column in graph.find_columns(nodes) if column.derive_index is None]
        return (
            f"The export has no row of table '{alias}' with the request's key. "
            f"Add these columns of that row to the request: {', '.join(dict.fromkeys(names))}."
        )

    def _add_implied_column(self, column: ColumnRef, node: ColumnNode) -> None:
        """The rows of a single page imply an exploded list and its element numbers."""
        graph, spec = self._graph, self._graph.spec
        table = spec.tables[spec.impressions.table]
        if self._is_single_page and column.alias == spec.impressions.table:
            for name, list_name in table.explode.items():
                if list_name == column.name:
                    self._add_step(_collect_list, [graph.column_nodes[ColumnRef(column.alias, name)]], [node.name])
                    return
            if column.name == table.element_number:
                self._add_step(partial(_number_rows, 1, node.data_type), [], [node.name])
                return
        raise MissingColumnError(f"The request lacks the column '{graph.get_column_name(column)}'.")

    def _add_event_time(self) -> None:
        if source := self._graph.spec.impressions.time:
            self._add_step(
                partial(_read_times, source), [self._graph.resolver.resolve_source(source, "")], [EVENT_TIME]
            )
        else:
            self._add_step(partial(_number_rows, self._first_row_time, pa.int64()), [], [EVENT_TIME])

    def _add_page_time(self) -> None:
        graph, spec = self._graph, self._graph.spec
        page, user = graph.projection[PAGE_COLUMN], graph.projection[USER_COLUMN]
        self._add_nodes([EVENT_TIME_NODE])
        if spec.impressions.page and not self._try_add_node(page):
            if self._is_single_page:
                page = ColumnNode("_single_page", pa.int64(), frozenset())
                self._add_step(lambda _: [wrap_numbers(np.zeros(1, np.int64))], [], [page.name])
            elif graph.reads_pages:
                self._add_nodes([page])
        if page.name not in self._planned_names:
            self._add_step(lambda _, times: [times], [EVENT_TIME_NODE], [TIME_COLUMN])
            return
        # An as-of join needs the page's time, so the user is left out if it may come from one.
        user_aliases = user.aliases - {"", spec.impressions.table}
        has_user = spec.impressions.user and not user_aliases and self._try_add_node(user)
        inputs = [EVENT_TIME_NODE, page, *([user] if has_user else [])]
        self._add_step(partial(find_pages, spec.schedule), inputs, [PAGE_INDEX, TIME_COLUMN])


def _run_kernel(kernel: Callable[..., pa.Array], _: int, *columns: pa.Array) -> list[pa.Array]:
    return [make_contiguous(kernel(*columns))]


def _evaluate_expression(
    planned: PlannedExpression, make_scope: Callable[..., dict[str, pa.Array]], _: int, *columns: pa.Array
) -> Sequence[pa.Array | None]:
    return evaluate_planned(planned, make_scope(columns), len(columns[0]) if columns else 1)


def _derive_column(
    planned: PlannedExpression, spec_key: str, data_type: pa.DataType, _: int, *columns: pa.Array
) -> list[pa.Array]:
    scope = dict(zip(planned.column_names, columns, strict=True))
    values, failures = evaluate_planned(planned, scope, len(columns[0]) if columns else 1)
    if failures is not None:
        check_failure(spec_key, failures)
    return [values if values.type == data_type else cast_values(values, data_type)]


def _lookup_rows(
    table: JoinedTable, describe_miss: Callable[[], str] | None, selector: RowSelector, _: int, *columns: pa.Array
) -> list[pa.Array]:
    indices = table.find_rows(columns[:-1], columns[-1]) if table.is_versioned else table.find_rows(columns, None)
    if describe_miss and table.default_index in indices:
        raise MissingColumnError(describe_miss())
    return selector.take(wrap_numbers(indices)).columns


def _collect_list(row_count: int, elements: pa.Array) -> list[pa.Array]:
    if len(elements) < row_count:
        elements = pa.repeat(elements[0], row_count)
    return [make_list_array(elements, np.array([row_count]))]


def _number_rows(first: int, data_type: pa.DataType, row_count: int) -> list[pa.Array]:
    return [wrap_numbers(np.arange(first, first + row_count)).cast(data_type)]


def _read_times(source: str, _: int, times: pa.Array) -> list[pa.Array]:
    if times.null_count:
        raise UserError(f"'{source}' is the time of the request, so it cannot be missing.")
    return [times.view(pa.int64())]
