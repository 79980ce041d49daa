"""`clickmill train`"""

from dataclasses import asdict
from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, Hosts, ModelName, OnSpark, Overrides, SpecName, StorePath, WorkerCount
from jobs.commandline.output import print_result
from schemas.errors import UserError
lazy from jobs.storage.store import Store
lazy from jobs.workflows.training import prepare_training, run_training
lazy from schemas.loading import load_spec

Prepare = Annotated[bool, typer.Option("--prepare", help="Only prepare the run, for your own horovodrun or torchrun.")]
WarmStart = Annotated[str | None, typer.Option("--warm-start", metavar="BUNDLE", help="The bundle to continue from.")]


def command(
    spec_name: SpecName,
    store_path: StorePath,
    model: ModelName = None,
    workers: WorkerCount = 1,
    hosts: Hosts = None,
    on_spark: OnSpark = False,
    prepare: Prepare = False,
    warm_start: WarmStart = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Train a model on the stored features."""
    spec = load_spec(spec_name, overrides or (), model)
    if sum([hosts is not None, on_spark, prepare]) > 1:
        raise UserError("Specify only one of --hosts, --on-spark and --prepare.")
    store = Store(store_path)
    if prepare:
        run_directory = prepare_training(spec, store, warm_start)
        print_result({"run": run_directory}, run_directory, as_json)
        return
    result = run_training(spec, store, workers, hosts, on_spark, warm_start)
    text = f"Trained {result.model} on {result.rows:,} rows in {result.seconds:.1f} s: {result.bundle}"
    print_result(asdict(result), text, as_json)


if __name__ == "__main__":
    run_as_script(command)
