import pyarrow.parquet as pq
import pytest
import yaml
from sklearn.metrics import log_loss

from ctr_models.bundle import read_bundle_info
from ctr_models.common import files
from ctr_models.metrics.intervals import ConfidenceInterval
from jobs.analysis.tuning import study
from jobs.analysis.tuning.records import StudyRecord, TrialRecord
from jobs.analysis.tuning.result import summarize_study
from jobs.storage.store import Store
from jobs.training.runs import train_model
from jobs.workflows.tuning import run_tuning
from schemas.errors import UserError
from tests.commands import run_clickmill
from tests.jobs.storage.conftest import s3  # noqa: F401
from tests.tables import make_rows, make_spec, write_table

SECTIONS = {
    "split": {"valid_from": "2015-05-07", "test_from": "2015-05-08"},
    "model": {"name": "lr", "features": ["ad", "price"]},
    "train": {"epochs": 2, "batch_size": 256},
}
RATE_RANGE = "train.embedding_learning_rate={low: 0.001, high: 0.5, log: true}"


@pytest.fixture
def table(tmp_path, monkeypatch):
    """A table whose test day is unreadable."""
    manifest = write_table(tmp_path / "table", *make_rows(2000, signals=["ad", "price"]))
    files.write_bytes(manifest.files[-1].path, b"test rows")
    monkeypatch.setattr("jobs.workflows.tuning.load_or_build_features", lambda *_: manifest)
    return manifest


def tune_model(store, trial_count, search=(RATE_RANGE,), **sections):
    return run_tuning(make_spec(**SECTIONS | sections), Store(str(store)), None, trial_count, search)


def list_outcomes(result):
    return [trial.model_dump(exclude={"seconds"}) for trial in result.trials]


def train_settings(settings, table, store):
    spec = make_spec(**SECTIONS | settings)
    splits = study.make_splits(table, spec.split, allow_empty=True)
    return read_bundle_info(train_model(spec, Store(str(store)), table, splits=splits)).best_validation


def test_printed_yaml_reproduces_the_best_trial_and_no_bundle_remains(table, tmp_path):
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(make_spec(**SECTIONS).to_dict()))
    arguments = ["tune", str(tmp_path / "spec.yaml"), f"--store={tmp_path}/store", "--trials=8", "--search", RATE_RANGE]
    text, result = run_clickmill(*arguments).text, run_clickmill(*arguments, "--json").json
    best, current = result["best"], result["current"]
    assert {trial["state"] for trial in result["trials"]} == {"complete", "pruned"}
    assert result["significant"]
    assert "beyond noise" in text
    names = [f"predictions-{trial['number']}.parquet" for trial in (best, current)]
    assert files.list_files(result["study"]).keys() == {"study.json", *names}
    assert not (tmp_path / "store/models").exists()
    predictions = [pq.read_table(f"{result['study']}/{name}") for name in names]
    best_loss, current_loss = (log_loss(rows["label"], rows["score"]) for rows in predictions)
    assert result["difference"]["value"] == pytest.approx(best_loss - current_loss)
    for settings, trial in [(yaml.safe_load(text[text.index("# Trial") :]), best), ({}, current)]:
        assert train_settings(settings, table, tmp_path / "other").valid_logloss == trial["logloss"]


def test_interrupted_study_on_s3_equals_an_uninterrupted_one(table, tmp_path, s3, monkeypatch):  # noqa: F811
    settings = {"model": {"name": "lr-owlqn", "features": "ad"}, "train": {}, "search": ()}
    expected = tune_model(tmp_path / "store", 3, **settings)
    tune_model(s3.url, 1, **settings)
    with monkeypatch.context() as patch:
        patch.setattr(study, "save_record", lambda *_: pytest.fail("interrupted"))
        with pytest.raises(pytest.fail.Exception):
            tune_model(s3.url, 3, **settings)
    assert list_outcomes(tune_model(s3.url, 3, **settings)) == list_outcomes(expected)


def test_changed_spec_space_or_table_starts_a_new_study(table, tmp_path, monkeypatch):
    studies = [tune_model(tmp_path, 1), tune_model(tmp_path, 1, ()), tune_model(tmp_path, 1, train={"epochs": 1})]
    monkeypatch.setattr(
        "jobs.workflows.tuning.load_or_build_features", lambda *_: table.model_copy(update={"version": 1})
    )
    assert len({result.study for result in [*studies, tune_model(tmp_path, 1)]}) == 4


def test_blend_trials_train_one_member_and_prune_trees(table, tmp_path):
    model = {"features": ["ad", "price"], "members": [{"name": "gbdt", "trees": 100, "shrinkage": 0.1}, "lr"]}
    search = ["model.l2={low: 1.0, high: 100000.0, log: true}", "model.members.2." + RATE_RANGE]
    train = SECTIONS["train"] | {"embedding_learning_rate": 0.001}
    tune_model(tmp_path / "store", 2, search, model=model, train=train)
    result = tune_model(tmp_path / "store", 12, search, model=model, train=train)
    assert [trial.member for trial in result.trials[:4]] == [None, 1, 2, 1]
    assert any(trial.state == "pruned" and trial.member == 1 for trial in result.trials)
    assert result.best.logloss < result.current.logloss
    assert train_settings(yaml.safe_load(result.yaml), table, tmp_path).valid_logloss == result.best.logloss


def test_diverged_trials_do_not_end_the_study(table, tmp_path):
    sections = {"model": {"name": "fm", "size": 2}, "train": SECTIONS["train"] | {"embedding_learning_rate": 1e30}}
    search = ["train.embedding_learning_rate=[1.0e+29, 0.1]"]
    with pytest.raises(UserError, match="All 1 trials failed"):
        tune_model(tmp_path, 1, search, **sections)
    result = tune_model(tmp_path, 4, search, **sections)
    assert sorted(trial.state for trial in result.trials[:3]) == ["complete", "failed", "failed"]
    assert (result.best.parameters, result.difference) == ({"train.embedding_learning_rate": 0.1}, None)


def test_split_without_validation_rows_is_rejected(table, tmp_path):
    with pytest.raises(UserError, match="validation split has 0 rows"):
        tune_model(tmp_path, 2, split={"valid_from": "2015-05-07", "test_from": "2015-05-07"})


@pytest.mark.parametrize(("trial_count", "expected_high"), [(2, -0.54), (11, 0.307)])
def test_interval_widens_with_the_number_of_trials(trial_count, expected_high):
    record = StudyRecord(trials=[TrialRecord(number=number, settings={}, logloss=1) for number in range(trial_count)])
    result = summarize_study(record, "", ConfidenceInterval(value=-2.5, low=-4.46, high=-0.54))
    assert result.difference.high == pytest.approx(expected_high, abs=1e-3)  # The normal quantile of 0.9975 is 2.807.
    assert result.significant == (expected_high < 0)
