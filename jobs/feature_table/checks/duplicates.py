"""Checks that `impressions.key` identifies an impression."""

from collections.abc import Collection, Mapping, Sequence

from ctr_models.common.progress import logger
from jobs.feature_table.stages.messages import DayRowCounts
from jobs.ingestion.records import TableSnapshot
from schemas.errors import UserError
from schemas.spec import Spec

# A few conflicts indicate a logging error, and more indicate a wrong key.
_MAX_CONFLICT_FRACTION = 0.02
_ALLOWED_CONFLICT_COUNT = 10


class DuplicateCheck:
    """Counts conflicts over all `days` of a build, so that the result does not depend on batches or partitions."""

    def __init__(self, spec: Spec, tables: Mapping[str, TableSnapshot], days: Collection[int]) -> None:
        self._key, self._conflict_count = spec.impressions.key, 0
        summaries = tables[spec.impressions.table].days
        self._row_count = sum(summary.row_count for day, summary in summaries.items() if day in days)

    def check_batch(self, row_counts: Sequence[DayRowCounts]) -> None:
        """Log a warning if the batch has conflicts, or raise UserError if the build so far has too many."""
        conflict_count = sum(counts.conflict_count for counts in row_counts)
        if not conflict_count:
            return
        self._conflict_count += conflict_count
        example = min(counts.conflict_example for counts in row_counts if counts.conflict_example)
        if self._conflict_count > max(_ALLOWED_CONFLICT_COUNT, _MAX_CONFLICT_FRACTION * self._row_count):
            raise UserError(
                f"impressions.key: {self._key} does not identify an impression. {self._conflict_count:,} of "
                f"{self._row_count:,} rows share their key with a different row of the same day, such as {example}. "
                "Add columns to the key, or use a `row_number`."
            )
        logger.warning(
            f"impressions.key: {conflict_count:,} rows were dropped because they share {self._key} with a different "
            f"row of the same day, such as {example}. The earliest row of each key was kept."
        )
