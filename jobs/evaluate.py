"""`clickmill evaluate`"""

from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, Overrides, SpecName, StorePath
from jobs.commandline.output import print_result
lazy from ctr_models.common.memory import reuse_freed_memory
lazy from jobs.storage.store import Store
lazy from jobs.workflows.evaluation import run_evaluation
lazy from schemas.loading import load_spec

Bundle = Annotated[str | None, typer.Option(metavar="DIR", help="A bundle directory. Default: the last one trained.")]
SliceColumns = Annotated[
    list[str] | None, typer.Option(metavar="COLUMN", help="Also report metrics by a key, a kept column or a feature.")
]
Threshold = Annotated[float, typer.Option(min=0, max=1, help="The minimum score that counts as a predicted click.")]


def command(
    spec_name: SpecName,
    store_path: StorePath,
    bundle: Bundle = None,
    by: SliceColumns = None,
    threshold: Threshold = 0.5,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate a trained model on its test rows, and write its predictions and a report."""
    spec = load_spec(spec_name, overrides or ())

    reuse_freed_memory()
    evaluation = run_evaluation(spec, Store(store_path), bundle, by or (), threshold)
    print_result(evaluation.to_json(), evaluation.to_text(), as_json)


if __name__ == "__main__":
    run_as_script(command)
