"""`clickmill export`. `spark-submit` can run this file."""

from typing import Annotated

import typer
lazy from pydantic import TypeAdapter

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, Engine, Overrides, SpecName, StorePath
from jobs.commandline.output import print_result
from jobs.engines.selection import EngineName
lazy from jobs.serving.exporter import ExportResult, export_model
lazy from jobs.storage.store import Store
lazy from schemas.loading import load_spec


def command(
    spec_name: SpecName,
    store: StorePath,
    output: Annotated[str, typer.Option(metavar="DIR", help="The directory or URL to write or replace.")],
    data: Annotated[str | None, typer.Option(metavar="DIR", help="Ingest the new raw files here first.")] = None,
    bundle: Annotated[str | None, typer.Option(metavar="DIR", help="Export this bundle.")] = None,
    version: Annotated[int | None, typer.Option(metavar="N", help="Export this registered version.")] = None,
    _engine: Engine = EngineName.AUTO,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Export the champion or, if there is none, the last trained model, for `clickmill.Ranker`."""
    spec = load_spec(spec_name, overrides or ())
    result = export_model(spec, Store(store), output, bundle, version, data)
    print_result(TypeAdapter(ExportResult).dump_python(result, mode="json"), _format_result(result), as_json)


def _format_result(result: ExportResult) -> str:
    model = f"version {result.version}" if result.version else result.bundle
    lines = [f"Exported {model} to {result.output}."]
    lines.append(f"The Ranker's features equal the batch job's on {result.checked_rows:,} sample rows.")
    if result.valid_until:
        lines.append(f"Its history serves requests until {result.valid_until:%Y-%m-%d %H:%M:%S} UTC.")
    names_by_title: dict[str, list[str]] = {}
    for column in result.input_columns:
        title = (
            f"Required for a page that is not in '{column.table}'" if column.table == result.time_table else "Optional"
        )
        names_by_title.setdefault("Required" if column.is_required else title, []).append(column.name)
    lines += [f"{title}: {', '.join(names)}" for title, names in names_by_title.items()]
    if not result.slate_dependencies:
        return "\n".join([*lines, "No input needs a chosen slate: a score does not depend on the other candidates."])
    lines.append("These inputs need a chosen slate, so a request's candidates must be the page as it will be shown:")
    lines += [f"  {name} {reason}" for name, reason in result.slate_dependencies.items()]
    lines.append(
        "To rank a larger set, give the position `serve_as`, and omit the others from model.features or model.contexts."
    )
    return "\n".join(lines)


if __name__ == "__main__":
    run_as_script(command)
