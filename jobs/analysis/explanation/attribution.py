"""Attributes a model's calibrated logit for one row to its features and contexts."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.bundle import Scorer
from ctr_models.data.row_filter import RowFilter, scan_rows
from jobs.analysis.explanation.raw_values import select_items
from jobs.analysis.explanation.shapley import ShapleyValues, estimate_shapley_values
from jobs.analysis.sampling import sample_rows
from schemas.errors import UserError
from schemas.manifest import Manifest, get_context_column

_TARGET_SCORED_ROWS = 16_000
_BACKGROUND_SIZE_BOUNDS = (32, 1_000)
# The background is sampled from this many chunks, so that its cost does not grow with the table.
_CHUNK_COUNT = 16
_CHUNK_ROWS = 4_096


def attribute_logit(
    scorer: Scorer, manifest: Manifest, row: pa.Table, column_groups: Sequence[Sequence[str]]
) -> ShapleyValues:
    """Return the Shapley value of each of `column_groups`, against a sample of the model's training rows."""
    background_size = int(np.clip(_TARGET_SCORED_ROWS // (2 * len(column_groups)), *_BACKGROUND_SIZE_BOUNDS))
    background, row = sample_background(scorer, manifest, background_size), row.select(scorer.model.columns)
    context_columns = set(map(get_context_column, manifest.contexts)) & set(scorer.model.columns)
    versions = [pc.list_flatten(rows[name]).to_pylist() for rows in (background, row) for name in context_columns]
    items = select_items(manifest, scorer.model.item_columns, list(chain(*versions))) if context_columns else []
    score_rows = scorer.with_items(filter(len, items))

    def compute_logits(rows: pa.Table) -> np.ndarray:
        probabilities = score_rows(rows)
        return np.log(probabilities) - np.log1p(-probabilities)

    return estimate_shapley_values(compute_logits, row, background, column_groups)


def sample_background(scorer: Scorer, manifest: Manifest, max_rows: int) -> pa.Table:
    """Sample the training split or, if the table no longer has it, all labelled rows. The sample is deterministic."""
    for row_filter in (scorer.info.splits.train, RowFilter()):
        if not (data_files := row_filter.get_files(manifest)):
            continue
        # Each file contributes chunks in proportion to its labelled rows.
        end_rows = np.cumsum([file.labelled for file in data_files])
        file_indices = np.searchsorted(end_rows, (np.arange(_CHUNK_COUNT) + 0.5) / _CHUNK_COUNT * end_rows[-1])
        chunks: list[pa.Table] = []
        for index, chunk_count in Counter(file_indices.tolist()).items():
            subset = manifest.model_copy(update={"files": [data_files[index]]})
            chunks += islice(scan_rows(subset, row_filter, scorer.model.columns, _CHUNK_ROWS), chunk_count)
        if chunks:
            return sample_rows(chunks, max_rows)[0]
    raise UserError(f"{manifest.table} has no labelled rows to compare the impression with. Check `exclude`.")
