"""Each impression's outcome and label, and the time at which the outcome became available."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_models.common.columns import ArrowColumn, get_null_mask, to_float64, to_int64
from jobs.engines.joins import AsOf, left_join
from jobs.engines.relation import Relation
from jobs.feature_table.attribution import ClickCoverage, get_attribution_window
from jobs.feature_table.columns import AVAILABLE_AT, EVENT_TIME, OUTCOME
from jobs.feature_table.inputs.graph import ColumnNode, apply_kernel, make_row_node, restrict_failures
from jobs.feature_table.inputs.joins import TableReader
from jobs.feature_table.inputs.row_features import make_number
from jobs.feature_table.inputs.sources import DAY_NODE, EVENT_TIME_NODE, TIME_NODE, SourceResolver, make_constant
from jobs.kernels.casts import cast_values, keep_where
from jobs.kernels.ids import to_id_strings
from schemas.errors import UserError
from schemas.impressions import ExcludeConfig
from schemas.manifest import BASELINE_COLUMN, LABEL_COLUMN, TIME_COLUMN, WEIGHT_COLUMN
from schemas.spec import Spec
from schemas.timing import MICROSECONDS_PER_DAY, is_in_attribution_window, to_epoch_day

_NEXT_CLICK_NODE = make_row_node("_next_click", pa.int64())
# Replaces any label other than 0 and 1, so that `check_labels` can report it.
_INVALID_LABEL = 2
_SPEC_KEYS = {WEIGHT_COLUMN: "impressions.weight", BASELINE_COLUMN: "impressions.baseline"}


def get_click_key(resolver: SourceResolver) -> list[ColumnNode]:
    """Return the columns that `join_clicks` needs, or none without a click table."""
    clicks = resolver.spec.impressions.clicks
    return [resolver.resolve_source(name, "impressions.clicks.on") for name in clicks.on] if clicks else []


def join_clicks(resolver: SourceResolver, rows: Relation, read_clicks: TableReader) -> Relation:
    """Add the time of the first click with the impression's key that is not before the impression, or null."""
    assert resolver.spec.impressions.clicks
    stored_key = resolver.spec.impressions.clicks.on
    key = [f"_click_key{index}" for index in range(len(stored_key))]
    names = [*key, _NEXT_CLICK_NODE.name]
    clicks = read_clicks([*stored_key, EVENT_TIME]).map(lambda table: table.rename_columns(names))
    as_of = AsOf(TIME_COLUMN, _NEXT_CLICK_NODE.name, is_forward=True)
    left_key = [node.name for node in get_click_key(resolver)]
    return left_join(rows, clicks, left_key, key, [_NEXT_CLICK_NODE.name], as_of=as_of)


def make_inclusion_condition(resolver: SourceResolver, exclude: ExcludeConfig) -> ColumnNode:
    """Return a non-null condition that is false for the rows that `exclude` matches."""
    conditions = [resolver.resolve_condition(source, "exclude.where") for source in exclude.where]
    if exclude.days:
        conditions.append(apply_kernel(_is_in, DAY_NODE, values=[to_epoch_day(day) for day in exclude.days]))
    if exclude.users and resolver.spec.impressions.user:
        user = apply_kernel(to_id_strings, resolver.resolve_scalar(resolver.spec.impressions.user, "impressions.user"))
        conditions.append(apply_kernel(_is_in, user, values=exclude.users))
    is_included = make_constant(True, pa.bool_())
    for condition in conditions:
        is_included = apply_kernel(pc.and_not, is_included, restrict_failures(condition, is_included))
    return is_included


def make_outcome_columns(
    resolver: SourceResolver, exclude: ExcludeConfig, coverage: ClickCoverage
) -> dict[str, ColumnNode]:
    """Return `OUTCOME`, `label`, `AVAILABLE_AT` and the spec's `supervision_sources`.

    Outcome and label are null for an excluded row, and if the attribution window overlaps a day of missing clicks.
    """
    impressions, is_included = resolver.spec.impressions, make_inclusion_condition(resolver, exclude)
    if impressions.clicks:
        window = get_attribution_window(resolver.spec)
        attribution = apply_kernel(_attribute_clicks, TIME_NODE, _NEXT_CLICK_NODE, window=window, coverage=coverage)
        outcome, label, available_at = (apply_kernel(pc.struct_field, attribution, indices=index) for index in range(3))
    else:
        assert impressions.label
        source = restrict_failures(resolver.resolve_source(impressions.label, "impressions.label"), is_included)
        outcome = label = apply_kernel(_parse_labels, source)
        available_at = EVENT_TIME_NODE
    label = apply_kernel(keep_where, is_included, label)
    columns = {OUTCOME: apply_kernel(keep_where, is_included, outcome), LABEL_COLUMN: label, AVAILABLE_AT: available_at}
    is_labelled = apply_kernel(pc.is_valid, label)
    for column, supervision_source in resolver.spec.supervision_sources.items():
        columns[column] = _make_supervision_column(resolver, column, supervision_source, is_labelled)
    return columns


def make_null_outcome_columns(spec: Spec) -> dict[str, ColumnNode]:
    """Return the columns of `make_outcome_columns` for unlabelled rows."""
    columns = dict.fromkeys([OUTCOME, LABEL_COLUMN], make_constant(None, pa.int8())) | {AVAILABLE_AT: EVENT_TIME_NODE}
    return columns | dict.fromkeys(spec.supervision_sources, make_constant(None, pa.float64()))


def _make_supervision_column(resolver: SourceResolver, column: str, source: str, is_labelled: ColumnNode) -> ColumnNode:
    """The column is null in an unlabelled row, so an invalid value there raises no error."""
    spec_key = _SPEC_KEYS.get(column, "impressions.outcomes")
    numbers = restrict_failures(make_number(resolver, source, spec_key), is_labelled)
    if column == WEIGHT_COLUMN:
        numbers = apply_kernel(pc.coalesce, numbers, make_constant(1.0, pa.float64()))
    numbers = apply_kernel(keep_where, is_labelled, numbers)
    return apply_kernel(_check_range, numbers, column=column, source=source) if column in _SPEC_KEYS else numbers


def _check_range(numbers: ArrowColumn, column: str, source: str) -> ArrowColumn:
    """Return the weights or the baseline's scores. Raises UserError if one is out of range."""
    values, is_weight = to_float64(numbers), column == WEIGHT_COLUMN
    if len(invalid_values := values[(values < 0) | (np.isinf(values) if is_weight else values > 1)]):
        expected = "a finite, non-negative number" if is_weight else "a probability from 0 to 1"
        raise UserError(
            f"{_SPEC_KEYS[column]}: '{source}' has the value {invalid_values[0]:g}, but must be {expected}. "
            "Convert it with an expression."
        )
    return numbers


def _is_in(column: ArrowColumn, values: Sequence[object]) -> ArrowColumn:
    return pc.is_in(column, pa.array(values, column.type))


def _attribute_clicks(
    time_column: ArrowColumn, next_clicks: ArrowColumn, window: int, coverage: ClickCoverage
) -> pa.Array:
    """Return a struct of the outcome, the label and the time at which the outcome became available."""
    times, click_times = to_int64(time_column), to_int64(next_clicks)
    is_clicked = ~get_null_mask(next_clicks) & is_in_attribution_window(click_times, times, window)
    window_ends, is_covered = times + window, np.ones(len(times), bool)
    for day in coverage.missing_days:
        is_covered &= (window_ends < day * MICROSECONDS_PER_DAY) | (times >= (day + 1) * MICROSECONDS_PER_DAY)
    is_closed = window_ends < coverage.end
    outcomes = pa.array(is_clicked.astype(np.int8), mask=~(is_covered & (is_clicked | is_closed)))
    # Labelling only the clicked rows of an open window would inflate the click rate.
    labels = keep_where(pa.array(is_closed), outcomes)
    return pc.make_struct(outcomes, labels, pa.array(np.where(is_clicked, click_times, window_ends)))


def _parse_labels(values: ArrowColumn) -> pa.Array:
    numbers = cast_values(values, pa.float64())
    if values.type == pa.string():
        numbers = pc.coalesce(numbers, cast_values(values, pa.bool_()).cast(pa.float64()))
    is_missing = get_null_mask(values) | pc.is_nan(numbers).fill_null(False).to_numpy(zero_copy_only=False)
    floats = to_float64(numbers)
    return pa.array(np.where((floats == 0) | (floats == 1), floats, _INVALID_LABEL).astype(np.int8), mask=is_missing)
