"""`clickmill score`. `spark-submit` can run this file."""

from contextlib import nullcontext
from dataclasses import asdict
from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, DataDirectory, Engine, Overrides, SpecName, StorePath
from jobs.commandline.output import print_result
from jobs.engines.selection import EngineName, prefers_spark
lazy from ctr_models.inference.scoring_worker import ScoringWorker
lazy from jobs.scoring.batch_scoring import score_file
lazy from jobs.storage.store import Store
lazy from schemas.loading import load_spec


def command(
    spec_name: SpecName,
    data: DataDirectory,
    store: StorePath,
    input_path: Annotated[
        str, typer.Option("--input", metavar="FILE", help="Whole pages, in the main table's format.")
    ],
    output: Annotated[str, typer.Option(metavar="PATH", help="The Parquet or .csv file to write.")],
    submission: Annotated[bool, typer.Option("--submission", help="Write the spec's submission form.")] = False,
    allow_stale: Annotated[
        bool, typer.Option("--allow-stale", help="Score even if the feature history is stale.")
    ] = False,
    bundle: Annotated[str | None, typer.Option(metavar="DIR", help="Score with this bundle instead.")] = None,
    version: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Score with this registry version instead.")
    ] = None,
    _engine: Engine = EngineName.AUTO,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Score unlabelled rows with the champion or, if there is none, the last trained model."""
    # The worker starts first, because importing torch takes longer than everything else on a small input.
    with nullcontext() if prefers_spark() else ScoringWorker() as worker:
        spec = load_spec(spec_name, overrides or ())
        result = score_file(
            spec,
            data,
            Store(store),
            input_path,
            output,
            submission,
            allow_stale,
            worker,
            bundle=bundle,
            version=version,
        )
    model = f"version {result.version}" if result.version else result.bundle
    print_result(asdict(result), f"Scored {result.rows:,} rows with {model}: {result.output}", as_json)


if __name__ == "__main__":
    run_as_script(command)
