"""`clickmill init`"""

from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
lazy from jobs.spec_inference.draft import infer_spec
lazy from jobs.spec_inference.roles import InferenceOptions


def _make_option(name: str, metavar: str, help_text: str) -> typer.models.OptionInfo:
    return typer.Option(name, metavar=metavar, help=help_text)


def command(
    data: Annotated[str, typer.Argument(metavar="DIR", help="The directory or URL of the raw files.")],
    label: Annotated[str | None, _make_option("--label", "COLUMN", "The label, or the list of clicked items.")] = None,
    table: Annotated[str | None, _make_option("--table", "NAME", "The table of impressions.")] = None,
    clicks: Annotated[str | None, _make_option("--clicks", "NAME", "A table of clicks, instead of a label.")] = None,
    time: Annotated[str | None, _make_option("--time", "COLUMN", "The impression time.")] = None,
    time_format: Annotated[str | None, _make_option("--time-format", "PATTERN", "Such as %d/%m/%Y or epoch_s.")] = None,
    user: Annotated[str | None, _make_option("--user", "COLUMN", "The user id.")] = None,
    item: Annotated[str | None, _make_option("--item", "COLUMN", "The item id.")] = None,
    page: Annotated[str | None, _make_option("--page", "COLUMN", "Groups the items shown together.")] = None,
    key: Annotated[list[str] | None, _make_option("--key", "COLUMN", "An impression key column. Repeatable.")] = None,
) -> None:
    """Print a spec inferred from samples of your files. The options override the inferred roles."""
    options = InferenceOptions(label, table, clicks, time, time_format, user, item, page, tuple(key or ()))
    print(infer_spec(data, options))


if __name__ == "__main__":
    run_as_script(command)
