"""`clickmill models`"""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson
from jobs.commandline.output import print_result
lazy from jobs.workflows.models import ModelDescription, describe_models


def _format_model(name: str, model: ModelDescription) -> str:
    lines = [f"{name}: {model.summary}"]
    for key, setting in model.settings.items():
        assignment = f"{key}: {json.dumps(setting.default, default=str)}"
        lines.append(f"  {assignment:<28} {setting.description}")
    return "\n".join(lines)


def command(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="One model's name or import path.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the models, with their settings and defaults. Change one with --set model.KEY=VALUE."""
    models = describe_models(name)
    text = "\n\n".join(_format_model(model_name, description) for model_name, description in models.items())
    print_result({"models": {model_name: asdict(model) for model_name, model in models.items()}}, text, as_json)


if __name__ == "__main__":
    run_as_script(command)
