"""The `clickmill` entry point. Each command's module defines `command`, and imports heavy libraries lazily."""

from importlib import import_module

from jobs.commandline.app import create_app, run_app

_COMMAND_MODULES: list[str] = [
    "demo",
    "sample",
    "init",
    "run",
    "ingest",
    "retract",
    "features",
    "explain",
    "screen",
    "train",
    "evaluate",
    "compare",
    "tune",
    "score",
    "export",
    "arrived",
    "refresh",
    "status",
    "rollback",
    "promote",
    "rebind",
    "models",
    "schema",
    "build_horovod",
]


def main() -> None:
    app = create_app(help="Click-through-rate models from raw ad logs.", no_args_is_help=True)
    app.callback()(lambda: None)
    for name in _COMMAND_MODULES:
        app.command(name.replace("_", "-"))(import_module(f"jobs.{name}").command)
    run_app(app)


if __name__ == "__main__":
    main()
