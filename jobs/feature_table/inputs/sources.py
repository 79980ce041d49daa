"""Resolves a spec's sources to nodes. A source is a column name, `alias.column` or a Spark SQL expression."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.columns import ArrowColumn
from jobs.engines.projection import PlannedExpression, plan_expression
from jobs.feature_table.columns import EVENT_TIME
from jobs.feature_table.inputs.graph import ColumnNode, add_failure, apply_kernel, make_row_node
from jobs.kernels.types import format_type
from schemas.base import compute_config_hash
from schemas.errors import UserError
from schemas.lineage import ColumnLineage
from schemas.manifest import DAY_COLUMN, TIME_COLUMN
from schemas.spec import Spec

EVENT_TIME_NODE = make_row_node(EVENT_TIME, pa.int64())
TIME_NODE = make_row_node(TIME_COLUMN, pa.int64())
DAY_NODE = make_row_node(DAY_COLUMN, pa.int32())


@dataclass(frozen=True)
class ExpressionNames:
    """The names that expressions use: each column's, and each alias as a struct. The first use of a name wins."""

    internal_names: Mapping[str, Mapping[str, str]]
    """By alias and column."""

    def get_scope(self, rows: pa.Table) -> pa.Table:
        """Return those columns of `rows` that expressions can name, under these names."""
        scope, columns = rows.select([]), rows.columns
        for name, indices in self._locate_names(rows.column_names).items():
            scope = scope.append_column(name, _select_value(columns, indices))
        return scope

    def bind_scope(
        self, names: Sequence[str], internal_names: Sequence[str]
    ) -> Callable[[Sequence[ArrowColumn]], dict[str, ArrowColumn]]:
        """Return a function that computes `names` of the scope from the columns `internal_names`."""
        indices = self._locate_names(internal_names)
        return lambda columns: {name: _select_value(columns, indices[name]) for name in names}

    def _locate_names(self, present_names: Sequence[str]) -> dict[str, int | dict[str, int]]:
        """Return the index in `present_names` of each column, and of each field of an alias."""
        indices, used_names = {name: index for index, name in enumerate(present_names)}, set()
        located: dict[str, int | dict[str, int]] = {}
        for columns in self.internal_names.values():
            for name, internal_name in columns.items():
                if name.lower() not in used_names and internal_name in indices:
                    located[name] = indices[internal_name]
                used_names.add(name.lower())
        for alias, columns in self.internal_names.items():
            fields = {name: indices[internal] for name, internal in columns.items() if internal in indices}
            if fields and alias.lower() not in used_names:
                located[alias] = fields
            used_names.add(alias.lower())
        return located


def _select_value(columns: Sequence[ArrowColumn], indices: int | dict[str, int]) -> ArrowColumn:
    if isinstance(indices, int):
        return columns[indices]
    return pc.make_struct(*(columns[index] for index in indices.values()), field_names=list(indices))


class SourceResolver:
    """Resolves sources on the joined row. In each method, `spec_key` is the spec key that errors name.

    Args:
        types: The type of each column, by (alias, column).
        planned_expressions: Sources that are planned already. The attribute also gains those that are resolved.
    """

    def __init__(
        self,
        spec: Spec,
        types: Mapping[tuple[str, str], pa.DataType],
        planned_expressions: Mapping[str, PlannedExpression] = {},
    ) -> None:
        self.spec, self.planned_expressions = spec, dict(planned_expressions)
        # An internal name is unique in the joined row, and no column of a table can have it.
        self.columns = {
            alias: {
                name: ColumnNode(f"_c{alias_index}_{index}", types[alias, name], frozenset([alias]))
                for index, name in enumerate(spec.tables[table].column_names)
            }
            for alias_index, (alias, table) in enumerate(spec.tables_by_alias.items())
        }
        self.names = ExpressionNames(
            {alias: {name: node.name for name, node in nodes.items()} for alias, nodes in self.columns.items()}
        )
        schema = pa.schema((node.name, node.data_type) for nodes in self.columns.values() for node in nodes.values())
        self._scope_schema = self.names.get_scope(schema.empty_table()).schema
        self._nodes: dict[str, ColumnNode] = {}
        self.spec_keys: dict[str, str] = {}  # The first spec key of each expression, by the name of its value.

    def resolve_source(self, source: str, spec_key: str) -> ColumnNode:
        """Raises UserError unless `source` is a column or a row-level expression."""
        if column := self.spec.resolve_column(source):
            return self.columns[column[0]][column[1]]
        if source not in self._nodes:
            self._nodes[source] = self._resolve_expression(source, spec_key)
        node = self._nodes[source]
        return replace(node, failures={name: (spec_key, failure) for name, (_, failure) in node.failures.items()})

    def resolve_condition(self, source: str, spec_key: str) -> ColumnNode:
        """Return the boolean `source`, with null as false."""
        node = self.resolve_source(source, spec_key)
        if node.data_type != pa.bool_():
            raise UserError(f"{spec_key}: '{source}' is not a boolean. Use a comparison, such as `{source} = 1`.")
        return apply_kernel(_replace_null_with_false, node)

    def resolve_scalar(self, source: str, spec_key: str) -> ColumnNode:
        node = self.resolve_source(source, spec_key)
        if pa.types.is_nested(node.data_type):
            raise UserError(
                f"{spec_key}: '{source}' has type {format_type(node.data_type)}, but a scalar is required. "
                "For a list, use `tags`."
            )
        return node

    def _resolve_expression(self, source: str, spec_key: str) -> ColumnNode:
        planned = self.planned_expressions.get(source) or plan_expression(self._scope_schema, source, spec_key)
        self.planned_expressions[source] = planned
        references = sorted(ColumnLineage(self.spec).find_references(source), key=lambda column: column[:2])
        value_name, failure_name = (f"_{compute_config_hash([kind, source])}" for kind in ("value", "failure"))
        self.spec_keys[value_name] = spec_key
        value = ColumnNode(
            name=value_name,
            data_type=planned.data_type,
            aliases=frozenset(column.alias for column in references),
            inputs=tuple(self.columns[column.alias][column.name] for column in references),
            expression=((value_name, failure_name), planned),
        )
        failure = replace(value, name=failure_name, data_type=pa.string())
        return add_failure(value, spec_key, failure) if planned.failure else value


def make_constant(value: object, data_type: pa.DataType) -> ColumnNode:
    return apply_kernel(_repeat_value, TIME_NODE, value=pa.scalar(value, data_type))


def _repeat_value(rows: ArrowColumn, value: pa.Scalar) -> pa.Array:
    return pa.repeat(value, len(rows))


def _replace_null_with_false(values: ArrowColumn) -> ArrowColumn:
    return values.fill_null(False) if values.null_count else values
