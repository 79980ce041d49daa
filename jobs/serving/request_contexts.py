"""The contexts of a request's rows, with the items that they refer to, and the similarities to the clicked items."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from ctr_models.common.buffers import wrap_numbers
from ctr_models.common.columns import to_int64
from ctr_models.encoding.id_map import factorize_ids
from jobs.feature_table.aggregations.arrays import Arrays, encode_sort_key, take_rows
from jobs.feature_table.aggregations.histories import LastNIndex
from jobs.feature_table.stages.context_lists import (
    ContextLists,
    lookup_history,
    lookup_neighbours,
    make_context_payload,
)
from jobs.feature_table.stages.sorting import to_ordinals
from jobs.feature_table.stages.vector_similarity import compute_similarity_columns
from jobs.kernels.search import find_keys
from jobs.kernels.sorting import compute_sort_order
from jobs.serving.export_record import ITEMS_TABLE
from jobs.serving.mapped_tables import MappedTable
from jobs.serving.request_graph import RequestGraph
from jobs.serving.request_plan import RequestColumns, RequestPlan
from schemas.manifest import TIME_COLUMN, USER_COLUMN, VERSION_COLUMN, get_context_column

_NO_INTEGERS = np.zeros(0, np.int64)


class RequestContexts:
    """`tables` are the export's mapped tables, and `item_columns` those that the model reads of an item."""

    def __init__(self, graph: RequestGraph, tables: Mapping[str, MappedTable], item_columns: list[str]) -> None:
        self._graph, self._schedule, self._item_names = graph, graph.spec.schedule, [VERSION_COLUMN, *item_columns]
        # A history is absent if it has no entry.
        self._histories = {
            name: LastNIndex.from_spec(graph.spec, name, tables[get_context_column(name)].view_arrays())
            for name in graph.history_contexts
            if get_context_column(name) in tables
        }
        self._empty_payload = make_context_payload(_NO_INTEGERS, {}, graph.context_numbers)
        if self._histories:
            self._item_versions = tables[ITEMS_TABLE].columns[VERSION_COLUMN].to_numpy()
            self._items = tables[ITEMS_TABLE].select(self._item_names)
            self._item_vectors = tables[ITEMS_TABLE].select([VERSION_COLUMN, *graph.similarity_features])

    def add_columns(
        self, plan: RequestPlan, request: RequestColumns, numbers: Arrays, page_indices: np.ndarray
    ) -> list[pa.Table]:
        """Add the context columns to `request`, and return their items. A history that all rows share has one value."""
        graph, versions, neighbours = self._graph, [], _NO_INTEGERS
        if "page" in graph.context_lengths:
            lists, order = self._lookup_neighbours(plan, request, numbers, page_indices)
            request.values |= lists.make_columns("page", graph.context_numbers)
            neighbours = order[lists.indices]
            versions.append(lists.payload["version"][lists.indices])
        if names := [name for name in graph.context_lengths if name != "page"]:
            users, times = map(to_int64, request.align([graph.outputs[USER_COLUMN].name, TIME_COLUMN]))
            cutoffs = self._schedule.get_cutoff(times)
            for name in names:
                lists = lookup_history(self._histories.get(name), users, cutoffs, self._empty_payload)
                request.values |= lists.make_columns(name, graph.context_numbers)
                versions.append(lists.payload["version"][lists.indices])

        # An item is passed once: from the page if it is a neighbour, and otherwise from the item table.
        all_versions, batches = np.concatenate(versions), []
        first_indices, _ = factorize_ids(all_versions)
        neighbour_count = np.searchsorted(first_indices, len(neighbours)) if len(neighbours) else 0
        if neighbour_count:
            columns = request.broadcast([graph.outputs[name].name for name in self._item_names])
            page_items = pa.record_batch(columns, self._item_names)
            batches.append(page_items.take(wrap_numbers(neighbours[first_indices[:neighbour_count]])))
        if neighbour_count < len(first_indices):
            item_indices = find_keys(self._item_versions, all_versions[first_indices[neighbour_count:]])
            batches.append(self._items.take(wrap_numbers(item_indices)))
        return (
            [pa.Table.from_batches(batches if len(batches) == 1 else [pa.concat_batches(batches)])] if batches else []
        )

    def compute_similarities(self, request: RequestColumns, cutoffs: np.ndarray) -> Arrays:
        """Only the vectors of the users' clicked items are copied from the mapped item table."""
        outputs, names = self._graph.outputs, self._graph.similarity_features
        vectors = dict(zip(names, request.broadcast([outputs[name].name for name in names]), strict=True))
        users, items = request.broadcast_integers(outputs[USER_COLUMN].name), []
        clicked = lookup_history(self._histories.get("clicked"), users, cutoffs, self._empty_payload)
        if "clicked" in self._histories:
            versions = clicked.payload["version"][clicked.indices]
            item_indices = find_keys(self._item_versions, versions[factorize_ids(versions)[0]])
            items = [self._item_vectors.take(wrap_numbers(item_indices))]
        return compute_similarity_columns(vectors, clicked, items)

    def _lookup_neighbours(
        self, plan: RequestPlan, request: RequestColumns, numbers: Arrays, page_indices: np.ndarray
    ) -> tuple[ContextLists, np.ndarray]:
        """Return the lists in the order of the rows. Their payload is in the returned order, by page and position."""
        graph, order_columns = self._graph, request.broadcast([node.name for node in plan.order_nodes])
        order = compute_sort_order(encode_sort_key(page_indices, *map(to_ordinals, order_columns)))
        sorted_positions = np.empty_like(order)
        sorted_positions[order] = np.arange(len(order))
        versions = request.broadcast_integers(graph.outputs[VERSION_COLUMN].name)
        payload = take_rows(make_context_payload(versions, numbers, graph.context_numbers), order)
        return lookup_neighbours(payload, page_indices[order], sorted_positions, graph.context_lengths["page"]), order
