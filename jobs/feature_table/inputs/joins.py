"""Left joins that neither drop nor duplicate rows, and that carry only the columns that the outputs need.

A node that reads only one joined table is computed before the join, once for each of that table's rows, if the table
has fewer rows than the left side.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from ctr_models.common.columns import ArrowColumn
from jobs.engines.joins import AsOf, left_join
from jobs.engines.projection import add_expressions
from jobs.engines.relation import Relation
from jobs.engines.scans import scan_table
from jobs.feature_table.columns import EVENT_TIME
from jobs.feature_table.inputs.graph import (
    ColumnNode,
    add_failure_nodes,
    apply_kernel,
    evaluate_nodes,
    make_row_node,
    walk_nodes,
)
from jobs.feature_table.inputs.sources import TIME_NODE, SourceResolver
from jobs.kernels.keys import find_null_keys
from schemas.impressions import JoinConfig
from schemas.manifest import TIME_COLUMN

VALID_FROM_COLUMN = "_valid_from"

type TableReader = Callable[[Sequence[str] | None], Relation]
"""Reads the named columns of a table, or all of them."""


def make_miss_mask(resolver: SourceResolver) -> ColumnNode:
    """Return a mask in which bit i is set if join i has a non-null key and no match."""
    misses = [
        apply_kernel(_find_misses, _get_match_node(join), *get_left_key(resolver, join))
        for join in resolver.spec.impressions.join
    ]
    return apply_kernel(_pack_bits, TIME_NODE, *misses)


def join_tables(
    resolver: SourceResolver,
    outputs: Iterable[ColumnNode],
    read_left: TableReader,
    left_columns: Mapping[str, str],
    readers: Mapping[str, TableReader],
) -> Relation:
    """Return rows on which `project_rows` can evaluate `outputs`.

    A join applies if the left rows have its `on` columns and none of its table's. Any other table's columns are null.

    Args:
        left_columns: Maps the name of each node that the left rows provide to the name of its stored column.
        readers: The joined tables, by alias.
    """
    joins, joinable_names = [], set(left_columns)
    for join in resolver.spec.impressions.join:
        left_names = {node.name for node in get_left_key(resolver, join)}
        right_names = {node.name for node in resolver.columns[join.name].values()}
        if left_names <= joinable_names and joinable_names.isdisjoint(right_names):
            joins.append(join)
            joinable_names |= right_names
    left_row_count = read_left(None).row_count
    smaller_tables = [{join.name} for join in joins if readers[join.name](None).row_count < left_row_count]

    def is_joined(node: ColumnNode) -> bool:
        return not (node.kernel or node.expression) or node.aliases in smaller_tables

    nodes = list(walk_nodes(add_failure_nodes(outputs), is_joined))
    required = {node.name: node for node in nodes if is_joined(node)}
    steps: list[tuple[JoinConfig, list[ColumnNode]]] = []
    for join in reversed(joins):
        right_nodes = [node for node in required.values() if node.aliases == {join.name}]
        if right_nodes or _get_match_node(join).name in required:
            steps.insert(0, (join, right_nodes))
            required |= {node.name: node for node in [TIME_NODE, *get_left_key(resolver, join)]}

    rows = _read_as(read_left, {name: stored for name, stored in left_columns.items() if name in required})
    for join, right_nodes in steps:
        rows = _join_table(resolver, rows, join, readers[join.name], right_nodes)
    table_nodes = (node for columns in resolver.columns.values() for node in columns.values())
    absent_nodes = [node for node in table_nodes if node.name in required and node.name not in joinable_names]
    rows = rows.map(partial(_add_null_columns, absent_nodes))
    return _add_expression_columns(resolver, rows, (node for node in nodes if not is_joined(node)))


def _join_table(
    resolver: SourceResolver, rows: Relation, join: JoinConfig, read_table: TableReader, nodes: list[ColumnNode]
) -> Relation:
    table = resolver.spec.tables[join.table]
    table_rows, default_row = compute_table_nodes(resolver, join, read_table, nodes)
    return left_join(
        rows,
        table_rows,
        [node.name for node in get_left_key(resolver, join)],
        [resolver.columns[join.name][name].name for name in table.key],
        [node.name for node in nodes],
        as_of=AsOf(TIME_COLUMN, VALID_FROM_COLUMN) if table.valid_from else None,
        match_column=_get_match_node(join).name,
        default_row=default_row,
    )


def compute_table_nodes(
    resolver: SourceResolver, join: JoinConfig, read_table: TableReader, nodes: Sequence[ColumnNode]
) -> tuple[Relation, pa.Table]:
    """Return `nodes`, the key and any `VALID_FROM_COLUMN` for each row of a joined table, and for a row of nulls."""
    table, columns = resolver.spec.tables[join.table], resolver.columns[join.name]
    version_nodes = [make_row_node(VALID_FROM_COLUMN, pa.int64())] if table.valid_from else []
    outputs = {node.name: node for node in [*nodes, *(columns[name] for name in table.key), *version_nodes]}
    all_nodes = {node.name: node for node in walk_nodes(outputs.values(), lambda _: False)}
    stored_names = {node.name: name for name, node in columns.items() if node.name in all_nodes}
    stored_rows = _read_as(read_table, stored_names | {node.name: EVENT_TIME for node in version_nodes})

    def compute_outputs(table_rows: Relation) -> Relation:
        return _add_expression_columns(resolver, table_rows, all_nodes.values()).map(partial(evaluate_nodes, outputs))

    null_row = pa.table({field.name: pa.nulls(1, field.type) for field in stored_rows.schema})
    return compute_outputs(stored_rows), compute_outputs(scan_table(null_row)).collect_on_driver()


def _read_as(read_table: TableReader, stored_names: Mapping[str, str]) -> Relation:
    """Read the stored columns in the values of `stored_names`, under the names in its keys."""
    rows = read_table(list(dict.fromkeys(stored_names.values())))
    return rows.map(lambda table: pa.table({name: table[stored_name] for name, stored_name in stored_names.items()}))


def _add_expression_columns(resolver: SourceResolver, rows: Relation, nodes: Iterable[ColumnNode]) -> Relation:
    return add_expressions(rows, dict(node.expression for node in nodes if node.expression), resolver.names.get_scope)


def _add_null_columns(nodes: Sequence[ColumnNode], rows: pa.Table) -> pa.Table:
    for node in nodes:
        rows = rows.append_column(node.name, pa.nulls(len(rows), node.data_type))
    return rows


def get_left_key(resolver: SourceResolver, join: JoinConfig) -> list[ColumnNode]:
    names = join.on or resolver.spec.tables[join.table].key
    return [resolver.resolve_source(name, "impressions.join") for name in names]


def _get_match_node(join: JoinConfig) -> ColumnNode:
    return make_row_node(f"_match_{join.name}", pa.bool_())


def _find_misses(is_match: ArrowColumn, *key: ArrowColumn) -> np.ndarray:
    return ~(is_match.to_numpy(zero_copy_only=False) | find_null_keys(key))


def _pack_bits(rows: ArrowColumn, *bits: ArrowColumn) -> np.ndarray:
    mask = np.zeros(len(rows), np.min_scalar_type(-(1 << len(bits))))
    for index, is_set in enumerate(bits):
        mask |= is_set.to_numpy(zero_copy_only=False).astype(mask.dtype) << index
    return mask
