"""`clickmill refresh`. `spark-submit` can run this file."""

from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import (
    AsJson,
    DataDirectory,
    Engine,
    Hosts,
    ModelName,
    OnSpark,
    Overrides,
    RefreshDate,
    SpecName,
    StorePath,
    WorkerCount,
)
from jobs.commandline.output import describe_champion, print_result
from jobs.engines.selection import EngineName
from jobs.workflows.refresh import RefreshStepName, run_refresh
from schemas.errors import UserError
lazy from jobs.storage.store import Store
lazy from schemas.loading import load_spec


def command(
    spec_name: SpecName,
    data: DataDirectory,
    store: StorePath,
    day: RefreshDate,
    full: Annotated[bool, typer.Option("--full", help="Train from scratch, on a rolling window.")] = False,
    accept: Annotated[bool, typer.Option("--accept", help="Accept this day even if its checks fail.")] = False,
    only_step: Annotated[
        RefreshStepName | None, typer.Option("--step", help="Run only this step. Only `features` uses the engine.")
    ] = None,
    model: ModelName = None,
    workers: WorkerCount = 1,
    hosts: Hosts = None,
    on_spark: OnSpark = False,
    _engine: Engine = EngineName.AUTO,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Check a day, extend the features, train a challenger, and promote it unless it is worse."""
    spec = load_spec(spec_name, overrides or (), model)
    result = run_refresh(
        spec,
        data,
        Store(store),
        day.date(),
        full=full,
        accept=accept,
        only_step=only_step,
        worker_count=workers,
        hosts=hosts,
        on_spark=on_spark,
    )
    champion_text = describe_champion(result.champion)
    fields = {"promoted": result.promoted, "reason": result.reason, "champion": result.champion}
    print_result(fields, champion_text if result.has_failed else f"{result.reason}\n{champion_text}", as_json)
    if result.has_failed:
        raise UserError(result.reason)


if __name__ == "__main__":
    run_as_script(command)
