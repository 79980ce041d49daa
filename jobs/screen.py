"""`clickmill screen`"""

from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, Engine, OptionalData, Overrides, SpecName, StorePath
from jobs.commandline.output import print_result
from jobs.engines.selection import EngineName
lazy from jobs.analysis.screening.report import format_screening
lazy from jobs.storage.store import Store
lazy from jobs.workflows.screening import run_screening
lazy from schemas.loading import load_spec

SampleSize = Annotated[int, typer.Option(min=100, max=5_000_000, help="The maximum number of rows to sample.")]


def command(
    spec_name: SpecName,
    store_path: StorePath,
    data: OptionalData = None,
    rows: SampleSize = 200_000,
    _engine: Engine = EngineName.AUTO,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Compute feature statistics on a sample of the training and validation rows, and flag suspected leaks."""
    spec = load_spec(spec_name, overrides or ())
    screening = run_screening(spec, Store(store_path), data, rows)
    print_result(screening.model_dump(), f"{format_screening(screening)}\nReport: {screening.report}", as_json)


if __name__ == "__main__":
    run_as_script(command)
