"""Writes an export: a model with the history and the joined tables that the Ranker needs to compute its features."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from os import PathLike

import numpy as np
import pyarrow as pa

from ctr_models.bundle import Scorer, load_bundle, read_bundle_info
from ctr_models.common import files
from ctr_models.common.columns import to_int64
from ctr_models.common.progress import report_progress
from jobs.engines.scans import scan_table
from jobs.feature_table.builder import update_model_features
from jobs.feature_table.inputs.reader import find_prunable_tables
from jobs.feature_table.pipeline import PROGRESS_STEPS_PER_BATCH, BatchResult, QueryBatch
from jobs.feature_table.retrieval import FeatureRetriever
from jobs.ingestion.history.catalog import load_ingested_tables
from jobs.ingestion.pipeline import ingest_tables
from jobs.ingestion.records import TableSnapshot
from jobs.ingestion.transforms.snapshots import read_ingested_table
from jobs.registry.model_selection import select_model
from jobs.registry.versions import load_training_spec
from jobs.serving.export_directory import ExportDirectory
from jobs.serving.export_record import (
    ITEMS_TABLE,
    SAMPLES_TABLE,
    ExportRecord,
    GraphDefinition,
    HistoryRange,
    InputColumn,
    get_joined_table_name,
)
from jobs.serving.input_columns import find_input_columns
from jobs.serving.joined_tables import JoinedTable
from jobs.serving.mapped_tables import MappedTable, write_column
from jobs.serving.ranker import get_expiry_time, score_rows
from jobs.serving.request_features import RequestFeatures
from jobs.serving.request_graph import RequestGraph
from jobs.serving.samples import SAMPLE_INDEX, check_rows, load_batch_rows, make_sample_request, read_sample_rows
from jobs.serving.table_writers import write_indexes, write_items, write_joined_table
from jobs.storage.store import Store
from schemas.base import compute_config_hash
from schemas.errors import UserError
from schemas.manifest import DAY_COLUMN
from schemas.serving import find_slate_dependencies, make_serving_spec
from schemas.spec import Spec

_SCORE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class ExportResult:
    output: str
    bundle: str
    version: int | None  # The registry version, if the model was selected from the registry.
    valid_until: datetime | None  # The time from which requests need newer history. None if they never do.
    input_columns: list[InputColumn]
    time_table: str | None  # If a joined table has the time, a request for a new page needs its columns.
    slate_dependencies: dict[str, str]  # The reason for each of the model's inputs that needs a chosen slate.
    checked_rows: int  # The sample rows on which the Ranker equals the batch job.


def export_model(
    spec: Spec,
    store: Store,
    output_directory: str | PathLike[str],
    bundle: str | PathLike[str] | None = None,
    version: int | None = None,
    data_directory: str | None = None,
) -> ExportResult:
    """Export the model that `select_model` returns, unless `output_directory` has an equal export.

    With `data_directory`, new raw files are ingested first. Raises UserError if the model cannot be served.
    """
    model, output = (
        select_model(spec, store, bundle, version),
        ExportDirectory(files.normalize_location(output_directory)),
    )
    model_spec = load_training_spec(model.bundle, spec)
    tables = (
        ingest_tables(model_spec, data_directory, store) if data_directory else load_ingested_tables(model_spec, store)
    )
    update_model_features(model_spec, spec, store)
    scorer = load_bundle(model.bundle, single_threaded=True)
    retriever = FeatureRetriever(model_spec, store, tables, scorer.model.columns)
    # Version numbers repeat in another store, and in one that was built again.
    table_records = {name: table.record.model_dump_json() for name, table in tables.items()}
    model_identity = read_bundle_info(model.bundle).model_dump(include={"checksums", "created"})
    serving_spec = make_serving_spec(model_spec).to_dict()
    fingerprint = compute_config_hash([model_identity, serving_spec, table_records, retriever.record.model_dump_json()])

    with output.acquire_lock():
        if not (record := output.find_record(fingerprint)):
            with store.create_scratch_directory() as scratch_directory:
                writer = _ExportWriter(model_spec, tables, retriever, scorer, scratch_directory)
                record = writer.write(output, fingerprint)
    time_column = model_spec.resolve_column(model_spec.impressions.time or "")
    return ExportResult(
        output=output.location,
        bundle=model.bundle,
        version=model.version,
        valid_until=get_expiry_time(model_spec, record),
        input_columns=record.input_columns,
        time_table=time_column[0] if time_column and time_column[0] != model_spec.impressions.table else None,
        slate_dependencies=record.slate_dependencies,
        checked_rows=sum(score is not None for score in record.sample_scores),
    )


class _ExportWriter:
    """The batch job scores the sample rows, and the indexes that it builds to do so become the export's history."""

    def __init__(
        self,
        spec: Spec,
        tables: Mapping[str, TableSnapshot],
        retriever: FeatureRetriever,
        scorer: Scorer,
        scratch_directory: str,
    ) -> None:
        self._spec, self._tables, self._retriever, self._scorer = spec, tables, retriever, scorer
        self._scratch_directory = scratch_directory
        definition = GraphDefinition(
            spec=make_serving_spec(spec).to_dict(),
            schemas={alias: tables[name].record.spark_schema for alias, name in spec.tables_by_alias.items()},
            columns=scorer.model.columns,
            item_columns=scorer.model.item_columns,
        )
        self._graph = RequestGraph(definition)
        # Days after the first open one have only outlier rows.
        days = sorted({file.day for file in retriever.record.files})
        if not days:
            raise UserError("Cannot export: the feature table has no rows. Check impressions.predict.")
        self._sample_day = max((day for day in days if day <= retriever.freshness.first_open_day), default=days[0])

    def write(self, output: ExportDirectory, fingerprint: str) -> ExportRecord:
        spec, graph = self._spec, self._graph
        with output.create_generation() as (generation, directory):
            with report_progress("Exporting the joined tables"):
                mapped_tables, input_columns = self._write_joined_tables(directory)
            samples = read_sample_rows(
                spec, self._tables, self._retriever.manifest, self._sample_day, f"{self._scratch_directory}/pages"
            )
            history = self._find_history_range(samples)
            result = self._run_batch_job(samples, history)
            manifest = self._retriever.manifest.model_copy(update={"files": []})
            result.extend_manifest(manifest, self._scratch_directory)
            mapped_tables |= write_indexes(directory, result.index_files)
            if graph.history_contexts:
                mapped_tables[ITEMS_TABLE] = write_items(directory, manifest.item_files, graph.history_item_columns)

            request = make_sample_request(graph, samples)
            mapped_tables[SAMPLES_TABLE] = [
                write_column(directory, graph.column_nodes[column].name, values) for column, values in request.items()
            ]
            expected_rows = load_batch_rows(self._scorer, manifest)
            expected_scores = score_rows(self._scorer, expected_rows, len(samples))
            record = ExportRecord(
                generation=generation,
                fingerprint=fingerprint,
                created=datetime.now(UTC),
                bundle=output.add_bundle(self._scorer.path, generation),
                graph=graph.get_definition(),
                history=history,
                input_columns=input_columns,
                slate_dependencies={
                    name: reason
                    for name, reason in find_slate_dependencies(spec).items()
                    if name in self._scorer.model.columns
                },
                tables=mapped_tables,
                sample_columns=list(request),
                sample_scores=[None if np.isnan(score) else score for score in expected_scores.tolist()],
            )
            stored_record = ExportRecord.from_json(record.to_json(), "the new export")
            actual_rows = RequestFeatures(stored_record, directory).compute_sample_rows()
            check_rows(spec, samples, actual_rows, expected_rows)
            difference = np.nanmax(np.abs(score_rows(self._scorer, actual_rows, len(samples)) - expected_scores))
            if not difference <= _SCORE_TOLERANCE:
                raise UserError(f"Cannot export: the Ranker's scores differ from the batch job's by {difference:.2g}.")
            output.commit(record, directory)
        return record

    def _write_joined_tables(self, directory: str) -> tuple[dict[str, list[str]], list[InputColumn]]:
        graph, mapped_tables, joined_tables = self._graph, {}, {}
        for join in self._spec.impressions.join:
            if join.name in graph.table_nodes:
                table = self._tables[join.table]
                # A request is never older than the sample, so the earlier pages of the time's table are not needed.
                is_pruned = join.name == graph.time_alias and join.table in find_prunable_tables(self._spec)
                days = [day for day in table.days if day >= self._sample_day] if is_pruned else None
                read_table = partial(read_ingested_table, table, days)
                file_names = write_joined_table(directory, graph, join, read_table, self._scratch_directory)
                mapped_tables[get_joined_table_name(join.name)] = file_names
                joined_tables[join.name] = JoinedTable(MappedTable(directory, file_names), graph.join_keys[join.name])
        return mapped_tables, find_input_columns(graph, joined_tables)

    def _find_history_range(self, samples: pa.Table) -> HistoryRange:
        schedules, end = self._retriever.freshness.schedules, self._retriever.freshness.history_end
        days = to_int64(samples[DAY_COLUMN])
        # Priors are fitted until the last replayed row has been published.
        replay_end = (self._retriever.freshness.readable_days[-1] + 1) * self._spec.schedule.day_length
        last_day = max(
            schedule.get_first_visible_day(schedule.get_publication_time(replay_end)) for schedule in schedules
        )
        return HistoryRange(
            first_day=days.min(), last_day=max(last_day, days.max()), end=end if self._graph.history_names else None
        )

    def _run_batch_job(self, samples: pa.Table, history: HistoryRange) -> BatchResult:
        row_counts = dict.fromkeys(range(history.first_day, history.last_day + 1), 0) | {
            history.first_day: len(samples)
        }
        queries = QueryBatch(
            scan_table(samples),
            row_counts,
            [SAMPLE_INDEX],
            self._scratch_directory,
            self._tables,
            self._graph.history_names,
        )
        last_time = (history.last_day + 1) * self._spec.schedule.day_length
        with report_progress("Exporting the history", PROGRESS_STEPS_PER_BATCH) as advance_progress:
            return self._retriever.run_queries(queries, last_time, advance_progress)
