"""A bundle's predictions on its validation rows, on which `tune` and `compare` choose."""

from contextlib import ExitStack

from ctr_models.bundle import load_bundle
from ctr_models.common.progress import report_progress
from ctr_models.inference.batch_prediction import SCORE_COLUMN, predict_batches
from jobs.storage.parquet import open_parquet_writer
from schemas.manifest import LABEL_COLUMN, PAGE_COLUMN, USER_COLUMN, WEIGHT_COLUMN, Manifest


def write_validation_predictions(bundle: str, manifest: Manifest, location: str) -> None:
    """Score all validation rows, of which there must be some, and write the columns that `estimate_metrics` reads."""
    scorer = load_bundle(bundle)
    is_present = {USER_COLUMN: manifest.has_users, PAGE_COLUMN: manifest.has_pages, WEIGHT_COLUMN: manifest.has_weights}
    columns = list(dict.fromkeys([*manifest.keys, LABEL_COLUMN, *filter(is_present.get, is_present)]))
    with report_progress("Scoring the validation rows", scorer.info.valid.rows) as advance, ExitStack() as stack:
        writer = None
        for batch in predict_batches(scorer, manifest, scorer.info.splits.valid, columns):
            rows = batch.select([*columns, SCORE_COLUMN])
            writer = writer or stack.enter_context(open_parquet_writer(location, rows.schema))
            writer.write_table(rows.cast(writer.schema))
            advance(len(rows))
