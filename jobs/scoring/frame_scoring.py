"""Scores a DataFrame, and returns a DataFrame of the same kind."""

import uuid
from functools import partial

import numpy as np
import pyarrow as pa

from ctr_models.common import files
from ctr_models.inference.batch_prediction import SCORE_COLUMN
from jobs.dataframes.conversion import (
    DataFrame,
    check_frame,
    convert_from_arrow,
    convert_to_arrow,
    is_frame_of,
    is_spark_frame,
)
from jobs.dataframes.staging import stage_frame
from jobs.scoring.batch_scoring import score_file
from jobs.storage.store import Store
from schemas.spec import Spec
from schemas.tables import TableConfig
lazy from jobs.engines.spark.frames import read_spark_frame

_FRAME_NAME = "`frame`"
_ROW_INDEX_COLUMN = "_clickmill_row_index"


def score_frame(
    spec: Spec,
    data_directory: str,
    store: Store,
    frame: DataFrame,
    allow_stale: bool,
    bundle: str | None,
    version: int | None,
) -> DataFrame:
    """Return the key and score columns of the rows of `frame`. The other arguments are those of `score_file`.

    An in-memory result is in the order of `frame`, and a row that is not predicted has a null score. A Spark result has
    only the predicted rows, which it reads from a new file in the store's reports.
    """
    check_frame(frame, _FRAME_NAME)
    store.check_exists()
    score = partial(score_file, spec, data_directory, store, allow_stale=allow_stale, bundle=bundle, version=version)
    if is_spark_frame(frame):
        output_location = f"{store.get_reports_directory(spec.name)}/scores-{uuid.uuid4().hex}.parquet"
        with stage_frame(store, frame, _FRAME_NAME) as input_directory:
            score(input_directory, output_location)
        return read_spark_frame(frame.sparkSession, output_location)

    rows = convert_to_arrow(frame, _FRAME_NAME)
    indexed_rows = rows.append_column(_ROW_INDEX_COLUMN, pa.array(np.arange(len(rows))))
    with (
        stage_frame(store, indexed_rows, _FRAME_NAME) as input_directory,
        store.create_scratch_directory() as directory,
    ):
        result = score(input_directory, f"{directory}/scores.parquet", row_id_column=_ROW_INDEX_COLUMN)
        with files.open_parquet(result.output) as parquet:
            scores, row_indices = _align_scores(parquet.read(), len(rows))
    return _make_result(frame, rows, scores, row_indices, spec.tables[spec.impressions.table])


def _get_key_columns(scores: pa.Table) -> list[str]:
    return scores.column_names[: scores.column_names.index(SCORE_COLUMN)]


def _align_scores(scores: pa.Table, row_count: int) -> tuple[pa.Table, np.ndarray]:
    """Sort `scores` by input row, with a null row for each that has none. Also return each one's input row index."""
    scores = scores.sort_by([(name, "ascending") for name in _get_key_columns(scores)[1:]])
    scored_indices = scores[_ROW_INDEX_COLUMN].cast(pa.int64()).to_numpy()
    unscored_indices = np.flatnonzero(np.bincount(scored_indices, minlength=row_count) == 0)
    row_indices = np.concatenate([scored_indices, unscored_indices])
    order = np.argsort(row_indices, kind="stable")
    aligned_scores = scores.drop_columns(_ROW_INDEX_COLUMN).take(pa.array(order, mask=order >= len(scores)))
    return aligned_scores, row_indices[order]


def _make_result(
    frame: DataFrame, rows: pa.Table, scores: pa.Table, row_indices: np.ndarray, table: TableConfig
) -> DataFrame:
    """Convert `scores` to the type of `frame`. Key columns of the input keep its values and types, for joins."""
    raw_names = table.columns.keys() - table.derive
    input_keys = [name for name in _get_key_columns(scores) if name in raw_names and name in rows.column_names]
    result = convert_from_arrow(scores, frame, row_indices)
    if is_frame_of(frame, "pandas"):
        index_keys = [name for name in input_keys if name not in frame.columns]
        keys = {name: frame[name].array[row_indices] for name in input_keys if name in frame.columns}
        return result.drop(columns=index_keys).assign(**keys)
    if is_frame_of(frame, "polars"):
        return result.with_columns(frame[name].gather(row_indices) for name in input_keys)
    for name in input_keys:
        result = result.set_column(result.column_names.index(name), name, rows[name].take(row_indices))
    return result
