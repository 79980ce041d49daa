"""`clickmill rebind`"""

from typing import Annotated, Any

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, Overrides, SpecName, StorePath
from jobs.commandline.output import describe_champion, print_result
lazy from jobs.storage.store import Store
lazy from jobs.workflows.rebinding import run_rebind
lazy from schemas.loading import load_spec

RebindRegistry = Annotated[
    bool, typer.Option("--registry", help="Use the registry in MLFLOW_TRACKING_URI or, if unset, the store's own.")
]
NewData = Annotated[str | None, typer.Option("--data", metavar="DIR", help="The new location of the raw files.")]


def command(
    spec_name: SpecName,
    store_path: StorePath,
    data: NewData = None,
    registry: RebindRegistry = False,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Bind a store to raw files that have moved, or to a registry that has moved or was lost."""
    spec = load_spec(spec_name, overrides or ())
    result = run_rebind(spec, Store(store_path), data, registry)
    fields: dict[str, Any] = {}
    lines = []
    if result.data:
        fields["data"] = result.data
        lines.append(f"The raw files of '{spec.name}' are in {result.data}.")
    if registry:
        fields |= {"registry": result.registry, "champion": result.champion}
        lines += [f"The registry of '{spec.name}' is {result.registry}.", describe_champion(result.champion)]
        lines += [f"Bundle: {result.bundle}"] if result.bundle else []
    print_result(fields, "\n".join(lines), as_json)


if __name__ == "__main__":
    run_as_script(command)
