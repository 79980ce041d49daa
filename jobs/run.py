"""`clickmill run`"""

from jobs.commandline.app import run_as_script
from jobs.commandline.options import (
    AsJson,
    DataDirectory,
    Engine,
    ModelName,
    Overrides,
    SpecName,
    StorePath,
    WorkerCount,
)
from jobs.commandline.output import print_result
from jobs.engines.selection import EngineName
lazy from jobs.storage.store import Store
lazy from jobs.workflows.evaluation import run_pipeline
lazy from schemas.loading import load_spec


def command(
    spec_name: SpecName,
    data: DataDirectory,
    store: StorePath,
    model: ModelName = None,
    workers: WorkerCount = 1,
    _engine: Engine = EngineName.AUTO,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Ingest, build features, train and evaluate."""
    spec = load_spec(spec_name, overrides or (), model)
    evaluation = run_pipeline(spec, data, Store(store), workers)
    print_result(evaluation.to_json(), evaluation.to_text(), as_json)


if __name__ == "__main__":
    run_as_script(command)
