"""The sample requests of an export: whole pages of the log, on which the Ranker must equal the batch job."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.bundle import Scorer
from ctr_models.common import files
from ctr_models.common.buffers import make_contiguous
from ctr_models.common.columns import flatten_lists, get_null_mask, to_float64, to_int64
from ctr_models.common.ragged import compute_list_indices
from ctr_models.data.row_filter import scan_items
from jobs.engines.joins import semi_join
from jobs.engines.scans import scan_table
from jobs.feature_table.columns import EVENT_TIME
from jobs.ingestion.records import TableSnapshot
from jobs.ingestion.table_plans import build_table_plans
from jobs.ingestion.transforms.columns import set_column
from jobs.ingestion.transforms.pages import align_page_times
from jobs.ingestion.transforms.snapshots import read_ingested_table
from jobs.serving.request_features import FeatureRows
from jobs.serving.request_graph import RequestGraph
from schemas.errors import UserError
from schemas.lineage import ColumnRef
from schemas.manifest import DAY_COLUMN, TIME_COLUMN, VERSION_COLUMN, Manifest, get_context_column
from schemas.spec import Spec

SAMPLE_INDEX = "_sample_index"
_PAGE_COUNT = 64
# Further pages are dropped once the sample has this many rows.
_MAX_ROW_COUNT = 2_000
_RELATIVE_TOLERANCE = 1e-6


def read_sample_rows(
    spec: Spec, tables: Mapping[str, TableSnapshot], manifest: Manifest, day: int, scratch_directory: str
) -> pa.Table:
    """Return some pages of the main table on `day`, each with a prediction row, and with `SAMPLE_INDEX`."""
    table_plan, key = build_table_plans(spec)[spec.impressions.table], list(dict.fromkeys(spec.impressions.key))
    data_file = max((file for file in manifest.files if file.day == day), key=lambda file: file.rows)
    keys = files.open_parquet(data_file.path).read_row_group(0, key).select(key)
    keys = keys.take(np.unique(np.linspace(0, len(keys) - 1, _PAGE_COUNT).astype(int)))
    day_rows = read_ingested_table(tables[table_plan.name], [day])
    rows = semi_join(day_rows, scan_table(keys), key).collect()
    if page := spec.impressions.page:
        page_key = list(dict.fromkeys(filter(None, [page, table_plan.user_column])))
        pages = rows.filter(rows[page].is_valid()).select(page_key)
        page_rows = semi_join(day_rows, scan_table(pages), page_key).collect()
        page_rows = page_rows.take(pc.sort_indices(page_rows[page]))
        if len(page_rows) > _MAX_ROW_COUNT:
            page_ranks = pc.rank(page_rows[page], tiebreaker="min").to_numpy()
            page_rows = page_rows.filter(page_ranks <= _MAX_ROW_COUNT)
        rows = pa.concat_tables([page_rows, rows.filter(rows[page].is_null())])
    if table_plan.is_row_ordered:
        # As in `clickmill score`, the rows follow the ingested ones.
        times = (max(tables[table_plan.name].days) + 1) * table_plan.day_length + np.arange(len(rows))
        columns = {EVENT_TIME: times, TIME_COLUMN: times, DAY_COLUMN: (times // table_plan.day_length).astype(np.int32)}
        for name, values in columns.items():
            rows = set_column(rows, name, pa.array(values))
        if table_plan.page_column:
            rows = align_page_times(scan_table(rows), table_plan, scratch_directory).collect().sort_by(EVENT_TIME)
    return rows.append_column(SAMPLE_INDEX, pa.array(np.arange(len(rows))))


def make_sample_request(graph: RequestGraph, rows: pa.Table) -> dict[ColumnRef, pa.Array]:
    """Return the raw columns of `rows`, and the derived ones whose inputs are not ingested."""
    stored_nodes = graph.resolver.columns[graph.spec.impressions.table]
    stored_names = {node.name for node in stored_nodes.values()}
    return {
        graph.columns[node.name]: make_contiguous(rows[name])
        for name, node in stored_nodes.items()
        if node.name not in graph.derivations
        or any(input_node.name not in stored_names for input_node in graph.derivations[node.name].inputs)
    }


def load_batch_rows(scorer: Scorer, manifest: Manifest) -> FeatureRows:
    """Read the features that the batch job computed for the sample rows."""
    rows = pa.concat_tables(files.open_parquet(file.path).read() for file in manifest.files).sort_by(SAMPLE_INDEX)
    context_columns = [name for name in scorer.model.columns if name in map(get_context_column, manifest.contexts)]
    versions = pa.array(
        np.concatenate([np.zeros(0, np.int64), *(to_int64(flatten_lists(rows[name])[0]) for name in context_columns)])
    )
    items = [
        table.filter(pc.is_in(table[VERSION_COLUMN], versions))
        for table in scan_items(manifest, scorer.model.item_columns)
    ]
    return FeatureRows(rows.select(scorer.model.columns), to_int64(rows[SAMPLE_INDEX]), list(filter(len, items)))


def check_rows(spec: Spec, samples: pa.Table, actual: FeatureRows, expected: FeatureRows) -> None:
    """Raise UserError, which names the first column that differs, unless the Ranker's rows equal the batch job's."""

    def raise_mismatch(name: str, row_index: int) -> None:
        key = ", ".join(f"{column}={samples[column][row_index]}" for column in spec.impressions.key)
        raise UserError(f"Cannot export: for {key}, the Ranker and the batch job compute different values of {name}.")

    if len(indices := np.setxor1d(actual.indices, expected.indices)):
        raise_mismatch("impressions.predict", indices[0])
    for name in expected.rows.column_names:
        if len(indices := _find_differences(actual.rows[name], expected.rows[name])):
            raise_mismatch(f"'{name}'", expected.indices[indices[0]])


def _find_differences(actual: pa.ChunkedArray, expected: pa.ChunkedArray) -> np.ndarray:
    """Return the indices of the rows that differ. A null equals NaN and an empty list."""
    if pa.types.is_list(expected.type):
        (actual_elements, lengths), (expected_elements, expected_lengths) = map(flatten_lists, (actual, expected))
        if (lengths != expected_lengths).any():
            return np.flatnonzero(lengths != expected_lengths)
        return compute_list_indices(lengths)[_find_differences(actual_elements, expected_elements)]
    if pa.types.is_floating(expected.type):
        return np.flatnonzero(~np.isclose(to_float64(actual), to_float64(expected), _RELATIVE_TOLERANCE, 0, True))
    return np.flatnonzero((to_int64(actual) != to_int64(expected)) | (get_null_mask(actual) != get_null_mask(expected)))
