"""`clickmill sample`"""

from dataclasses import asdict
from typing import Annotated

import typer

from jobs.commandline.app import run_as_script
from jobs.commandline.options import AsJson
from jobs.commandline.output import print_result
from jobs.workflows.samples import SampleDataset, write_sample


def command(
    dataset: Annotated[SampleDataset, typer.Argument(help="The dataset whose format to write.")],
    output_directory: Annotated[str, typer.Argument(metavar="DIR", help="The directory or URL to write to.")],
    rows: Annotated[int, typer.Option(min=1, help="Rows in the main table.")] = 200_000,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same files.")] = 0,
    ctr: Annotated[
        float | None, typer.Option(help="The fraction of positive labels. Each dataset has a default.")
    ] = None,
    days: Annotated[int | None, typer.Option(help="The number of days in the log (avito, zhihu).")] = None,
    daily: Annotated[bool, typer.Option("--daily", help="Write one file a day for each log table (avito).")] = False,
    as_json: AsJson = False,
) -> None:
    """Generate files in a public dataset's format, with labels from a known model."""
    sample = write_sample(dataset, output_directory, rows=rows, seed=seed, ctr=ctr, days=days, daily=daily)
    oracle_auc = "undefined" if sample.ceiling_auc is None else f"{sample.ceiling_auc:.4f}"
    summary = (
        f"Wrote {sample.rows:,} rows to {sample.folder}: {sample.labelled_rows:,} labelled, CTR {sample.ctr:.4f}.\n"
        f"The AUC of the true probabilities, the upper bound for any model, is {oracle_auc}."
    )
    print_result(asdict(sample), summary, as_json)


if __name__ == "__main__":
    run_as_script(command)
