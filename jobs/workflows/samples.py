"""The workflow of `sample`."""

from enum import StrEnum
from importlib import import_module
from inspect import signature
from os import PathLike

from schemas.errors import UserError, format_suggestion
lazy from jobs.samples.generation import SampleSummary


class SampleDataset(StrEnum):
    AVITO = "avito"
    CRITEO = "criteo"
    ZHIHU = "zhihu"


def write_sample(
    dataset: str,
    output_directory: str | PathLike[str],
    *,
    rows: int = 200_000,
    seed: int = 0,
    ctr: float | None = None,
    days: int | None = None,
    daily: bool = False,
) -> SampleSummary:
    """Generate files in the format of `dataset`, with labels from a known model.

    Args:
        dataset: avito, criteo or zhihu.
        rows: The number of rows in the main table.
        ctr: The fraction of positive labels. Each dataset has a default.
        days: The number of days in the log (avito, zhihu).
        daily: Write one file a day for each log table (avito).
    """
    if dataset not in SampleDataset:
        raise UserError(f"There is no sample dataset '{dataset}'. {format_suggestion(dataset, SampleDataset)}")
    write_dataset = getattr(import_module(f"jobs.samples.{dataset}"), f"write_{dataset}")
    optional = {"ctr": ctr, "days": days, "daily": daily or None}
    options = {name: value for name, value in optional.items() if value is not None}
    if unsupported := sorted(options.keys() - signature(write_dataset).parameters.keys()):
        raise UserError(f"--{unsupported[0]} does not apply to {dataset}. Omit it.")
    return write_dataset(output_directory, rows, seed, **options)
