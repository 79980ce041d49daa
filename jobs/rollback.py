"""`clickmill rollback`"""

from dataclasses import asdict
from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, Overrides, SpecName, StorePath
from jobs.commandline.output import describe_champion, print_result
lazy from jobs.storage.store import Store
lazy from jobs.workflows.champions import run_rollback
lazy from schemas.loading import load_spec


def command(
    spec_name: SpecName,
    store: StorePath,
    to: Annotated[int | None, typer.Option(min=1, metavar="VERSION", help="Default: the previous champion.")] = None,
    hold: Annotated[bool, typer.Option("--hold", help="Pin the champion: promote nothing until --release.")] = False,
    release: Annotated[bool, typer.Option("--release", help="Unpin the champion, without a rollback.")] = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Make an earlier model the champion again."""
    spec = load_spec(spec_name, overrides or ())
    result = run_rollback(spec, Store(store), to, hold, release)
    text = describe_champion(result.champion) + (" It is pinned by `rollback --hold`." if result.held else "")
    print_result(asdict(result), text, as_json)


if __name__ == "__main__":
    run_as_script(command)
