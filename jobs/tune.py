"""`clickmill tune`"""

from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, Engine, ModelName, OptionalData, Overrides, SpecName, StorePath
from jobs.commandline.output import print_result
from jobs.engines.selection import EngineName
lazy from jobs.analysis.tuning.result import format_tuning_result
lazy from jobs.storage.store import Store
lazy from jobs.workflows.tuning import run_tuning
lazy from schemas.loading import load_spec

TrialCount = Annotated[int, typer.Option("--trials", min=1, help="The total number of trials, with finished ones.")]
Search = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=YAML", help="A list of choices, or {low: A, high: B, log: true}. Replaces the default."),
]


def command(
    spec_name: SpecName,
    store_path: StorePath,
    data: OptionalData = None,
    trial_count: TrialCount = 20,
    model: ModelName = None,
    search: Search = None,
    _engine: Engine = EngineName.AUTO,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Search for better settings on the validation rows, and print them as YAML. A second run resumes the first."""
    spec = load_spec(spec_name, overrides or (), model)
    result = run_tuning(spec, Store(store_path), data, trial_count, search or ())
    print_result(result.to_json(), format_tuning_result(result), as_json)


if __name__ == "__main__":
    run_as_script(command)
