import json
from pathlib import Path

from ctr_models.models import ALL_MODEL_NAMES
from jobs.models import command


def test_every_model_and_setting_is_described_and_in_the_manual(capsys):
    command(as_json=True)
    models = json.loads(capsys.readouterr().out)["models"]
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert list(models) == ALL_MODEL_NAMES
    assert models["deepfm"]["settings"]["hidden"]["default"] == [512, 256]
    for name, model in models.items():
        assert model["summary"]
        assert f"`{name}`" in manual
        for key, setting in model["settings"].items():
            assert setting["description"], (name, key)
            assert f"`{key}`" in manual


def test_single_model_is_printed_as_text(capsys):
    command("mlr")
    heading, setting = capsys.readouterr().out.splitlines()
    assert heading.startswith("mlr: A piecewise-linear")
    assert setting.startswith("  regions: 12 ")
