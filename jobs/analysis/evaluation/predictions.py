"""One pass over the test rows that scores them, writes the predictions and accumulates their metrics."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from ctr_models.bundle import Scorer
from ctr_models.common.progress import report_progress
from ctr_models.data.row_filter import RowFilter, get_timestamps, merge_column_names
from ctr_models.data.targets import Target
from ctr_models.inference.batch_prediction import list_score_columns, predict_batches
from ctr_models.metrics.accumulator import DEFAULT_THRESHOLD, MetricAccumulator
from ctr_models.metrics.alignment import AlignedPredictions, find_cluster_column
from ctr_models.metrics.intervals import estimate_aligned_metrics, estimate_slice_metrics
from jobs.analysis.evaluation.baseline import NO_COMPARISON, BaselineAccumulator, sort_worst_first
from jobs.analysis.evaluation.results import EvaluationMetrics, SliceResult
from jobs.analysis.evaluation.slicing import ColumnSlicer, get_slice_column, replace_values
from jobs.analysis.evaluation.targets import make_target_accumulator
from jobs.analysis.hash_lookup import ReverseHashLookup
from jobs.storage.parquet import open_parquet_writer, read_schema
from jobs.storage.store import Store
from schemas.manifest import (
    BASELINE_COLUMN,
    DAY_COLUMN,
    LABEL_COLUMN,
    PAGE_COLUMN,
    TIME_COLUMN,
    USER_COLUMN,
    WEIGHT_COLUMN,
    Manifest,
)
from schemas.spec import Spec


def list_metric_columns(manifest: Manifest) -> list[str]:
    """List the table's columns that metrics read beside the keys and the label."""
    has_column = {
        USER_COLUMN: manifest.has_users,
        PAGE_COLUMN: manifest.has_pages,
        WEIGHT_COLUMN: manifest.has_weights,
        BASELINE_COLUMN: manifest.has_baseline,
    }
    return [name for name, is_present in has_column.items() if is_present]


def predict_rows(
    scorer: Scorer, manifest: Manifest, row_filter: RowFilter, columns: Sequence[str]
) -> Iterator[pa.Table]:
    """Yield the keys, the label, the metric columns, `columns` as `get_slice_column` names them, and the scores."""
    input_columns = merge_column_names(manifest.keys, [LABEL_COLUMN], list_metric_columns(manifest), columns)
    for rows in predict_batches(scorer, manifest, row_filter, input_columns):
        yield rows.rename_columns([*map(get_slice_column, input_columns), *rows.column_names[len(input_columns) :]])


class _EvaluationAccumulator:
    """Accumulates the metrics by day and by `slicers` and, `with_intervals`, the baseline's and the targets'."""

    def __init__(
        self,
        manifest: Manifest,
        slicers: list[ColumnSlicer],
        targets: list[Target],
        threshold: float,
        with_intervals: bool,
    ) -> None:
        self._slicers, self._day_length = slicers, manifest.day_length
        slice_columns = [DAY_COLUMN, *(slicer.column for slicer in slicers)]
        self._metrics = MetricAccumulator(slice_columns, threshold)
        self._predictions = AlignedPredictions(1, manifest.keys) if with_intervals else None
        has_baseline = with_intervals and manifest.has_baseline
        self._baseline = BaselineAccumulator(manifest.keys, slice_columns) if has_baseline else None
        self._targets = {
            target.name: make_target_accumulator(target, manifest.keys) for target in targets if with_intervals
        }

    def add_batch(self, rows: pa.Table) -> None:
        binned_rows = rows.append_column(DAY_COLUMN, pa.array(get_timestamps(rows) // self._day_length))
        for slicer in self._slicers:
            binned_rows = slicer.bin_column(binned_rows)
        slice_ids = self._metrics.add_batch(binned_rows)
        if self._predictions:
            self._predictions.add_batch(0, rows, {DAY_COLUMN: slice_ids[DAY_COLUMN]})
        if self._baseline:
            self._baseline.add_batch(rows, slice_ids)
        for target in self._targets.values():
            target.add_batch(rows)

    def compute_metrics(self, spec: Spec, store: Store) -> EvaluationMetrics:
        days, hash_lookup = self._compute_slice_results(DAY_COLUMN), ReverseHashLookup(spec, store)
        metrics = EvaluationMetrics(
            test=self._metrics.compute_overall_metrics(),
            curves=self._metrics.compute_curves(),
            by_day=replace_values(days, {day.value: spec.schedule.format_day(day.value) for day in days}),
            by={
                slicer.name: slicer.decode_values(self._compute_slice_results(slicer.column), hash_lookup)
                for slicer in self._slicers
            },
            intervals=estimate_aligned_metrics(self._predictions) if self._predictions else None,
            targets={name: target.compute_metrics() for name, target in self._targets.items()},
        )
        if self._baseline:
            metrics.by = {name: sort_worst_first(slices) for name, slices in metrics.by.items()}
            metrics.baseline = self._baseline.compare_overall()
            metrics.baseline_curves = self._baseline.compute_curves()
            metrics.clipped_baseline_row_count = self._baseline.clipped_row_count
        return metrics

    def _compute_slice_results(self, column: str) -> list[SliceResult]:
        results = [SliceResult(**dict(metrics)) for metrics in self._metrics.compute_slice_metrics(column)]
        slice_ids = {value: slice_id for slice_id, value in enumerate(self._metrics.get_slice_values(column))}
        intervals = (
            estimate_slice_metrics(self._predictions, column) if self._predictions and column == DAY_COLUMN else {}
        )
        comparisons = self._baseline.compare_slices(column) if self._baseline else {}
        for result in results:
            result.intervals = intervals.get(slice_ids[result.value])
            result.baseline = comparisons.get(slice_ids[result.value], NO_COMPARISON if self._baseline else None)
        return results


def score_test_rows(
    spec: Spec,
    store: Store,
    manifest: Manifest,
    scorer: Scorer,
    predictions_path: str,
    slice_columns: Sequence[str] = (),
    threshold: float = DEFAULT_THRESHOLD,
    with_intervals: bool = False,
) -> EvaluationMetrics:
    """Write the keys, the label, the scores, and the other columns that the metrics read, to `predictions_path`.

    Confidence intervals, the comparison with the baseline and the other targets' metrics require `with_intervals`.
    """
    test_split = scorer.info.splits.test
    schema = read_schema(manifest.files[0].path)
    slicers = [ColumnSlicer(name, manifest, schema, test_split) for name in dict.fromkeys(slice_columns)]
    metric_columns = list_metric_columns(manifest)
    unused_columns = {USER_COLUMN, PAGE_COLUMN} - {find_cluster_column(metric_columns)}
    score_columns, outcome_columns = list_score_columns(scorer), [target.column for target in scorer.targets]
    output_columns = [*manifest.keys, LABEL_COLUMN, *score_columns, *outcome_columns]
    output_columns += [name for name in metric_columns if name not in unused_columns]
    # The predicted score takes precedence over a column of the feature table with the same name.
    fields = {field.name: field for field in schema} | {name: pa.field(name, pa.float64()) for name in score_columns}

    accumulator = _EvaluationAccumulator(manifest, slicers, scorer.targets, threshold, with_intervals)
    row_count = sum(file.labelled for file in test_split.get_files(manifest))
    with (
        report_progress("Scoring the test rows", row_count) as advance,
        open_parquet_writer(predictions_path, pa.schema(fields[name] for name in output_columns)) as writer,
    ):
        for rows in predict_rows(scorer, manifest, test_split, [TIME_COLUMN, *outcome_columns, *slice_columns]):
            writer.write_table(rows.select(output_columns).cast(writer.schema))
            accumulator.add_batch(rows)
            advance(len(rows))
    return accumulator.compute_metrics(spec, store)
