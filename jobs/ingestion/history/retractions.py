"""The files and days that `clickmill retract` has removed. Retractions apply to every definition of a table."""

from collections.abc import Collection, Sequence
from datetime import date

from pydantic import BaseModel

from ctr_models.common import files
from ctr_models.common.records import load_record_or_default, save_record
from jobs.ingestion.records import SourceFileRecord, SourceIdentity, TableSnapshot, summarize_days
from jobs.ingestion.table_plans import TablePlan
from jobs.storage.store import Store
from schemas.base import VersionedRecord
from schemas.errors import UserError, format_suggestion
from schemas.timing import to_epoch_day


class Retraction(BaseModel):
    source: SourceIdentity
    """Of a `SourceFileRecord`, only the fields of `SourceIdentity` are saved."""
    day: int | None = None
    """None if the entire file is retracted."""


class RetractionLog(VersionedRecord):
    entries: list[Retraction] = []


class TableRetractions:
    """The retractions of one table name, loaded from `store`."""

    def __init__(self, store: Store, table_plan: TablePlan) -> None:
        self._location = f"{store.root}/retractions/{table_plan.name}.json"
        self._compare_names = table_plan.depends_on_file_name
        self.entries = load_record_or_default(RetractionLog, self._location).entries

    def save(self) -> None:
        save_record(self._location, RetractionLog(entries=self.entries))

    def is_file_retracted(self, source: SourceFileRecord) -> bool:
        return None in self._find_retracted_days(source)

    def clear_undone_marks(self, source: SourceFileRecord) -> bool:
        """Remove from `source` the marks of retractions that were undone. Returns whether it must be read again."""
        days = {entry.day for entry in self.entries}
        previous_marks = source.is_retracted, len(source.retracted_days)
        source.is_retracted &= self.is_file_retracted(source)
        source.retracted_days = {day: digest for day, digest in source.retracted_days.items() if day in days}
        return previous_marks != (source.is_retracted, len(source.retracted_days))

    def mark_retracted_sources(self, sources: Collection[SourceFileRecord]) -> dict[str, set[int]]:
        """Mark the retractions in `sources`, and drop the rows of the files that are retracted entirely.

        A day that is delivered again with the same rows, as in a cumulative export, stays retracted.

        Returns:
            The retracted days that the caller must still drop, by source id.
        """
        if not self.entries:
            return {}
        days_to_drop = {}
        retracted_digests = {day_and_digest for source in sources for day_and_digest in source.retracted_days.items()}
        for source in sources:
            days = self._find_retracted_days(source) | source.retracted_days.keys()
            if None in days:
                source.is_retracted = True
                source.drop_all_rows()
            digests = {
                day: summary.digest
                for day, summary in summarize_days([source]).items()
                if day in days or (day, summary.digest) in retracted_digests
            }
            if digests:
                source.retracted_days = source.retracted_days | digests
                days_to_drop[source.id] = set(digests)
        return days_to_drop

    def _find_retracted_days(self, source: SourceFileRecord) -> set[int | None]:
        return {entry.day for entry in self.entries if entry.source.is_same_source(source, self._compare_names)}


def make_day_retractions(table_name: str, snapshots: Sequence[TableSnapshot], target_date: date) -> list[Retraction]:
    """Return a retraction for each source in `snapshots` that has or had rows on `target_date`.

    Raises:
        UserError: If there is no such source.
    """
    day = to_epoch_day(target_date)
    retractions = [
        Retraction(source=source, day=day)
        for snapshot in snapshots
        for source in snapshot.record.sources.values()
        if day in source.retracted_days or day in source.stored_days
    ]
    if not retractions:
        raise UserError(f"Table '{table_name}' has no rows on {target_date}.")
    return retractions


def make_file_retractions(
    table_name: str, snapshots: Sequence[TableSnapshot], path: str, data_directory: str
) -> list[Retraction]:
    """Return a retraction for each source in `snapshots` that was delivered at `path` or has a copy there.

    `path` is relative to `data_directory` or to the working directory.

    Raises:
        UserError: If there is no such source.
    """
    sources = [source for snapshot in snapshots for source in snapshot.record.sources.values()]
    listing = {name: listed_file for snapshot in snapshots for name, listed_file in snapshot.record.listing.items()}
    names = {path.removeprefix("./"), files.normalize_location(path).removeprefix(f"{data_directory}/")}
    names = {name.removesuffix(".gz") for name in names}
    listed_ids = {listing[name].source_id for name in names & listing.keys()}
    matches = [source for source in sources if source.name in names or source.id in listed_ids]
    if not matches:
        known_names = sorted({source.name for source in sources})[-20:]
        raise UserError(f"Table '{table_name}' has ingested no file {path}. {format_suggestion(path, known_names)}")
    return [Retraction(source=source) for source in matches]
