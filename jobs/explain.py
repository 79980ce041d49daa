"""`clickmill explain`"""

from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, Overrides, SpecName, StorePath
from jobs.commandline.output import print_result
lazy from jobs.analysis.explanation.explainer import explain_impression
lazy from jobs.analysis.explanation.lookup import parse_key
lazy from jobs.storage.store import Store
lazy from schemas.loading import load_spec

Conditions = Annotated[list[str], typer.Argument(metavar="COLUMN=VALUE...", help="The impression's key.")]


def command(
    spec_name: SpecName,
    conditions: Conditions,
    store: StorePath,
    bundle: Annotated[str | None, typer.Option(metavar="DIR", help="Explain this bundle's score.")] = None,
    version: Annotated[int | None, typer.Option(min=1, metavar="N", help="Explain this registry version's.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Show one impression's features and score, and what each feature contributes."""
    spec = load_spec(spec_name, overrides or ())

    explanation = explain_impression(spec, Store(store), parse_key(spec, conditions), bundle, version)
    print_result(explanation.to_dict(), explanation.to_text(), as_json)


if __name__ == "__main__":
    run_as_script(command)
