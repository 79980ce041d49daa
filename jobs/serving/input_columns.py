"""Lists the columns that requests may have, and checks that the Ranker can compute the model's inputs from them."""

from collections.abc import Collection, Mapping

from jobs.serving.export_record import InputColumn
from jobs.serving.joined_tables import JoinedTable
from jobs.serving.request_graph import RequestGraph
from jobs.serving.request_parsing import TYPE_NAMES
from jobs.serving.request_plan import MissingColumnError, RequestPlan
from schemas.lineage import ColumnRef


def find_input_columns(graph: RequestGraph, tables: Mapping[str, JoinedTable]) -> list[InputColumn]:
    """Raises UserError, which names the expression, if a live request would need Spark."""
    spec = graph.spec

    def find_read_columns(columns: Collection[ColumnRef]) -> list[ColumnRef]:
        return RequestPlan(graph, tables, columns, is_single_page=False, first_row_time=0).inputs

    def list_raw_columns(aliases: Collection[str | None]) -> list[ColumnRef]:
        """A request has no file name, so it has the columns that are derived from one instead."""
        return [
            column
            for column in graph.named_columns.values()
            if column.alias in aliases
            and column.name != "_file"
            and (column.derive_index is None or graph.is_derived_from_file(column))
        ]

    # The table that has the time has a row for each page, so a live request brings its columns.
    find_read_columns(list_raw_columns([spec.impressions.table, graph.time_alias]))
    main_columns, required_columns = find_read_columns(list_raw_columns([spec.impressions.table])), set()
    for column in main_columns:
        try:
            find_read_columns(set(main_columns) - {column})
        except MissingColumnError:
            required_columns.add(column)
    looked_up_columns = {column for nodes in graph.table_nodes.values() for column in graph.find_columns(nodes)}
    return [
        InputColumn(
            name=graph.get_column_name(column),
            type=TYPE_NAMES.get(graph.column_nodes[column].data_type, "string"),
            is_required=column in required_columns,
            table=column.alias,
        )
        for column in list_raw_columns(spec.tables_by_alias)
        if column in main_columns or column in looked_up_columns
    ]
