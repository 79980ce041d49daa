"""Point-in-time features for rows outside the log. They pass through the stages as queries, and change no state."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import pyarrow as pa

from ctr_models.common.columns import to_int64
from ctr_models.common.progress import logger, report_progress
from jobs.engines.relation import Relation
from jobs.engines.selection import get_parallelism
from jobs.feature_table import plan
from jobs.feature_table.aggregations.arrays import group_indices
from jobs.feature_table.attribution import get_attribution_days
from jobs.feature_table.catalog import DayBuildRecord, load_build_record, make_manifest, open_feature_table
from jobs.feature_table.checks.joins import check_scoring_joins, sum_join_counts
from jobs.feature_table.freshness import HistoryFreshness, describe_staleness
from jobs.feature_table.pipeline import PROGRESS_STEPS_PER_BATCH, BatchResult, QueryBatch, run_day_batch
from jobs.feature_table.snapshots import SnapshotResolver
from jobs.ingestion.records import TableSnapshot
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.manifest import DAY_COLUMN, TIME_COLUMN, Manifest
from schemas.spec import Spec


class FeatureRetriever:
    """Runs queries against the latest version of a feature table. `tables` are the latest ingested tables.

    With `model_columns`, only those columns of the results are up to date.
    """

    def __init__(
        self,
        spec: Spec,
        store: Store,
        tables: Mapping[str, TableSnapshot],
        model_columns: Collection[str] | None = None,
    ) -> None:
        self._spec, self._table_path = spec, open_feature_table(spec, store).path
        self._version, self.record = load_build_record(spec, store)
        self._snapshots = SnapshotResolver(spec, store, tables)
        self.load_tables = self._snapshots.load_tables
        self.freshness = HistoryFreshness(spec, self.record, tables, model_columns)

    @property
    def manifest(self) -> Manifest:
        return make_manifest(self._spec, self._table_path, self._version, self.record)

    def bind_days(self, days: Iterable[int]) -> dict[int, DayBuildRecord]:
        """Return a record for each of `days`, with the snapshots that the day has or would get in the table."""
        day_records = {day: DayBuildRecord(fingerprint="", delivery="", versions={}) for day in days}
        self._snapshots.assign_snapshots(day_records, self.record.days, rebind_from=None)
        return day_records

    def run_queries(self, queries: QueryBatch, max_time: int, advance_progress: Callable[[int], None]) -> BatchResult:
        """Load the state, and replay the logged days after it that a query at `max_time` can see."""
        spec, freshness, first_day = self._spec, self.freshness, min(queries.row_counts)
        if max(queries.row_counts) >= freshness.first_open_day:
            # The state lacks the clicks that arrived after the build, so replay the days that they may belong to.
            first_day = min(first_day, freshness.first_open_day - get_attribution_days(spec))
        cutoff = max(schedule.get_cutoff(max_time) for schedule in freshness.schedules)
        day_length = spec.schedule.day_length
        log_days = [day for day in freshness.readable_days if day >= first_day and day * day_length < cutoff]
        return run_day_batch(
            spec,
            self._table_path,
            self.record,
            first_day=first_day,
            log_days={day: self.load_tables(day_record) for day, day_record in self.bind_days(log_days).items()},
            last_day=freshness.readable_days[-1],
            advance_progress=advance_progress,
            queries=queries,
        )


def retrieve_features(
    spec: Spec,
    store: Store,
    tables: Mapping[str, TableSnapshot],
    rows: Relation,
    extra_columns: list[str],
    output_directory: str,
    allow_stale: bool,
    model_columns: Collection[str] | None = None,
) -> Manifest:
    """Compute the features that `rows` would have in the feature table, and return a manifest of the result.

    Args:
        tables: The latest versions of the ingested tables.
        rows: Unlabelled rows with the columns of the ingested main table.
        extra_columns: Columns of `rows` to copy to the output.
        output_directory: Receives the data files and any new item files.
        allow_stale: Log a warning instead of raising UserError if the history is stale or a join misses too often.
        model_columns: The columns whose history must be up to date, by default all.
    """
    retriever = FeatureRetriever(spec, store, tables, model_columns)
    manifest, freshness = retriever.manifest.model_copy(update={"files": []}), retriever.freshness
    row_counts: dict[int, int] = {}
    max_times: dict[int, int] = {}
    for day, row_count, max_time in rows.select([DAY_COLUMN, TIME_COLUMN]).execute(_summarize_days):
        row_counts[day], max_times[day] = (
            row_counts.get(day, 0) + row_count,
            max(max_time, max_times.get(day, max_time)),
        )
    if not row_counts:
        return manifest

    schedules = spec.find_schedules(model_columns)
    if staleness := describe_staleness(schedules, freshness.history_end, max(max_times.values())):
        if not allow_stale:
            raise UserError(f"{staleness} Run `clickmill refresh` or `features` first, or pass --allow-stale.")
        logger.warning(staleness)

    # Logged days between the query days are planned too, so that they count towards the size of a batch.
    first_query_day, last_query_day = min(row_counts), max(row_counts)
    logged_days = [day for day in freshness.readable_days if first_query_day <= day <= last_query_day]
    planned_days = retriever.bind_days([*row_counts, *logged_days])
    planned_batches = plan.plan_day_batches(spec, tables, planned_days, get_parallelism())
    batches = [query_days for days in planned_batches if (query_days := [day for day in days if day in row_counts])]

    with report_progress("Retrieving features", PROGRESS_STEPS_PER_BATCH * len(batches)) as advance_progress:
        for days in batches:
            day_counts, day_tables = (
                {day: row_counts[day] for day in days},
                retriever.load_tables(planned_days[days[0]]),
            )
            queries = QueryBatch(rows, day_counts, extra_columns, output_directory, day_tables)
            result = retriever.run_queries(queries, max_times[days[-1]], advance_progress)
            try:
                check_scoring_joins(spec, retriever.record, sum_join_counts(result.row_counts))
            except UserError as error:
                if not allow_stale:
                    raise
                logger.warning(error)
            result.extend_manifest(manifest, output_directory)
    return manifest


def _summarize_days(tables: Iterator[pa.Table]) -> Iterator[tuple[int, int, int]]:
    """Yield each table's days, with their row counts and latest times."""
    for rows in tables:
        times = to_int64(rows[TIME_COLUMN])
        for day, indices in group_indices(to_int64(rows[DAY_COLUMN])):
            yield day, len(indices), int(times[indices].max())
