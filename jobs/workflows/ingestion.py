"""The workflows of `ingest` and `retract`."""

from dataclasses import dataclass
from datetime import date

from jobs.ingestion.pipeline import ingest_tables, retract_rows
from jobs.storage.store import Store
from schemas.errors import UserError
from schemas.spec import Spec
from schemas.timing import format_timestamp


@dataclass(frozen=True)
class IngestedTable:
    """The latest version of an ingested table. The field names are the `--json` keys."""

    table: str  # The Delta table's location.
    version: int
    read: int  # The number of input rows, rejected ones included.
    kept: int
    set_aside: dict[str, int]  # The number of rejected rows, by reason.
    set_aside_files: list[str]
    watermark: str | None


@dataclass(frozen=True)
class RetractionResult:
    """The field names are the `--json` keys."""

    table: str
    removed: int  # A row count.


def run_ingestion(spec: Spec, data: str, store: Store) -> dict[str, IngestedTable]:
    """Ingest the new and changed raw files, and return every table by name."""
    return {
        name: IngestedTable(
            table=table.path,
            version=table.version,
            read=table.input_row_count,
            kept=table.row_count,
            set_aside=table.rejected_counts,
            set_aside_files=table.rejected_row_files,
            watermark=None if table.record.watermark is None else format_timestamp(table.record.watermark),
        )
        for name, table in ingest_tables(spec, data, store).items()
    }


def run_retraction(
    spec: Spec, store: Store, table: str, file: str | None, day: date | None, undo: bool
) -> RetractionResult:
    target = day or file
    if target is None or (day and file):
        raise UserError("Specify either --file or --day.")
    return RetractionResult(table, retract_rows(spec, store, table, target, undo))
