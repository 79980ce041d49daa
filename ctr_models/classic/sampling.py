"""Random in-memory samples of the training and validation splits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ctr_models.bundle import LabelCounts
from ctr_models.common.columns import to_float64, to_int64
from ctr_models.common.progress import logger
from ctr_models.data.epoch_plan import RowGroupIndex
from ctr_models.data.row_filter import RowFilter, scan_rows
from ctr_models.data.splits import require_both_labels
from ctr_models.data.weighting import RowWeighting
from ctr_models.training.job import TrainingJob
from schemas.errors import UserError
from schemas.manifest import LABEL_COLUMN, WEIGHT_COLUMN, Manifest


@dataclass(frozen=True)
class RowSample:
    rows: pa.Table
    split_counts: LabelCounts  # Before sampling.
    negative_rate: float = 1.0  # The sampling rate of negatives, divided by that of positives.

    @property
    def labels(self) -> np.ndarray:
        return to_int64(self.rows[LABEL_COLUMN])

    @property
    def weights(self) -> np.ndarray | None:
        """The row weights, or None if all rows count equally. Training weights are decayed, and have a mean near 1."""
        return to_float64(self.rows[WEIGHT_COLUMN]) if WEIGHT_COLUMN in self.rows.column_names else None


def sample_training_rows(job: TrainingJob, columns: Sequence[str], max_rows: int) -> RowSample:
    """Downsample negatives by `train.negative_rate`, and then the result to about `max_rows`.

    Positives are the more informative class, so they are kept in preference until they fill half of `max_rows`.
    """
    counts = _count_labels(job.manifest, job.splits.train)
    require_both_labels(counts.rows, counts.clicks)
    negative_count = counts.rows - counts.clicks
    downsampled_negatives = negative_count * job.spec.train.negative_rate
    sampled_positives = min(counts.clicks, max(max_rows / 2, max_rows - downsampled_negatives))
    positive_rate = sampled_positives / counts.clicks
    negative_rate = min(downsampled_negatives, max_rows - sampled_positives) / negative_count
    weighting = RowWeighting.fit(job.manifest, job.splits.train, job.spec.train.half_life)
    rows = _sample_rows(job, job.splits.train, [*columns, *weighting.columns], positive_rate, negative_rate)
    if (weights := weighting.compute_weights(rows, decay=True)) is not None:
        rows = rows.drop_columns(weighting.columns).append_column(WEIGHT_COLUMN, pa.array(weights))
    sample = RowSample(rows, counts, negative_rate / positive_rate)
    if sample.labels.all():
        raise UserError(f"train.negative_rate keeps none of the {negative_count:,} negative training rows. Raise it.")
    logger.info("Training %s on %s of %s rows", job.spec.model.name, f"{len(rows):,}", f"{counts.rows:,}")
    return sample


def sample_validation_rows(job: TrainingJob, columns: Sequence[str]) -> RowSample:
    """Return a uniform sample of at most about `train.valid_rows` rows. It may be empty."""
    counts = _count_labels(job.manifest, job.splits.valid)
    sample_rate = job.spec.train.valid_rows / max(counts.rows, 1)
    columns = [*columns, WEIGHT_COLUMN] if job.manifest.has_weights else columns
    return RowSample(_sample_rows(job, job.splits.valid, columns, sample_rate, sample_rate), counts)


def _count_labels(manifest: Manifest, row_filter: RowFilter) -> LabelCounts:
    index = RowGroupIndex.build(manifest, row_filter)
    return LabelCounts(rows=index.row_count, clicks=index.click_count)


def _sample_rows(
    job: TrainingJob, row_filter: RowFilter, columns: Sequence[str], positive_rate: float, negative_rate: float
) -> pa.Table:
    rng, scanned_columns = np.random.default_rng(job.spec.train.seed), [LABEL_COLUMN, *columns]
    sampled_chunks = [
        chunk.filter(rng.random(len(chunk)) < np.where(to_int64(chunk[LABEL_COLUMN]), positive_rate, negative_rate))
        for chunk in scan_rows(job.manifest, row_filter, scanned_columns)
    ]
    if not sampled_chunks:  # Read one row of any split, for its schema.
        return next(scan_rows(job.manifest, None, scanned_columns, chunk_rows=1)).slice(0, 0)
    return pa.concat_tables(sampled_chunks)
