"""`clickmill arrived`: a cheap test of whether a day's files exist. `refresh` validates that they are complete."""

from dataclasses import asdict
from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, DataDirectory, Overrides, RefreshDate, SpecName
from jobs.commandline.output import print_result
lazy from jobs.workflows.arrival import check_arrival
lazy from schemas.loading import load_spec

Marker = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="A file under --data that marks the day as complete, as in done/{day}/_SUCCESS."),
]


def command(
    spec_name: SpecName,
    data: DataDirectory,
    day: RefreshDate,
    marker: Marker = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Exit with 0 if a day's files have arrived, and with 1 if not yet."""
    spec = load_spec(spec_name, overrides or ())
    result = check_arrival(spec, data, day.date(), marker)
    print_result(asdict(result), result.reason or f"{day.date()} has arrived.", as_json)
    if not result.arrived:
        raise typer.Exit(1)


if __name__ == "__main__":
    run_as_script(command)
