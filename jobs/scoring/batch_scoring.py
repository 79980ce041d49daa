"""Scores a file of unlabelled rows: retrieves their features, then runs the model."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from ctr_models.bundle import load_bundle
from ctr_models.common import files
from ctr_models.common.progress import report_progress
from ctr_models.encoding.feature_selection import FeatureSelection
from ctr_models.inference.batch_prediction import SCORE_COLUMN, list_score_columns, predict_batches
from ctr_models.inference.scoring_worker import ScoringWorker
from jobs.engines.scans import run_tasks
from jobs.engines.selection import get_parallelism
from jobs.feature_table.builder import update_model_features
from jobs.feature_table.catalog import load_build_record
from jobs.feature_table.retrieval import retrieve_features
from jobs.ingestion.pipeline import ingest_tables, read_scoring_input
from jobs.registry.model_selection import select_model
from jobs.registry.versions import load_training_spec
from jobs.scoring.output import check_output, write_output
from jobs.storage.parquet import open_parquet_writer, read_batches, read_schema
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.manifest import Manifest, get_context_column
from schemas.spec import Spec

_ROW_ID_COLUMN = "_submission_id"


@dataclass(frozen=True)
class ScoringResult:
    """The `--json` output of `clickmill score`."""

    output: str
    rows: int
    bundle: str
    champion: int | None  # The registry version if the champion was used, and otherwise None.
    version: int | None  # The registry version. None for a given bundle or the last trained model.


def score_file(
    spec: Spec,
    data_directory: str,
    store: Store,
    input_location: str,
    output_location: str,
    submission: bool = False,
    allow_stale: bool = False,
    worker: ScoringWorker | None = None,
    *,
    bundle: str | None = None,
    version: int | None = None,
    row_id_column: str | None = None,
) -> ScoringResult:
    """Score the rows at `input_location` with the model that `select_model` returns for `bundle` and `version`.

    The output has the key columns, `score`, and `score_NAME` for each other target. The input column `row_id_column`
    precedes them, as strings. With `submission`, it has only the two columns that `spec.submission` names.
    `allow_stale` is passed to `retrieve_features`. The model runs on `worker` or, without one, in the engine's tasks.
    """
    input_location, output_location = map(files.normalize_location, (input_location, output_location))
    if submission and not spec.submission:
        raise UserError("--submission requires `submission` in the spec, such as {id: ID, score: IsClick}.")
    submission_config = spec.submission if submission else None
    check_output(output_location, input_location)
    model = select_model(spec, store, bundle, version)
    bundle = model.bundle
    if worker:
        worker.load_bundle(bundle)
    model_spec = load_training_spec(bundle, spec)
    load_build_record(model_spec, store)  # Without a feature table, fail before anything is ingested.
    tables = ingest_tables(model_spec, data_directory, store)
    update_model_features(model_spec, spec, store)

    row_id_column = submission_config.id if submission_config else row_id_column
    input_columns, extra_columns = ([row_id_column], [_ROW_ID_COLUMN]) if row_id_column else ([], [])
    key_columns = [] if submission_config else list(dict.fromkeys(model_spec.impressions.key))
    id_columns = [*extra_columns, *key_columns]
    output_names = [*input_columns, *key_columns, submission_config.score if submission_config else SCORE_COLUMN]

    with store.create_scratch_directory() as scratch_directory:
        rows = read_scoring_input(model_spec, input_location, tables, f"{scratch_directory}/input", input_columns)
        if input_columns:
            rows = rows.map(lambda table: table.append_column(_ROW_ID_COLUMN, table[input_columns[0]]))
        model_columns = _list_model_columns(model_spec)
        manifest = retrieve_features(
            model_spec, store, tables, rows, extra_columns, scratch_directory, allow_stale, model_columns
        )
        if not manifest.row_count:
            raise UserError(f"{input_location} has no rows to predict. Check --input and impressions.predict.")
        with report_progress("Scoring"):
            if worker:
                batches = worker.predict_batches(manifest, id_columns)
            else:
                batches = _score_in_tasks(bundle, manifest, id_columns, scratch_directory)
            if submission_config:
                batches = (batch.select([*id_columns, SCORE_COLUMN]) for batch in batches)
            write_output(output_location, (_rename_leading_columns(batch, output_names) for batch in batches))
    champion_version = model.version if model.is_champion else None
    return ScoringResult(output_location, manifest.row_count, bundle, champion_version, model.version)


def _rename_leading_columns(table: pa.Table, names: list[str]) -> pa.Table:
    return table.rename_columns([*names, *table.column_names[len(names) :]])


def _list_model_columns(model_spec: Spec) -> list[str]:
    """Return the columns and contexts that `model.features` and `model.contexts` select, without loading the model."""
    contexts = model_spec.context_lengths if model_spec.model.contexts is None else model_spec.model.contexts
    return [
        *FeatureSelection.from_spec(model_spec, with_contexts=False).row_columns,
        *map(get_context_column, contexts),
    ]


def _score_in_tasks(
    bundle: str, manifest: Manifest, id_columns: list[str], scratch_directory: str
) -> Iterator[pa.Table]:
    """Run at most one task per core, as each task loads the model."""
    task_count = min(get_parallelism(), len(manifest.files))
    shards = [manifest.model_copy(update={"files": manifest.files[index::task_count]}) for index in range(task_count)]
    for location in run_tasks(partial(_score_shard, bundle, id_columns, scratch_directory), shards):
        yield from read_batches(location)


def _score_shard(bundle: str, id_columns: list[str], scratch_directory: str, shard: Manifest) -> str:
    input_schema, scorer = read_schema(shard.files[0].path), load_bundle(bundle)
    score_fields = [pa.field(name, pa.float64()) for name in list_score_columns(scorer)]
    schema = pa.schema([*map(input_schema.field, id_columns), *score_fields])
    location = f"{scratch_directory}/scores/{uuid.uuid4().hex}.parquet"
    with open_parquet_writer(location, schema) as writer:
        for batch in predict_batches(scorer, shard, None, id_columns):
            writer.write_table(batch)
    return location
