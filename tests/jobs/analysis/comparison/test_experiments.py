import pytest

from jobs.analysis.comparison.experiments import build_experiments, list_preset_names, load_preset
from jobs.training.runs import validate_model_config
from schemas.errors import UserError

SPECS_BY_PRESET = {"dcin": "avito", "fdnn": "criteo", "tafm": "zhihu"}


@pytest.mark.parametrize("preset", list_preset_names())
def test_every_preset_entry_is_distinct_and_valid_for_its_model(preset):
    experiments = build_experiments(SPECS_BY_PRESET[preset], load_preset(preset))
    assert len({(str(experiment.spec.to_dict()), experiment.noise) for experiment in experiments}) == len(experiments)
    for experiment in experiments:
        validate_model_config(experiment.spec)


def test_only_tafm_reads_the_title():
    experiments = build_experiments("zhihu", load_preset("tafm"))
    models = [experiment.spec.model for experiment in experiments]
    assert {(model.name == "tafm", len(model.features)) for model in models} == {(True, 24), (False, 23)}


def test_command_line_overrides_take_precedence_over_the_preset(tmp_path):
    (tmp_path / "preset.yaml").write_text(
        "set: {train: {epochs: 7, patience: 7, l2: 7}}\nbaseline: a\n"
        "entries: {a: {model: fm, set: {train.patience: 8, train.l2: 8}}}"
    )
    preset = load_preset(str(tmp_path / "preset.yaml"), ["deepfm"])
    experiments = build_experiments("criteo", preset, ["train.l2=1e-5", "model.size=1"], ["model.size=[2, 4]"])
    assert [(experiment.name, experiment.baseline) for experiment in experiments[2:]] == [
        ("deepfm model.size=4", "a model.size=4"),
        ("a model.size=4", "a model.size=4"),
    ]
    spec = experiments[3].spec
    assert (spec.train.epochs, spec.train.patience, spec.train.l2) == (7, 8, 1e-5)
    assert spec.model.hyperparameters == {"size": 4}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": ["model.size=8"]}, "a key and a list"),
        ({"vary": ["history.refresh=[10rows, 20rows]"]}, "different tables or splits"),
        ({"baseline": "fn"}, "Choose from: fm, lr"),
    ],
)
def test_invalid_vary_and_baseline_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        build_experiments("criteo", load_preset(None, ["fm", "lr"]), **options)
