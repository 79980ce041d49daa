import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml
from sklearn import metrics

from ctr_models.bundle import load_bundle
from ctr_models.models.fm import FM
from jobs import compare as job
from jobs.analysis.comparison.noise import estimate_robust_std, write_noisy_table
from jobs.storage.store import Store
from jobs.training.runs import get_latest_bundle
from schemas.errors import UserError
from tests.tables import make_rows, make_spec, make_table, replace_columns, write_table


class FailingModel(FM):
    def forward(self, inputs):
        raise MemoryError("out of memory")


@pytest.fixture
def run_compare(tmp_path, monkeypatch, capsys):
    """A function that runs the command on a synthetic table, and returns its JSON output and its exception."""
    manifest = make_table(tmp_path / "table", 4000, signals=["ad", "price"])
    spec = make_spec(model={"features": ["ad", "price", "site"]}, train={"epochs": 2, "embedding_learning_rate": 0.2})
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec.to_dict()))
    monkeypatch.setattr("jobs.workflows.comparison.load_or_build_features", lambda *_: manifest)

    def run_command(entries, **options):
        (tmp_path / "preset.yaml").write_text(yaml.safe_dump({"entries": entries}, sort_keys=False))
        raised = None
        try:
            paths = [str(tmp_path / name) for name in ("spec.yaml", "store", "preset.yaml")]
            job.command(*paths[:2], preset_name=paths[2], as_json=True, **options)
        except (UserError, SystemExit) as error:
            raised = error
        return json.loads(capsys.readouterr().out), raised

    return run_command


def compute_run_auc(run):
    rows = pq.read_table(run["predictions"])
    return metrics.roc_auc_score(rows["label"], rows["score"])


def test_compare_ranks_with_paired_intervals_and_reuses_finished_runs(run_compare, tmp_path):
    entries = {"ablated": {"model": "lr", "without": "ad"}, "full": {"model": "lr"}}
    options = {"overrides": ["split={method: random, fractions: [0.5, 0.1, 0.4]}"]}
    first, _ = run_compare(entries, seed_count=1, **options)
    prediction_paths = [Path(entry["runs"][0]["predictions"]) for entry in first["ranking"]]
    modification_times = [path.stat().st_mtime_ns for path in prediction_paths]

    result, raised = run_compare(entries, seed_count=2, **options)
    full, ablated = result["ranking"]
    assert (raised, full["name"], full["against"], ablated["against"]) == (None, "full", None, "full")
    assert [Path(entry["runs"][0]["predictions"]) for entry in result["ranking"]] == prediction_paths
    assert [path.stat().st_mtime_ns for path in prediction_paths] == modification_times
    assert compute_run_auc(full["runs"][0]) != compute_run_auc(full["runs"][1])
    means = [np.mean([compute_run_auc(run) for run in entry["runs"]]) for entry in (full, ablated)]
    assert full["test"]["auc"] == pytest.approx(means[0])
    assert ablated["difference"]["auc"]["value"] == pytest.approx(means[1] - means[0])
    assert ablated["difference"]["auc"]["high"] < 0 < ablated["difference"]["logloss"]["low"]
    assert f"{means[0]:.4f}" in Path(result["report"]).read_text("utf-8")
    with pytest.raises(UserError, match="no trained model"):
        get_latest_bundle(make_spec(), Store(str(tmp_path / "store")))


def test_kfold_tests_each_row_once_and_noise_lowers_auc(run_compare):
    entries = {"noisy": {"model": "lr", "noise": 10}, "clean": {"model": "lr"}}
    result, _ = run_compare(entries, seed_count=1, baseline="noisy", overrides=["split={method: kfold, folds: 3}"])
    clean, _ = result["ranking"]
    test_ids = [id_ for run in clean["runs"] for id_ in pq.read_table(run["predictions"])["id"].to_pylist()]
    assert sorted(test_ids) == list(range(4000))
    assert (clean["against"], clean["test"]["rows"]) == ("noisy", 4000)
    assert clean["difference"]["auc"]["low"] > 0


@pytest.mark.parametrize("valid_rows", [100, 10_000])
def test_ranking_follows_validation_rows_when_test_rows_disagree(run_compare, tmp_path, monkeypatch, valid_rows):
    rows, items = make_rows(2000, signals=["ad"])
    labels = rows["label"].to_numpy()
    rows = replace_columns(rows, label=np.where(np.arange(2000) < 1800, labels, 1 - labels))
    manifest = write_table(tmp_path / "inverted", rows, items)
    monkeypatch.setattr("jobs.workflows.comparison.load_or_build_features", lambda *_: manifest)
    entries = {"ablated": {"model": "lr", "without": "ad"}, "full": {"model": "lr"}}
    result, _ = run_compare(entries, seed_count=1, overrides=[f"train.valid_rows={valid_rows}"])
    full, ablated = result["ranking"]
    assert (full["name"], ablated["against"]) == ("full", "full")
    assert full["test"]["auc"] < ablated["test"]["auc"]
    scorer = load_bundle(full["runs"][0]["bundle"])
    valid = rows.filter(scorer.info.splits.valid.compute_mask(manifest, rows))
    assert full["valid"]["auc"] == pytest.approx(metrics.roc_auc_score(valid["label"], scorer.score(valid)), abs=1e-3)


def test_a_failing_entry_does_not_abort_the_others(run_compare):
    entries = {"typo": {"model": "lrr"}, "valid": {"model": "lr", "against": "typo"}}
    result, raised = run_compare(entries, seed_count=1)
    assert isinstance(raised, UserError)
    result, raised = run_compare({"crash": {"model": f"{__name__}:FailingModel"}} | entries, seed_count=1)
    assert isinstance(raised, SystemExit)
    assert [entry["name"] for entry in result["ranking"]] == ["valid"]
    assert result["failed"]["crash"] == "MemoryError: out of memory"
    assert "unknown model 'lrr'" in result["failed"]["typo"]
    assert "out of memory" in Path(result["report"]).read_text("utf-8")


def test_noise_is_seeded_scaled_and_limited_to_numeric_columns(tmp_path):
    manifest = make_table(tmp_path, 4000, days=1)
    copies = [write_noisy_table(manifest, 0.5, f"{tmp_path}/{name}") for name in "ab"]
    clean, noisy, noisy_again = (pq.read_table(table.files[0].path) for table in (manifest, *copies))
    numeric_columns = [column.name for column in manifest.columns if column.kind == "number"]
    assert noisy == noisy_again
    assert noisy.drop_columns(numeric_columns) == clean.drop_columns(numeric_columns)
    assert noisy["price"].is_null() == clean["price"].is_null()
    noise = noisy["ad_ctr"].to_numpy() - clean["ad_ctr"].to_numpy()
    assert noise.std() == pytest.approx(0.5 * 0.5 / 1.349, rel=0.05)
    assert estimate_robust_std(np.array([0, 0, 0, 0, 5, np.inf, np.nan])) == 2
