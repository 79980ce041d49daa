"""The gate's test of `refresh.segments`: the challenger's logloss must not be significantly worse in any segment."""

from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.progress import logger
from ctr_models.data.row_filter import RowFilter
from ctr_models.metrics.accumulator import MetricAccumulator
from ctr_models.metrics.alignment import AlignedPredictions
from ctr_models.metrics.intervals import CONFIDENCE_LEVEL, ConfidenceInterval, estimate_slice_metrics
from jobs.analysis.evaluation.results import SliceResult
from jobs.analysis.evaluation.slicing import ColumnSlicer, format_slice_value
from jobs.analysis.hash_lookup import ReverseHashLookup
from jobs.kernels.ids import hash_ids, to_id_strings
from jobs.storage.parquet import read_schema
from schemas.errors import UserError, format_suggestion
from schemas.manifest import Manifest
from schemas.operations import SegmentValue
from schemas.spec import Spec

SEGMENTS_KEY = "refresh.segments"
MIN_SEGMENT_ROWS = 100


@dataclass
class SegmentResults:
    """Segments are named `COLUMN=VALUE`."""

    tested_count: int = 0
    untested_count: int = 0  # Those with too few rows or clusters, and listed values with no rows.
    failures: dict[str, ConfidenceInterval] = field(default_factory=dict)  # Logloss differences, worst first.


def check_segment_columns(spec: Spec) -> None:
    """Raise UserError if `refresh.segments` names an unusable column, so that no model is trained in vain."""
    valid_names = [*spec.impressions.key, *spec.impressions.keep]
    valid_names += [column.name for column in spec.columns if column.kind in ("category", "number")]
    for name in spec.refresh.segment_values:
        if name not in valid_names:
            raise UserError(
                f"{SEGMENTS_KEY}: '{name}' is not a key, a column of impressions.keep or a scalar feature. "
                f"{format_suggestion(name, valid_names)}"
            )


class SegmentColumn:
    """Segments rows by the column `name` as `evaluate --by` does or, if `values` lists any, by those values only.

    Raises UserError if the table has no such scalar column.
    """

    def __init__(self, name: str, values: list[SegmentValue], manifest: Manifest, row_filter: RowFilter) -> None:
        self._slicer = ColumnSlicer(name, manifest, read_schema(manifest.files[0].path), row_filter, SEGMENTS_KEY)
        self.name, self.column = name, self._slicer.column
        self._is_hashed = any(column.name == name and column.kind == "category" for column in manifest.columns)
        self.listed_values = list(dict.fromkeys(to_id_strings(pa.array([value]))[0].as_py() for value in values))

    def assign_segments(self, rows: pa.Table) -> pa.Table:
        """Replace the column with each row's segment. With listed values, that is null in the other rows."""
        if not self.listed_values:
            return self._slicer.bin_column(rows)
        values, column = pa.array(self.listed_values, pa.string()), rows[self.column]
        if self._is_hashed:
            indices = pc.index_in(column, hash_ids(values))
        else:
            indices = pc.index_in(to_id_strings(column), values)
        return rows.set_column(rows.schema.get_field_index(self.column), self.column, values.take(indices))

    def name_segments(
        self, segments: list[SliceResult], hash_lookup: ReverseHashLookup
    ) -> list[tuple[str, SliceResult]]:
        if segments and not self.listed_values:
            segments = self._slicer.decode_values(segments, hash_lookup)
        return [(f"{self.name}={format_slice_value(segment.value)}", segment) for segment in segments]


def compare_segments(
    columns: list[SegmentColumn],
    accumulator: MetricAccumulator,
    predictions: AlignedPredictions,
    hash_lookup: ReverseHashLookup,
) -> SegmentResults:
    """Test the paired logloss difference in each segment with at least MIN_SEGMENT_ROWS matched rows.

    `accumulator` has assigned the slice ids in `predictions`. With the Bonferroni correction, an equally good model
    fails any of the segments at most as often as it fails the overall comparison.
    """
    candidates, segment_count = {}, 0
    for column in columns:
        slices = accumulator.compute_slice_metrics(column.column)
        segments = [metrics for metrics in slices if metrics.value is not None or not column.listed_values]
        candidates[column] = {metrics.value for metrics in segments if metrics.rows >= MIN_SEGMENT_ROWS}
        segment_count += len(column.listed_values or segments)
    confidence_level = 1 - (1 - CONFIDENCE_LEVEL) / max(sum(map(len, candidates.values())), 1)

    tested_count, failures = 0, {}
    for column, candidate_values in candidates.items():
        values, tested_values, worse_segments = accumulator.get_slice_values(column.column), set(), []
        for slice_id, difference in estimate_slice_metrics(predictions, column.column, confidence_level).items():
            value, low = values[slice_id], difference.logloss.low if difference.logloss else None
            if value in candidate_values and difference.row_count >= MIN_SEGMENT_ROWS and low is not None:
                tested_values.add(value)
                if low > 0:
                    worse_segments.append(SliceResult(value=value, intervals=difference))
        tested_count += len(tested_values)
        for name, segment in column.name_segments(worse_segments, hash_lookup):
            if segment.intervals and segment.intervals.logloss:
                failures[name] = segment.intervals.logloss
        for value in column.listed_values:
            if value not in tested_values:
                logger.warning("%s: %s=%s has too few gate rows or users to test.", SEGMENTS_KEY, column.name, value)
    worst_first = dict(sorted(failures.items(), key=lambda failure: -failure[1].value))
    return SegmentResults(tested_count, segment_count - tested_count, worst_first)
