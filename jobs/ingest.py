"""`clickmill ingest`"""

from dataclasses import asdict

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson, DataDirectory, Engine, Overrides, SpecName, StorePath
from jobs.commandline.output import print_result
from jobs.engines.selection import EngineName
lazy from jobs.storage.store import Store
lazy from jobs.workflows.ingestion import run_ingestion
lazy from schemas.loading import load_spec


def command(
    spec_name: SpecName,
    data: DataDirectory,
    store: StorePath,
    _engine: Engine = EngineName.AUTO,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Read new and changed raw files into typed Delta tables."""
    spec = load_spec(spec_name, overrides or ())

    tables, lines = run_ingestion(spec, data, Store(store)), []
    for name, table in tables.items():
        lines.append(f"{name}: {table.kept:,} of {table.read:,} rows kept in {table.table}")
        lines += [f"  {count:,} rejected, in _set_aside/: {reason}" for reason, count in table.set_aside.items()]
    print_result({"tables": {name: asdict(table) for name, table in tables.items()}}, "\n".join(lines), as_json)


if __name__ == "__main__":
    run_as_script(command)
