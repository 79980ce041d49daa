"""`clickmill demo`"""

from importlib.util import find_spec
from typing import Annotated

import typer

from ctr_models.common.progress import logger
from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, Engine, ModelName, Overrides
from jobs.commandline.output import print_result
from jobs.engines.selection import EngineName
lazy from jobs.samples.avito import write_avito
lazy from jobs.storage.store import Store
lazy from jobs.training.runs import validate_model_config
lazy from jobs.workflows.evaluation import run_pipeline
lazy from schemas.loading import load_spec

OutputDirectory = Annotated[
    str, typer.Option("--dir", metavar="DIR", help="The directory for the data, the store and the report.")
]
RowCount = Annotated[int, typer.Option("--rows", min=1_000, help="The number of rows to generate.")]
OptionalWorkerCount = Annotated[
    int | None, typer.Option(min=1, help="Default: two Horovod workers, or one without Horovod.")
]


def command(
    output_directory: OutputDirectory = "clickmill-demo",
    row_count: RowCount = 150_000,
    model: ModelName = None,
    workers: OptionalWorkerCount = None,
    _engine: Engine = EngineName.AUTO,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Generate Avito-format tables, and run the whole pipeline on them."""
    spec = load_spec("avito", overrides or (), model)

    if workers is None:
        workers = 2 if find_spec("horovod") else 1
        if workers == 1:
            logger.info("Horovod is not installed, so one worker trains. `clickmill build-horovod` adds it.")
    validate_model_config(spec, workers)
    sample = write_avito(f"{output_directory}/data", row_count)
    evaluation = run_pipeline(spec, f"{output_directory}/data", Store(f"{output_directory}/store"), workers)
    note = f"The data is generated. Its true probabilities reach an AUC of {sample.ceiling_auc:.4f}."
    result = evaluation.to_json() | {"workers": workers, "ceiling_auc": sample.ceiling_auc}
    print_result(result, f"{evaluation.to_text()}\n{note}", as_json)


if __name__ == "__main__":
    run_as_script(command)
