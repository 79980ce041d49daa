import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

from ctr_models.bundle import load_bundle
from jobs.analysis.evaluation.evaluator import evaluate_bundle
from jobs.storage.store import Store
from jobs.training.runs import train_model
from schemas.errors import UserError
from tests.outcomes import OUTCOME_SECTIONS, TARGETS, make_outcome_table
from tests.tables import hash_text, make_rows, make_spec, replace_columns, write_table

SPEC = make_spec(
    model={"name": "context-pooling", "size": 8, "hidden": [16]},
    train={"epochs": 3, "learning_rate": 0.01},
    split={"valid_from": "2015-05-08", "test_from": "2015-05-09"},
)


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluation")
    rows, items = make_rows(9000, days=6, signals=["price", "clicked"], unlabelled=0.1)
    site = pa.array([hash_text(str(id_ % 3)) if id_ % 10 else None for id_ in range(len(rows))])
    rows = rows.set_column(rows.schema.get_field_index("site"), "site", site)
    store, manifest = Store(str(directory / "store")), write_table(directory / "table", rows, items)
    return store, manifest, train_model(SPEC, store, manifest), rows, items


def select_test_rows(rows):
    frame = rows.to_pandas()
    return frame[(frame["_time"] >= "2015-05-09") & frame["label"].notna()].set_index("id")


def test_predictions_and_metrics_match_the_reference(trained_model):
    store, manifest, bundle, rows, items = trained_model
    evaluation = evaluate_bundle(SPEC, store, manifest, bundle, slice_columns=["site", "price"])
    result = json.loads(json.dumps(evaluation.to_json(), allow_nan=False))

    predictions, expected = (
        pq.read_table(result["predictions"]).to_pandas().set_index("id").sort_index(),
        select_test_rows(rows),
    )
    assert predictions["label"].to_dict() == expected["label"].to_dict()
    labels, scores = predictions["label"], predictions["score"]
    assert scores.to_numpy() == pytest.approx(
        load_bundle(bundle).score(rows.take(predictions.index.values), items), 1e-5
    )
    assert (result["model"], result["test"]["rows"]) == ("context-pooling", len(expected))
    assert result["test"]["auc"] == pytest.approx(metrics.roc_auc_score(labels, scores))
    assert result["test"]["logloss"] == pytest.approx(metrics.log_loss(labels, scores))
    assert result["intervals"]["auc"]["low"] < result["test"]["auc"] < result["intervals"]["auc"]["high"]

    days = expected["_time"].dt.strftime("%Y-%m-%d")
    assert {day["value"]: day["rows"] for day in result["by_day"]} == days.value_counts().to_dict()
    sites = {slice_metrics["value"]: slice_metrics["auc"] for slice_metrics in result["by"]["site"]}
    is_site_2 = (predictions.index % 3 == 2) & (predictions.index % 10 > 0)
    assert sites.keys() == {"0", "1", "2", None}
    assert sites["2"] == pytest.approx(metrics.roc_auc_score(labels[is_site_2], scores[is_site_2]))
    *deciles, missing = result["by"]["price"]
    assert [slice_metrics["rows"] for slice_metrics in deciles] == pytest.approx(
        [expected["price"].count() / 10] * 10, abs=1
    )
    assert (missing["value"], missing["rows"]) == (None, expected["price"].isna().sum())

    assert set(list(result["feature_worth"])[:2]) == {"price", "clicked (context)"}
    for output in (evaluation.to_text(), Path(result["report"]).read_text("utf-8")):
        assert f"{result['test']['auc']:.4f}" in output
        assert "By site" in output
        assert "Accuracy" not in output
    assert "baseline" not in result
    for day in result["by_day"]:
        assert all(bounds["low"] < day[metric] < bounds["high"] for metric, bounds in day["intervals"].items())
    report = Path(result["report"]).read_text("utf-8")
    for text in ("2015-05-05 to 2015-05-07", "2015-05-09 to 2015-05-10", "learning_rate: 0.01", "feedback: [ad]"):
        assert text in report


def test_weighted_comparison_with_the_baseline_matches_scikit_learn(trained_model, tmp_path):
    _, _, bundle, rows, items = trained_model
    ids, rng = np.arange(len(rows)), np.random.default_rng(0)
    # The baseline knows the true probability on site 1 only, and has no scores where the site is missing.
    baseline = np.where(ids % 3 == 1, rows["truth"], rng.uniform(0.2, 0.4, len(rows)))
    baseline[ids % 500 == 2], baseline[ids % 500 == 3] = 0, 1
    rows = replace_columns(rows, _baseline=pa.array(baseline, mask=ids % 10 == 0), _weight=rng.uniform(0, 3, len(rows)))
    manifest = write_table(tmp_path, rows, items).model_copy(update={"has_weights": True, "has_baseline": True})
    evaluation = evaluate_bundle(SPEC, Store(str(tmp_path)), manifest, bundle, slice_columns=["site"])
    result = json.loads(json.dumps(evaluation.to_json(), allow_nan=False))

    def compute_expected(frame, column):
        scores = frame[column].clip(1e-6, 1 - 1e-6)
        return {
            "auc": metrics.roc_auc_score(frame["label"], scores, sample_weight=frame["_weight"]),
            "logloss": metrics.log_loss(frame["label"], scores, sample_weight=frame["_weight"]),
        }

    predictions = pq.read_table(result["predictions"]).to_pandas()
    paired, (worst, *_, unscored) = predictions.dropna(), result["by"]["site"]
    assert result["test"]["auc"] == pytest.approx(compute_expected(predictions, "score")["auc"])
    assert (worst["value"], unscored["value"], unscored["baseline"]["auc"]) == ("1", None, None)
    for actual, frame in [(result, paired), (worst, paired[paired["id"] % 3 == 1])]:
        expected_model, expected_baseline = compute_expected(frame, "score"), compute_expected(frame, "_baseline")
        assert actual["baseline"] == pytest.approx(expected_baseline)
        assert actual["baseline_difference"]["rows"] == len(frame)
        for metric, baseline_value in expected_baseline.items():
            interval = actual["baseline_difference"][metric]
            assert interval["low"] < interval["value"] < interval["high"]
            assert interval["value"] == pytest.approx(expected_model[metric] - baseline_value)
    missing_row_count = len(predictions) - len(paired)
    assert result["baseline_difference"]["missing_rows"] == missing_row_count > 0
    assert result["baseline_difference"]["clipped_rows"] == paired["_baseline"].isin([0, 1]).sum() > 0
    for output in (evaluation.to_text(), Path(result["report"]).read_text("utf-8")):
        assert f"{result['baseline']['auc']:.4f}" in output
        assert f"{worst['baseline_difference']['logloss']['low']:+.4f}" in output
        assert f"left out: {missing_row_count:,}" in output


@pytest.mark.parametrize("label", [0, None])
def test_auc_is_undefined_on_test_rows_without_clicks_or_labels(trained_model, tmp_path, label):
    _, _, bundle, rows, items = trained_model
    rows = rows.set_column(rows.schema.get_field_index("label"), "label", pa.array([label] * len(rows), pa.int8()))
    rows = replace_columns(rows, _baseline=pa.nulls(len(rows), pa.float64()))
    manifest = write_table(tmp_path, rows, items).model_copy(update={"has_baseline": True})
    result = evaluate_bundle(SPEC, Store(str(tmp_path)), manifest, bundle, slice_columns=["price"]).to_json()
    json.dumps(result, allow_nan=False)
    assert (result["test"]["auc"], result["feature_worth"]) == (None, {})
    assert result["baseline"] == {"auc": None, "logloss": None}
    assert pq.read_table(result["predictions"]).num_rows == result["test"]["rows"]
    assert np.sign(result["test"]["rows"]) == (label is not None)


def test_invalid_slice_columns_and_a_mismatched_table_are_rejected(trained_model):
    store, manifest, bundle, *_ = trained_model
    with pytest.raises(UserError, match="Did you mean 'price'"):
        evaluate_bundle(SPEC, store, manifest, bundle, slice_columns=["prize"])
    with pytest.raises(UserError, match="--by title: the column has several values"):
        evaluate_bundle(SPEC, store, manifest, bundle, slice_columns=["title"])
    with pytest.raises(UserError, match="different features"):
        evaluate_bundle(SPEC, store, manifest.model_copy(update={"definition": "other"}), bundle)


def test_blend_reports_each_member_and_target(tmp_path):
    members = [{"name": "gbdt", "trees": 60}, {"name": "mmoe", "size": 4, "hidden": [8], "tower": [4]}]
    spec = make_spec(
        model={"name": "blend", "members": members, "targets": TARGETS}, train={"epochs": 2}, **OUTCOME_SECTIONS
    )
    store, manifest = Store(str(tmp_path / "store")), make_outcome_table(tmp_path / "table", 2000)
    evaluation = evaluate_bundle(spec, store, manifest, train_model(spec, store, manifest))
    result = json.loads(json.dumps(evaluation.to_json(), allow_nan=False))

    predictions, report = pq.read_table(result["predictions"]).to_pandas(), Path(result["report"]).read_text("utf-8")
    binary_references = {"auc": metrics.roc_auc_score, "logloss": metrics.log_loss}
    numeric_references = {
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }
    assert list(result["targets"]) == ["liked", "bought", "cost", "seconds"]
    for name, actual in result["targets"].items():
        values = predictions[f"_outcome_{name}"]
        values = (values.where(predictions["label"] > 0, 0) if name in ("bought", "cost") else values).dropna()
        scores, weights = (predictions.loc[values.index, column] for column in (f"score_{name}", "_weight"))
        assert (actual["rows"], actual["mean"]) == (len(values), pytest.approx(np.average(values, weights=weights)))
        assert actual["calibration"] == pytest.approx(weights @ scores / (weights @ values))
        references = binary_references if name in ("liked", "bought") else numeric_references
        for metric, reference in references.items():
            assert actual[metric] == pytest.approx(reference(values, scores, sample_weight=weights))
        for output in (evaluation.to_text(), report):
            assert f"{actual.get('auc') or actual['r2']:.4f}" in output
    assert "Learning curve: 1. gbdt" in report
    assert "Learning curve: 2. mmoe" in report
