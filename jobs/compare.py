"""`clickmill compare`"""

from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, Engine, OptionalData, Overrides, SpecName, StorePath, WorkerCount
from jobs.commandline.output import print_result
from jobs.engines.selection import EngineName
from schemas.errors import UserError
lazy from jobs.analysis.comparison.report import format_comparison
lazy from jobs.storage.store import Store
lazy from jobs.workflows.comparison import run_comparison

Models = Annotated[list[str] | None, typer.Option("--model", metavar="NAME", help="A model to compare. Repeat it.")]
PresetName = Annotated[
    str | None, typer.Option("--preset", metavar="NAME", help="dcin, tafm, fdnn, or a YAML file of entries.")
]
Vary = Annotated[list[str] | None, typer.Option(metavar="KEY=[A,B]", help="Run every entry with each of these values.")]
SeedCount = Annotated[int, typer.Option("--seeds", min=1, help="The number of seeds for each entry.")]
Baseline = Annotated[str | None, typer.Option(metavar="ENTRY", help="The reference entry. Default: the best.")]


def command(
    spec_name: SpecName,
    store_path: StorePath,
    data: OptionalData = None,
    models: Models = None,
    preset_name: PresetName = None,
    vary: Vary = None,
    seed_count: SeedCount = 3,
    baseline: Baseline = None,
    workers: WorkerCount = 1,
    _engine: Engine = EngineName.AUTO,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Rank models and settings on validation rows, with paired test intervals. A second run resumes the first."""
    comparison = run_comparison(
        spec_name,
        Store(store_path),
        data,
        models=models or (),
        preset_name=preset_name,
        overrides=overrides or (),
        vary=vary or (),
        seed_count=seed_count,
        baseline=baseline,
        worker_count=workers,
    )
    if comparison.ranking:
        print_result(
            comparison.to_json(), f"{format_comparison(comparison)}\nReport: {comparison.report_path}", as_json
        )
    if comparison.failures:
        error = comparison.make_error()
        raise error if isinstance(error, UserError) else SystemExit(str(error))


if __name__ == "__main__":
    run_as_script(command)
