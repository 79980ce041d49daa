"""`clickmill promote`"""

from dataclasses import asdict
from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, Overrides, SpecName, StorePath
from jobs.commandline.output import describe_champion, print_result
lazy from jobs.storage.store import Store
lazy from jobs.workflows.champions import run_promotion
lazy from schemas.loading import load_spec


def command(
    spec_name: SpecName,
    store_path: StorePath,
    bundle: Annotated[str, typer.Option("--bundle", metavar="DIR", help="A trained model in this store.")],
    force: Annotated[bool, typer.Option("--force", help="Skip the gate, and record the version as forced.")] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Make a trained model the champion, if it passes the gate."""
    spec = load_spec(spec_name, overrides or ())
    result = run_promotion(spec, Store(store_path), bundle, force)
    champion_text = describe_champion(result.champion)
    print_result(asdict(result), f"{result.reason}\n{champion_text}" if result.promoted else champion_text, as_json)
    result.raise_if_rejected()


if __name__ == "__main__":
    run_as_script(command)
