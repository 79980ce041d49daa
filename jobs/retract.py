"""`clickmill retract`"""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, Engine, Overrides, SpecName, StorePath
from jobs.commandline.output import print_result
from jobs.engines.selection import EngineName
lazy from jobs.storage.store import Store
lazy from jobs.workflows.ingestion import run_retraction
lazy from schemas.loading import load_spec

TableName = Annotated[str, typer.Option("--table", metavar="NAME", help="An entry of the spec's `tables`.")]
FilePath = Annotated[str | None, typer.Option("--file", metavar="PATH", help="A raw file, relative to --data.")]
RetractedDay = Annotated[
    datetime | None, typer.Option("--day", formats=["%Y-%m-%d"], metavar="DATE", help="A day, in UTC.")
]
IgnoredData = Annotated[str | None, typer.Option("--data", metavar="DIR", help="Ignored: no raw file is read.")]


def command(
    spec_name: SpecName,
    store: StorePath,
    table: TableName,
    file: FilePath = None,
    day: RetractedDay = None,
    undo: Annotated[bool, typer.Option("--undo", help="Let the next ingest read those rows again.")] = False,
    _data: IgnoredData = None,
    _engine: Engine = EngineName.AUTO,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Remove a raw file's or a day's rows from an ingested table, and exclude that content from later ingests."""
    spec, date = load_spec(spec_name, overrides or ()), day.date() if day else None
    result = run_retraction(spec, Store(store), table, file, date, undo)
    text = (
        f"{date or file} is no longer retracted." if undo else f"Removed {result.removed:,} rows from table '{table}'."
    )
    print_result(asdict(result), f"{text} `features` or `refresh` updates the features.", as_json)


if __name__ == "__main__":
    run_as_script(command)
