"""`clickmill features`. `spark-submit` can run this file."""

from dataclasses import asdict
from datetime import datetime
from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, DataDirectory, Engine, Overrides, SpecName, StorePath, Through
from jobs.commandline.output import print_result
from jobs.engines.selection import EngineName
lazy from jobs.storage.store import Store
lazy from jobs.workflows.features import run_feature_build
lazy from schemas.loading import load_spec

RebuildFrom = Annotated[
    datetime | None,
    typer.Option(formats=["%Y-%m-%d"], metavar="DATE", help="Rebuild from this day, with the latest joined tables."),
]


def command(
    spec_name: SpecName,
    data: DataDirectory,
    store: StorePath,
    through: Through = None,
    rebuild_from: RebuildFrom = None,
    _engine: Engine = EngineName.AUTO,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Ingest what is new and build the missing days of the feature table."""
    spec = load_spec(spec_name, overrides or ())

    dates = (timestamp.date() if timestamp else None for timestamp in (through, rebuild_from))
    result = run_feature_build(spec, data, Store(store), *dates)
    lines = [
        f"{result.table}, version {result.version}",
        *(f"{row_count:>14,}  {name}" for name, row_count in result.counts.items()),
    ]
    print_result(asdict(result), "\n".join(lines), as_json)


if __name__ == "__main__":
    run_as_script(command)
