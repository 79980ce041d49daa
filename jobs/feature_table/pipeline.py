"""Runs one batch of days through the joins and the stages. Builds and retrieval share this code path."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc

from jobs.engines.job import Job, load_blocks
from jobs.engines.relation import Relation
from jobs.engines.selection import open_job
from jobs.feature_table import plan, state
from jobs.feature_table.catalog import BuildRecord
from jobs.feature_table.file_records import HashRangeFile, StateFile, TableFile
from jobs.feature_table.identity import has_unique_key
from jobs.feature_table.inputs.reader import ImpressionReader
from jobs.feature_table.stages.assembly import assemble_features
from jobs.feature_table.stages.context import BatchContext
from jobs.feature_table.stages.deduplication import find_days_without_restart, find_duplicates
from jobs.feature_table.stages.key_aggregation import aggregate_by_key, fit_daily_priors
from jobs.feature_table.stages.messages import (
    LOGGED_IMPRESSIONS,
    QUERY_IMPRESSIONS,
    DayKeyCounts,
    DayRowCounts,
    IndexFile,
    PreviousKeysTopic,
    Stage,
    Topic,
)
from jobs.feature_table.stages.preparation import partition_input, prepare_partition
from jobs.ingestion.records import TableSnapshot
from schemas.features import SmoothedCtrFeature
from schemas.impressions import ExcludeConfig
from schemas.manifest import (
    DAY_COLUMN,
    LABEL_COLUMN,
    PAGE_COLUMN,
    TIME_COLUMN,
    USER_COLUMN,
    Manifest,
    get_context_column,
    get_weights_column,
)
from schemas.spec import Spec
from schemas.timing import from_epoch_day

PROGRESS_STEPS_PER_BATCH = 4
_TYPES_BY_COLUMN_KIND = {
    "category": pa.int64(),
    "number": pa.float64(),
    "tags": pa.list_(pa.int64()),
    "text": pa.list_(pa.int64()),
    "vector": pa.list_(pa.float32()),
}


@dataclass(frozen=True)
class QueryBatch:
    """Rows outside the log that need features. `rows` has the columns of the ingested main table."""

    rows: Relation
    row_counts: dict[int, int]  # By day. Rows outside this range of days are ignored.
    extra_columns: list[str]  # Copied from `rows` to the output.
    output_directory: str
    tables: Mapping[str, TableSnapshot]  # The versions of the ingested tables that `rows` are joined with.
    indexed_names: Collection[str] = ()  # As in `BatchContext`.


@dataclass(frozen=True)
class BatchResult:
    """The files that a batch has written, and the row counts of each task."""

    schema: pa.Schema
    data_files: list[TableFile]
    item_files: list[HashRangeFile]
    state_files: list[StateFile]
    index_files: list[IndexFile]
    row_counts: list[DayRowCounts]

    def extend_manifest(self, manifest: Manifest, query_directory: str) -> None:
        """Add the files that retrieval has written under `query_directory`."""
        manifest.files += [file.to_manifest_file(query_directory) for file in self.data_files]
        manifest.item_files += [f"{query_directory}/{file.path}" for file in self.item_files]


def run_day_batch(
    spec: Spec,
    table_path: str,
    record: BuildRecord,
    *,
    first_day: int,
    log_days: Mapping[int, Mapping[str, TableSnapshot]],
    last_day: int,
    advance_progress: Callable[[int], None],
    queries: QueryBatch | None = None,
) -> BatchResult:
    """Compute features from the state at the start of `first_day` and the logged rows of `log_days`. Commits nothing.

    Without `queries`, writes the features and state of `log_days` under `table_path`. With `queries`, writes only
    their features and new items, under their output directory.

    Args:
        record: The feature table's state files, item files, exclusions and quarantined days.
        log_days: The versions of the ingested tables that each day is joined with. The days are in ascending order,
            and none is before `first_day`. May be empty if there are `queries`.
        last_day: Labels reflect the clicks up to the end of this day.
        advance_progress: Called `PROGRESS_STEPS_PER_BATCH` times with 1.
    """
    unlabelled_days = [*record.exclude.days, *map(from_epoch_day, record.quarantined)]
    exclude = record.exclude.model_copy(update={"days": unlabelled_days})
    relations = _read_log(spec, first_day, log_days, exclude, last_day)
    days = list(log_days)
    row_count = sum(plan.count_input_rows(spec, tables, [day]) for day, tables in log_days.items())
    if queries:
        query_days = range(min(queries.row_counts), max(queries.row_counts) + 1)
        query_rows = queries.rows.filter(lambda rows: pc.is_in(rows[DAY_COLUMN], pa.array(query_days, pa.int32())))
        reader = ImpressionReader(spec, queries.tables)
        relations[QUERY_IMPRESSIONS] = reader.prepare_queries(query_rows, query_days, queries.extra_columns)
        days, row_count = sorted({*days, *queries.row_counts}), row_count + sum(queries.row_counts.values())
        schema = make_output_schema(spec, relations[QUERY_IMPRESSIONS].schema, queries.extra_columns)
    else:
        schema = make_output_schema(spec, relations[LOGGED_IMPRESSIONS].schema)

    state_files = state.select_state_files(record.state, first_day)
    query_directory, indexed_names = (queries.output_directory, queries.indexed_names) if queries else (None, ())
    with open_job(any(rows.needs_spark for rows in relations.values())) as job:
        partition_count = plan.choose_partition_count(
            row_count * plan.get_row_cost(spec), sum(file.rows for file in state_files), job.parallelism
        )
        context = BatchContext(
            spec, table_path, days, partition_count, state_files, record.items, schema, query_directory, indexed_names
        )
        results = _run_stages(job, context, relations, advance_progress)
    return BatchResult(
        schema=schema,
        data_files=_filter_results(results, TableFile),
        item_files=_filter_results(results, HashRangeFile),
        state_files=_filter_results(results, StateFile),
        index_files=_filter_results(results, IndexFile),
        row_counts=_filter_results(results, DayRowCounts),
    )


def _read_log(
    spec: Spec,
    first_day: int,
    log_days: Mapping[int, Mapping[str, TableSnapshot]],
    exclude: ExcludeConfig,
    last_day: int,
) -> dict[Topic, Relation]:
    """Join each run of days that share their tables with those tables."""
    relations: dict[Topic, Relation] = {}
    start_day = first_day
    for tables, days in groupby(log_days, log_days.__getitem__):
        day_range = range(start_day, max(days) + 1)
        for topic, rows in ImpressionReader(spec, tables).read_log(day_range, exclude, last_day).items():
            if start_day == first_day or not isinstance(topic, PreviousKeysTopic):
                relations[topic] = relations[topic].union(rows) if topic in relations else rows
        start_day = day_range.stop
    return relations


def _run_stages(
    job: Job, context: BatchContext, relations: Mapping[Topic, Relation], advance_progress: Callable[[int], None]
) -> list[object]:
    """Run the stages that the spec needs, and return their task results."""

    def run_stage(stage: Stage, function: Callable[..., Iterable[object]]) -> list[object]:
        return job.run_stage(
            stage, context.partition_count, lambda partition, blocks: function(context, partition, load_blocks(blocks))
        )

    for topic, rows in relations.items():
        rows.run(job, partial(partition_input, context, topic))
    advance_progress(1)

    days_without_restart: list[int] = []
    if LOGGED_IMPRESSIONS in relations and not has_unique_key(context.spec):
        key_counts = _filter_results(run_stage(Stage.DEDUPLICATE, find_duplicates), DayKeyCounts)
        days_without_restart = find_days_without_restart(context, key_counts)
    results = run_stage(Stage.PREPARE, partial(prepare_partition, days_without_restart=days_without_restart))
    advance_progress(1)

    if context.aggregate_features or context.spec.context_lengths:
        results += run_stage(Stage.AGGREGATE, aggregate_by_key)
    if any(isinstance(feature, SmoothedCtrFeature) for feature in context.spec.features.values()):
        results += run_stage(Stage.FIT_PRIORS, fit_daily_priors)
    advance_progress(1)

    item_locations = [f"{context.table_path}/{file.path}" for file in context.item_files]
    item_locations += [f"{context.output_directory}/{file.path}" for file in _filter_results(results, HashRangeFile)]
    results += run_stage(Stage.ASSEMBLE, partial(assemble_features, item_locations=item_locations))
    advance_progress(1)
    return results


def _filter_results[Result](results: Sequence[object], result_type: type[Result]) -> list[Result]:
    """Select by exact type, because a `StateFile` is also a `HashRangeFile`."""
    return [result for result in results if type(result) is result_type]


def make_output_schema(spec: Spec, input_schema: pa.Schema, extra_columns: Sequence[str] = ()) -> pa.Schema:
    """Return the schema of the data files. Features are sorted by name, as the table's hash ignores their order."""
    impressions = spec.impressions
    raw_names = [*impressions.key, *impressions.keep, *extra_columns]
    fields = {name: input_schema.field(name).type for name in raw_names}
    fields[LABEL_COLUMN] = pa.int8()
    fields[TIME_COLUMN] = pa.timestamp("us", "UTC") if spec.schedule.has_timestamps else pa.int64()
    roles = {USER_COLUMN: impressions.user, PAGE_COLUMN: impressions.page}
    fields |= {name: pa.int64() for name, source in roles.items() if source}
    fields |= dict.fromkeys(spec.supervision_sources, pa.float64())
    for column in sorted(spec.columns, key=lambda column: column.name):
        fields[column.name] = _TYPES_BY_COLUMN_KIND[column.kind]
        if column.weighted:
            fields[get_weights_column(column.name)] = pa.list_(pa.float32())
    for context in sorted(spec.context_lengths):
        fields[get_context_column(context)] = pa.list_(pa.int64())
        fields |= {get_context_column(context, number): pa.list_(pa.float32()) for number in spec.contexts.numbers}
    return pa.schema(fields)
