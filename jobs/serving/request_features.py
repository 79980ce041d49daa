"""Computes a request's feature-table rows from an export, with the functions of the batch job's ASSEMBLE stage."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ctr_models.common.buffers import wrap_numbers
from ctr_models.common.columns import get_null_mask, to_int64
from jobs.feature_table.aggregations.arrays import Arrays
from jobs.feature_table.aggregations.selection import make_aggregator, open_index
from jobs.feature_table.columns import IS_PREDICTION_ROW, PAGE_INDEX, get_key_column
from jobs.feature_table.freshness import describe_staleness
from jobs.feature_table.stages.messages import get_priors_name
from jobs.feature_table.stages.numeric_features import FeatureLookup, RowPositions, compute_numeric_feature
from jobs.serving.export_record import SAMPLES_TABLE, ExportRecord, get_joined_table_name
from jobs.serving.joined_tables import JoinedTable
from jobs.serving.mapped_tables import MappedTable
from jobs.serving.request_contexts import RequestContexts
from jobs.serving.request_graph import RequestGraph
from jobs.serving.request_plan import RequestColumns, RequestPlan
from schemas.errors import UserError
from schemas.features import AggregateFeature
from schemas.impressions import MAX_PAGE_SIZE
from schemas.lineage import ColumnRef
from schemas.manifest import TIME_COLUMN, USER_COLUMN
from schemas.timing import format_timestamp

_MAX_TIME = int(np.datetime64("9999-12-31", "us").astype(np.int64))


class StaleExportError(UserError):
    """The request needs newer history than the export has."""


@dataclass(frozen=True)
class FeatureRows:
    rows: pa.Table
    """The model's columns of the rows that satisfy `impressions.predict`."""
    indices: np.ndarray
    """The index of each of them in the request."""
    items: list[pa.Table]
    """The item versions that their contexts refer to."""


class RequestFeatures:
    """Maps the tables in `directory`, which is a generation of the export `record`. It is immutable."""

    def __init__(self, record: ExportRecord, directory: str) -> None:
        self._record, self.graph = record, RequestGraph(record.graph)
        graph, spec = self.graph, self.graph.spec
        self._schedule, self._history_schedules = spec.schedule, spec.find_schedules(record.graph.columns)
        tables = {name: MappedTable(directory, file_names) for name, file_names in record.tables.items()}
        self._joined_tables = {
            alias: JoinedTable(tables[get_joined_table_name(alias)], graph.join_keys[alias])
            for alias in graph.table_nodes
        }
        # An index is absent if no logged row had its key.
        self._counts = {
            name: open_index(make_aggregator(spec, feature), tables[name].view_arrays())
            for name, feature in graph.features.items()
            if isinstance(feature, AggregateFeature) and name in tables
        }
        self._priors = {
            name: tables[get_priors_name(name)].view_arrays()
            for name in self._counts
            if get_priors_name(name) in tables
        }
        self._contexts = RequestContexts(graph, tables, record.graph.item_columns)
        self._node_names = {name: node.name for name, node in graph.outputs.items()}
        hashed_names = {name for column in spec.columns if column.kind != "number" for name in column.stored_names}
        self._numeric_inputs = list(graph.outputs.keys() - hashed_names - {USER_COLUMN, IS_PREDICTION_ROW})
        self._reads_pages = graph.reads_pages
        self._samples = dict(zip(record.sample_columns, tables[SAMPLES_TABLE].columns.values(), strict=True))

    def make_plan(self, columns: Collection[ColumnRef], is_single_page: bool) -> RequestPlan:
        first_row_time = self._record.history.first_day * self._schedule.day_length
        return RequestPlan(self.graph, self._joined_tables, columns, is_single_page, first_row_time)

    def compute_sample_rows(self) -> FeatureRows:
        """Compute the rows of the export's sample requests."""
        plan, row_count = self.make_plan(self._samples, is_single_page=False), len(self._record.sample_scores)
        return self.compute_rows(plan, self._samples, row_count, allow_stale=True)

    def compute_rows(
        self, plan: RequestPlan, inputs: Mapping[ColumnRef, pa.Array], row_count: int, allow_stale: bool
    ) -> FeatureRows:
        """Each of `inputs` has `row_count` values, which is at least 1, or one value that all rows share."""
        graph, schedule, request = self.graph, self._schedule, plan.run(inputs, row_count)
        times = request.broadcast_integers(TIME_COLUMN)
        self._check_times(times, allow_stale)
        page_indices = self._get_page_indices(request)
        node_names = self._node_names
        projection = {name: request.values[node_name] for name, node_name in node_names.items()}
        # Only the inputs of numeric features need a value for each row here.
        projection |= zip(
            self._numeric_inputs, request.broadcast([node_names[name] for name in self._numeric_inputs]), strict=True
        )

        requests = {"time": times, "cutoff": schedule.get_cutoff(times), "day": times // schedule.day_length}
        prior_days = np.minimum(requests["day"], self._record.history.last_day)
        positions, numbers = RowPositions(page_indices, times, prior_days, schedule.has_timestamps), Arrays()
        for name, feature in graph.features.items():
            is_aggregate = isinstance(feature, AggregateFeature)
            lookup = self._lookup_counts(name, projection[get_key_column(name)], requests) if is_aggregate else None
            numbers |= compute_numeric_feature(name, feature, projection, positions, lookup)
        if graph.similarity_features:
            numbers |= self._contexts.compute_similarities(request, requests["cutoff"])
        items = self._contexts.add_columns(plan, request, numbers, page_indices) if graph.context_lengths else []
        names = self._record.graph.columns
        other_names = [name for name in names if name not in numbers]
        columns = dict(
            zip(other_names, request.broadcast([node_names.get(name, name) for name in other_names]), strict=True)
        )
        columns |= {name: wrap_numbers(numbers[name]) for name in names if name in numbers}
        rows, indices = pa.record_batch([columns[name] for name in names], names), np.arange(row_count)
        if IS_PREDICTION_ROW in projection and projection[IS_PREDICTION_ROW].false_count:
            [is_prediction] = request.broadcast([node_names[IS_PREDICTION_ROW]])
            indices = np.flatnonzero(is_prediction.to_numpy(zero_copy_only=False))
            rows = rows.take(wrap_numbers(indices))
        return FeatureRows(pa.Table.from_batches([rows]), indices, items)

    def _check_times(self, times: np.ndarray, allow_stale: bool) -> None:
        history, spec = self._record.history, self.graph.spec
        if history.end is None:
            return
        first_time = history.first_day * self._schedule.day_length
        if times.min() < first_time:
            raise UserError(
                f"'{spec.impressions.time}' is before {format_timestamp(first_time)}, so the export's history would "
                "include the request's future. Check the time, or score past rows with `clickmill score`."
            )
        last_time = int(times.max())
        if last_time > _MAX_TIME:
            raise UserError(f"'{spec.impressions.time}' is after {format_timestamp(_MAX_TIME)}. Check the time's unit.")
        if not allow_stale and (staleness := describe_staleness(self._history_schedules, history.end, last_time)):
            raise StaleExportError(f"{staleness} Load a newer export, or pass allow_stale=True.")

    def _get_page_indices(self, request: RequestColumns) -> np.ndarray:
        if not (self._reads_pages and PAGE_INDEX in request.values):
            return np.arange(request.row_count)
        page_indices = request.broadcast_integers(PAGE_INDEX)
        if request.row_count > MAX_PAGE_SIZE and (page_size := np.bincount(page_indices).max()) > MAX_PAGE_SIZE:
            raise UserError(f"A page has {page_size:,} candidates, and the limit is {MAX_PAGE_SIZE:,}.")
        return page_indices

    def _lookup_counts(self, name: str, keys: pa.Array, requests: Arrays) -> FeatureLookup:
        """Each row is a request of its own."""
        request_indices, responses = np.arange(len(keys)), None
        if keys.null_count:
            request_indices[get_null_mask(keys)] = -1
        if name in self._counts:
            index = self._counts[name]
            if index.aggregator.schedule.refresh_interval != self._schedule.refresh_interval:
                requests = requests | {"cutoff": index.aggregator.schedule.get_cutoff(requests["time"])}
            indices, totals = index.lookup_as_of(requests | {"key": to_int64(keys)})
            responses = totals | {"request_index": indices}
        return FeatureLookup(request_indices, responses, self._priors.get(name))
