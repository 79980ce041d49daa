"""Streaming prediction over a feature table."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from ctr_models.bundle import Scorer
from ctr_models.data.row_filter import RowFilter, merge_column_names, scan_items, scan_rows
from ctr_models.data.targets import SCORE_COLUMN as SCORE_COLUMN
from schemas.manifest import Manifest


def list_score_columns(scorer: Scorer) -> list[str]:
    """Return `score`, and then `score_NAME` for each of the model's other targets."""
    return [SCORE_COLUMN, *(target.score_column for target in scorer.targets)]


def predict_batches(
    scorer: Scorer, manifest: Manifest, row_filter: RowFilter | None, columns: Sequence[str]
) -> Iterator[pa.Table]:
    """Yield `columns` and the score columns in stored order. `row_filter=None` also selects unlabelled rows."""
    score_rows = scorer.bind_target_items(scan_items(manifest, scorer.model.item_columns), validate=False)
    for rows in scan_rows(manifest, row_filter, [*columns, *scorer.model.columns]):
        predictions = rows.select(merge_column_names(columns))
        for name, scores in zip(list_score_columns(scorer), score_rows(rows).values(), strict=True):
            predictions = predictions.append_column(name, pa.array(scores))
        yield predictions
