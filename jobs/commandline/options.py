"""Typer options and arguments that several commands share."""

from datetime import datetime
from typing import Annotated

import typer

from jobs.engines.selection import EngineName, use_engine


def _select_engine(context: typer.Context, name: EngineName) -> EngineName:
    context.with_resource(use_engine(name))
    return name


Engine = Annotated[
    EngineName,
    typer.Option(
        "--engine",
        callback=_select_engine,
        help="`auto` is `embedded`, except under spark-submit or for an expression that needs Spark.",
    ),
]
RefreshDate = Annotated[
    datetime, typer.Option("--date", formats=["%Y-%m-%d"], metavar="DATE", help="The completed day to process.")
]

Hosts = Annotated[
    str | None, typer.Option("--hosts", metavar="HOST:N,...", help="Start N workers on each host, with horovodrun.")
]
OnSpark = Annotated[bool, typer.Option("--on-spark", help="Start the workers on Spark's executors.")]

SpecName = Annotated[str, typer.Argument(metavar="SPEC", help="A built-in spec's name, or a YAML file.")]
DataDirectory = Annotated[str, typer.Option("--data", metavar="DIR", help="The directory or URL of the raw files.")]
OptionalData = Annotated[
    str | None, typer.Option("--data", metavar="DIR", help="Raw files from which to build the features first.")
]
StorePath = Annotated[str, typer.Option("--store", metavar="DIR", help="The directory or URL for tables and models.")]
ModelName = Annotated[str | None, typer.Option("--model", metavar="NAME", help="Override the spec's model.")]
WorkerCount = Annotated[int, typer.Option("--workers", min=1, help="The number of Horovod workers.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=YAML", help="Replace the value of a dotted spec key.")
]
Through = Annotated[
    datetime | None, typer.Option("--through", formats=["%Y-%m-%d"], metavar="DATE", help="The last day to build.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
