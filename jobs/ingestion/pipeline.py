"""The entry points of ingestion: ingest a spec's tables, retract rows, and read a file to score."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import replace
from datetime import date

from ctr_models.common import files
from ctr_models.common.progress import logger, report_progress
from jobs.engines.embedded import cancel_embedded_jobs
from jobs.engines.relation import Relation
from jobs.ingestion.discovery import RawFile, find_frame_files, find_raw_files, is_frame_file, matches_path
from jobs.ingestion.formats.detection import FileSchema, resolve_file_schemas
from jobs.ingestion.history.catalog import (
    find_inheritable_sources,
    find_siblings,
    get_directory_name,
    load_ingested_tables,
    load_latest_snapshot,
)
from jobs.ingestion.history.deliveries import DeliveryPlan, DeliveryPlanner, lists_frame_files
from jobs.ingestion.history.file_order import DeltaHistory, sort_by_age
from jobs.ingestion.history.retractions import TableRetractions, make_day_retractions, make_file_retractions
from jobs.ingestion.records import IngestionRecord, TableSnapshot
from jobs.ingestion.table_ingestion import TableIngestion
from jobs.ingestion.table_plans import TablePlan, build_table_plans, find_label_only_columns
from jobs.ingestion.transforms.scoring_input import parse_scoring_files
from jobs.ingestion.transforms.snapshots import get_stored_schema
from jobs.storage.data_sources import DataSourceBindings
from jobs.storage.store import Store
from schemas.errors import UserError, format_suggestion
from schemas.spec import Spec

_CANCELLATION_INTERVAL_SECONDS = 0.05


def ingest_tables(spec: Spec, data_directory: str, store: Store) -> dict[str, TableSnapshot]:
    """Ingest the new and changed raw files of every table of `spec`, and return each table's latest version.

    No table is committed until all tables are staged.

    Raises:
        UserError: If a file or a column is missing, a check on the rows fails, or the spec is bound to another
            data directory.
    """
    table_plans, data_directory = build_table_plans(spec), files.normalize_location(data_directory)
    # The main table is checked first, so that its errors are the ones reported.
    check_order = sorted(table_plans.values(), key=lambda table_plan: not table_plan.is_main)
    if not files.exists(store.root):
        # A wrong --data must not create a store.
        for table_plan in check_order:
            _list_raw_files(table_plan, data_directory, store)
    with store.acquire_writer_lock():
        bindings = DataSourceBindings(store, spec.name)
        directory_names = [get_directory_name(table_plan, store) for table_plan in table_plans.values()]
        bindings.check_binding(data_directory, directory_names)
        planned = {plan.name: _plan_ingestion(spec, plan, data_directory, store, bindings) for plan in check_order}
        # The main table is staged and committed last, because it may depend on its time table.
        ingestions = {name: planned[name] for name in table_plans}
        _stage_tables(ingestions)
        bindings.bind(data_directory, directory_names)
        return _commit_tables(ingestions)


def retract_rows(spec: Spec, store: Store, table_name: str, target: str | date, undo: bool = False) -> int:
    """Retract the rows of `target`, a file's path or a day, from every definition of a table.

    With `undo`, the retraction is cancelled, and the next ingestion reads the raw files that still exist.

    Returns:
        The number of rows removed from the definition in `spec`.

    Raises:
        UserError: If the table or the store does not exist, or `target` selects nothing.
    """
    table_plans = build_table_plans(spec)
    if not (table_plan := table_plans.get(table_name)):
        raise UserError(f"--table: the spec uses no table '{table_name}'. {format_suggestion(table_name, table_plans)}")
    if isinstance(target, date) and (table_plan.is_row_ordered or not table_plan.is_dated):
        raise UserError(f"Table '{table_name}' has no dates. Use --file.")
    store.check_exists()
    with store.acquire_writer_lock():
        bindings = DataSourceBindings(store, spec.name)
        snapshots = {name: load_latest_snapshot(store, table_plans[name]) for name in table_plans}
        snapshot = snapshots[table_name]
        definitions = [*filter(None, [snapshot]), *find_siblings(table_plan, store, bindings, None, spec.tables)]
        retractions = TableRetractions(store, table_plan)
        if isinstance(target, date):
            entries = make_day_retractions(table_name, definitions, target)
        else:
            data_directory = bindings.binding.data_source.location if bindings.binding else ""
            entries = make_file_retractions(table_name, definitions, target, data_directory)
        entry_keys = {(entry.source.id, entry.day) for entry in entries}
        other_entries = [entry for entry in retractions.entries if (entry.source.id, entry.day) not in entry_keys]
        if undo and other_entries == retractions.entries:
            raise UserError(f"Nothing of {target} is retracted from table '{table_name}'.")
        retractions.entries = other_entries if undo else other_entries + entries
        retractions.save()
        if undo or not snapshot or not all(snapshots.values()):
            return 0
        return snapshot.row_count - _apply_retractions(spec, store)[table_name].row_count


def read_scoring_input(
    spec: Spec,
    path: str,
    snapshots: dict[str, TableSnapshot],
    scratch_directory: str,
    extra_columns: Sequence[str] = (),
) -> Relation:
    """Read the rows to score from `path`, with the stored columns of the main table. Label columns may be absent.

    Args:
        snapshots: The ingested tables of `spec`, by name.
        scratch_directory: Receives the parsed rows, which the result reads. The caller removes it.
        extra_columns: Further columns to read. Those that the table does not declare are read as strings.

    Raises:
        UserError: If the file or a column is missing, or a row is unreadable or has no time.
    """
    table_plan = build_table_plans(spec)[spec.impressions.table]
    table = table_plan.table
    extra_types = {name: "string" for name in extra_columns if name not in table.column_names}
    table_plan = replace(table_plan, table=table.model_copy(update={"columns": extra_types | table.columns}))
    directory, _, file_name = files.normalize_location(path).rpartition("/")
    if not (raw_files := find_raw_files(directory, file_name)):
        raise UserError(f"There is no file {path}. Check --input.")
    time_table = snapshots[table_plan.time_join.table_plan.name] if table_plan.time_join else None
    # In a row-ordered table, the rows to score are numbered from the first day after the ingested rows.
    next_day = max(snapshots[table_plan.name].days, default=-1) + 1 if table_plan.is_row_ordered else 0
    file_schemas = resolve_file_schemas(table_plan.name, table_plan.table, raw_files, find_label_only_columns(spec))
    rows = parse_scoring_files(table_plan, file_schemas, time_table, next_day, scratch_directory)
    return rows.select([*(name for name in table_plan.stored_columns if name not in extra_types), *extra_types])


def _list_raw_files(
    table_plan: TablePlan, data_directory: str, store: Store, may_be_empty: bool = False
) -> list[RawFile]:
    if frame_directory := store.frame_directories.get(table_plan.name):
        raw_files = find_frame_files(frame_directory)
    else:
        raw_files = find_raw_files(data_directory, table_plan.table.path)
    if not (raw_files or table_plan.table.optional or may_be_empty):
        if data_directory == store.default_data_directory:
            raise UserError(f"Table '{table_plan.name}' has no input. Pass its DataFrame in `tables`, or pass `data`.")
        raise UserError(
            f"There is no file {table_plan.table.path} in {data_directory}. "
            f"Put it there, or change --data or tables.{table_plan.name}.path."
        )
    return raw_files


def _plan_ingestion(
    spec: Spec, table_plan: TablePlan, data_directory: str, store: Store, bindings: DataSourceBindings
) -> TableIngestion:
    """Decide which files of one table to read, and check their columns, without parsing their rows."""
    path = table_plan.table.path
    snapshot = load_latest_snapshot(store, table_plan)
    siblings = find_siblings(table_plan, store, bindings, data_directory, spec.tables)
    inheritable_sources = list(find_inheritable_sources(table_plan, snapshot, siblings, bindings, data_directory))
    was_ingested = snapshot is not None or any(
        matches_path(source.name, path) or is_frame_file(source.name) for _, source in inheritable_sources
    )
    raw_files = _list_raw_files(table_plan, data_directory, store, may_be_empty=was_ingested)
    record = snapshot.record if snapshot else IngestionRecord(spark_schema="", sources={})
    if not (raw_files or table_plan.table.optional or lists_frame_files(record)):
        logger.warning("There is no file %s in %s. Table '%s' keeps its rows.", path, data_directory, table_plan.name)
    retractions = TableRetractions(store, table_plan)
    delta_history = DeltaHistory(data_directory, raw_files if table_plan.has_row_numbers else [])
    raw_files = sort_by_age(raw_files, delta_history)
    plan = DeliveryPlanner(table_plan, record, raw_files, retractions).make_plan(inheritable_sources, delta_history)
    plan.sequence = 1 + max([record.sequence, *(sibling.record.sequence for sibling in siblings)])
    file_schemas = _resolve_planned_schemas(table_plan, plan, raw_files)
    return TableIngestion(table_plan, store, snapshot, plan, retractions, file_schemas)


def _resolve_planned_schemas(
    table_plan: TablePlan, plan: DeliveryPlan, raw_files: Sequence[RawFile]
) -> list[FileSchema]:
    """Return the schemas of `plan.files_to_read`. Raises `UserError` if a file lacks a declared column.

    A file that a sibling has ingested may lack the columns that were declared since, unless it is the latest file and
    no file is new.
    """
    name, table = table_plan.name, table_plan.table
    inherited_files = [file for source_id, file in plan.files_to_read.items() if source_id in plan.inherited_from]
    new_files = [file for source_id, file in plan.files_to_read.items() if source_id not in plan.inherited_from]
    complete_files = new_files or inherited_files[-1:]
    try:
        schemas = resolve_file_schemas(name, table, complete_files)
    except UserError:
        # A JSON or Delta file may omit a column. It is accepted if the table's first or last file has the column.
        schemas = resolve_file_schemas(name, table, [*complete_files, raw_files[0], raw_files[-1]])
    if inherited_files:
        stored_columns = {column for sibling in plan.siblings for column in get_stored_schema(sibling.record).names}
        added_columns = table.columns.keys() - {*table_plan.required_columns, *stored_columns}
        schemas += resolve_file_schemas(name, table, [*inherited_files, raw_files[-1]], added_columns)
    schemas_by_name = {schema.file.name: schema for schema in reversed(schemas)}
    return [schemas_by_name[file.name] for file in plan.files_to_read.values()]


def _apply_retractions(spec: Spec, store: Store) -> dict[str, TableSnapshot]:
    """Remove the retracted rows from the ingested tables of `spec`. The caller holds the store's writer lock."""
    ingestions, snapshots = {}, load_ingested_tables(spec, store)
    for name, table_plan in build_table_plans(spec).items():
        # The sequence is unchanged, because the table is not brought up to date with its siblings.
        plan = DeliveryPlan(snapshots[name].record.model_copy(deep=True), snapshots[name].record.sequence)
        ingestions[name] = TableIngestion(table_plan, store, snapshots[name], plan, TableRetractions(store, table_plan))
    _stage_tables(ingestions)
    return _commit_tables(ingestions)


def _stage_tables(ingestions: dict[str, TableIngestion]) -> None:
    """Stage the changed tables concurrently, and discard all staged files if one fails.

    The main table waits for its time table, which must precede it in `ingestions`.
    """

    def get_time_table(ingestion: TableIngestion) -> TableSnapshot | None:
        time_join = ingestion.table_plan.time_join
        return ingestions[time_join.table_plan.name].snapshot if time_join else None

    def stage_table(ingestion: TableIngestion) -> None:
        if time_join := ingestion.table_plan.time_join:
            futures[time_join.table_plan.name].result()
        if ingestion.needs_update(time_table := get_time_table(ingestion)):
            ingestion.stage(time_table)

    if not any(ingestion.needs_update(get_time_table(ingestion)) for ingestion in ingestions.values()):
        return
    futures: dict[str, Future[None]] = {}
    with report_progress("Ingesting"), ThreadPoolExecutor(len(ingestions)) as executor:
        try:
            for name, ingestion in ingestions.items():
                futures[name] = executor.submit(copy_context().run, stage_table, ingestion)
            wait(futures.values())
            for future in futures.values():
                future.result()
        except BaseException:
            # After a KeyboardInterrupt, a thread that was between two jobs may still start another.
            while not all(future.done() for future in futures.values()):
                cancel_embedded_jobs()
                wait(futures.values(), _CANCELLATION_INTERVAL_SECONDS)
            for ingestion in ingestions.values():
                ingestion.discard_staged_files()
            raise


def _commit_tables(ingestions: dict[str, TableIngestion]) -> dict[str, TableSnapshot]:
    for ingestion in ingestions.values():
        ingestion.commit()
    return {name: ingestion.snapshot for name, ingestion in ingestions.items() if ingestion.snapshot}
