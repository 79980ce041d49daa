import json

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics
from sklearn.calibration import calibration_curve

from ctr_models.metrics import accumulator as accumulator_module
from ctr_models.metrics.accumulator import MetricAccumulator
from schemas.errors import UserError
from tests.ctr_models.metrics.predictions import add_weights, generate_predictions, set_columns, split_into_batches


def accumulate_batches(table, batch_size=170, **options):
    accumulator = MetricAccumulator(**options)
    for batch in split_into_batches(table, batch_size):
        accumulator.add_batch(batch)
    return accumulator


def compute_reference_metrics(frame, threshold=0.5):
    labels, scores, weights = frame["label"], frame["score"], frame.get("_weight")
    ctr = np.average(labels, weights=weights)
    logloss = metrics.log_loss(labels, scores, sample_weight=weights)
    return {
        "rows": len(frame),
        "clicks": labels.sum(),
        "ctr": ctr,
        "auc": metrics.roc_auc_score(labels, scores, sample_weight=weights),
        "logloss": logloss,
        "normalised_entropy": logloss / metrics.log_loss(labels, np.full(len(frame), ctr), sample_weight=weights),
        "calibration": np.average(scores, weights=weights) / ctr,
        "rmse": metrics.root_mean_squared_error(labels, scores, sample_weight=weights),
        **{
            name: getattr(metrics, f"{name}_score")(labels, scores >= threshold, sample_weight=weights)
            for name in ("accuracy", "precision", "recall", "f1")
        },
    }


def compute_reference_gauc(frame, column, weight_by_row_count):
    frame = frame.assign(_weight=frame.get("_weight", 1.0))
    groups = [group for _, group in frame.groupby(column) if group["label"][group["_weight"] > 0].nunique() == 2]
    aucs = [metrics.roc_auc_score(group["label"], group["score"], sample_weight=group["_weight"]) for group in groups]
    return np.average(
        aucs, weights=[group["_weight"].agg("sum" if weight_by_row_count else "mean") for group in groups]
    )


@pytest.mark.parametrize(("decimals", "is_weighted"), [(2, False), (9, False), (2, True)])
def test_overall_metrics_match_scikit_learn(aggregation_mode, decimals, is_weighted):
    table = generate_predictions(600, decimals=decimals)
    table = add_weights(table) if is_weighted else table
    frame = table.to_pandas()
    expected = compute_reference_metrics(frame, 0.3) | {
        "auc_within_users": compute_reference_gauc(frame, "_user", weight_by_row_count=True),
        "auc_within_pages": compute_reference_gauc(frame, "_page", weight_by_row_count=False),
    }
    assert accumulate_batches(table, threshold=0.3).compute_overall_metrics().model_dump() == pytest.approx(
        expected, abs=1e-12
    )


def test_slice_metrics_match_scikit_learn(aggregation_mode):
    table = set_columns(add_weights(generate_predictions(decimals=9)), site=["b", None, "a"] * 500)
    frame, slices = (
        table.to_pandas().fillna("-"),
        accumulate_batches(table, slice_columns=["site"]).compute_slice_metrics("site"),
    )
    assert [actual.value for actual in slices] == ["a", "b", None]
    for actual in slices:
        assert actual.model_dump(exclude={"value"}) == pytest.approx(
            compute_reference_metrics(frame[frame.site == (actual.value or "-")])
        )


def test_curve_points_lie_on_the_exact_curves(aggregation_mode):
    table = generate_predictions(decimals=9)
    curves = accumulate_batches(table).compute_curves()
    exact = np.column_stack(metrics.roc_curve(table["label"], table["score"], drop_intermediate=False)[:2])
    assert 190 < len(curves.roc) < 210
    assert {tuple(point) for point in np.round(curves.roc, 9)} <= {tuple(point) for point in exact.round(9)}
    assert (curves.roc[0], curves.roc[-1]) == ((0, 0), (1, 1))
    observed, predicted = calibration_curve(table["label"], table["score"], n_bins=10, strategy="quantile")
    assert np.array(curves.calibration) == pytest.approx(np.column_stack([predicted, observed]))


def test_one_click_in_1025_rows_with_a_last_batch_of_one():
    table = pa.table({"label": [0] * 1024 + [1], "score": [*np.linspace(0, 1, 1024), 0.75]})
    assert accumulate_batches(table, batch_size=1024).compute_overall_metrics().auc == 0.75


def test_auc_is_undefined_for_a_slice_without_clicks():
    table = pa.table({"label": [0, 0, 1, 0], "score": [0.1, 0.2, 0.4, 0.3], "day": [1, 1, 2, 2]})
    no_click_day, mixed_day = accumulate_batches(table, slice_columns=["day"]).compute_slice_metrics("day")
    assert (no_click_day.auc, no_click_day.calibration, no_click_day.normalised_entropy, no_click_day.recall) == (
        None,
    ) * 4
    assert no_click_day.logloss == pytest.approx(-np.log(0.9 * 0.8) / 2)
    assert mixed_day.auc == 1
    no_clicks = accumulate_batches(table.slice(0, 2))
    assert no_clicks.compute_curves().roc == []
    json.dumps(
        [no_clicks.compute_overall_metrics().model_dump(), no_clicks.compute_curves().model_dump()], allow_nan=False
    )


def test_null_labels_and_null_users_are_ignored():
    table = pa.table({"label": [1, 0, None, 1, 0], "score": [0.9, 0.1, 0.5, 0.2, 0.8], "_user": [7, 7, 7, None, None]})
    overall = accumulate_batches(table, batch_size=1).compute_overall_metrics()
    assert (overall.rows, overall.auc, overall.auc_within_users, overall.auc_within_pages) == (4, 0.75, 1, None)


def test_rows_with_zero_weight_are_only_counted():
    accumulator = accumulate_batches(pa.table({"label": [1, 0], "score": [0.9, 0.1], "_weight": [0.0, 0.0]}))
    assert accumulator.compute_overall_metrics().model_dump(exclude_none=True) == {"rows": 2, "clicks": 1}
    assert accumulator.compute_curves().calibration == []


def test_weighted_curve_points_lie_on_the_exact_curve():
    table = add_weights(generate_predictions(decimals=9))
    curves = accumulate_batches(table).compute_curves()
    exact = metrics.roc_curve(table["label"], table["score"], sample_weight=table["_weight"], drop_intermediate=False)
    assert {tuple(point) for point in np.round(curves.roc, 9)} <= set(map(tuple, np.column_stack(exact[:2]).round(9)))
    assert len(curves.calibration) == 10


def test_metrics_are_undefined_without_rows():
    assert (
        MetricAccumulator().compute_overall_metrics().logloss,
        MetricAccumulator().compute_curves().calibration,
    ) == (None, [])


def test_nan_scores_and_too_many_slices_are_rejected(monkeypatch):
    with pytest.raises(ValueError, match="probability"):
        accumulate_batches(pa.table({"label": [1], "score": [np.nan]}))
    monkeypatch.setattr(accumulator_module, "MAX_SLICES", 10)
    with pytest.raises(UserError, match="--by id"):
        accumulate_batches(generate_predictions(30), slice_columns=["id"])
