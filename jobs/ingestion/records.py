"""The record of each version of an ingested table: its source files, and their stored and rejected rows.

The fields of the pydantic models are stored in `_records/` and cannot be renamed. In them, `set_aside` means rejected.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from pydantic import BaseModel

from jobs.storage.delta import TableRecord
from schemas.tables import TableConfig
from schemas.timing import MICROSECONDS_PER_DAY

# Rejection reasons. The values are stored.
UNREADABLE = "unreadable"
NO_TIME = "no time"
DUPLICATE = "duplicate"
EMPTY_LIST = "empty list"
BROKEN_FILE = "broken file"
FUTURE_DATE = "future date"
STRAY_DATE = "stray date"

# Null unless a row is rejected: the reason, an explanation, and the row's text.
REJECTION_COLUMNS = ("_reason", "_detail", "_text")
# The subdirectory of a table for the files of rejected rows.
REJECTED_ROWS_DIRECTORY = "_set_aside"

# The `_at` of a row whose time or `valid_from` is null: the start of the year 1.
MIN_TIME = -719_162 * MICROSECONDS_PER_DAY


class IngestedFile(BaseModel):
    """A Parquet file of the table. It contains rows of one source file."""

    path: str
    """Relative to the table."""
    size: int
    rows: int
    day: int | None = None
    """None if the table is not partitioned."""


class PartialDaySummary(BaseModel):
    """Summary of the rows of one day that were written together. `summarize_days` merges these."""

    day: int
    rows: int
    hash_sum: int
    """The sum of the rows' hashes, modulo 2**64."""
    first: int
    """The minimum `_at`."""
    last: int
    """The maximum `_at`."""


class SourceRows(BaseModel):
    """The stored and rejected rows of one raw file, or of a range of it."""

    files: list[IngestedFile] = []
    days: list[PartialDaySummary] = []
    set_aside: dict[str, int] = {}
    """The number of rejected rows, by reason."""
    set_aside_files: list[str] = []
    """The Parquet files of the rejected rows, relative to the table."""
    examples: dict[str, str] = {}
    """The detail and the text of one rejected row, by reason."""
    key_spans: list[tuple[int, int] | tuple[str, str] | None] = []
    """For each written chunk, the minimum and maximum of the first key column, or None if a key repeats in it."""

    @property
    def row_count(self) -> int:
        """The number of stored rows."""
        return sum(file.rows for file in self.files)

    @property
    def stored_days(self) -> set[int]:
        return {summary.day for summary in self.days}

    def merge(self, other: SourceRows) -> None:
        self.files = self.files + other.files
        self.days = self.days + other.days
        self.set_aside = dict(Counter(self.set_aside) + Counter(other.set_aside))
        self.set_aside_files = self.set_aside_files + other.set_aside_files
        self.examples = other.examples | self.examples
        self.key_spans = self.key_spans + other.key_spans

    def drop_rows(self, days: Collection[int] | None = None) -> None:
        """Drop the stored rows of `days`, or of all days. Only a partitioned table can drop individual days."""
        self.files = [file for file in self.files if days is not None and file.day not in days]
        self.days = [summary for summary in self.days if days is not None and summary.day not in days]
        self.key_spans = self.key_spans if self.files else []

    def drop_rejected_rows(self) -> None:
        self.set_aside, self.set_aside_files, self.examples = {}, [], {}

    def drop_all_rows(self) -> None:
        self.drop_rows()
        self.drop_rejected_rows()


class SourceIdentity(BaseModel):
    """Identifies a source, which is one content of a raw file, independently of its path."""

    id: str
    """Unique in a table. It starts with the checksum or, if record format 1 ingested the file, is `name@stamp`."""
    name: str
    """The path under `--data`. It is updated when the file is renamed."""
    checksum: str | None = None
    """None for a file that record format 1 ingested, until it is listed again."""

    def is_same_source(self, other: SourceIdentity, compare_names: bool) -> bool:
        """Compare ids and checksums. Set `compare_names` if the table's rows depend on the file name."""
        has_same_content = self.checksum is not None and self.checksum == other.checksum
        return self.id == other.id or (has_same_content and (self.name == other.name or not compare_names))


class SourceFileRecord(SourceIdentity, SourceRows):
    """An ingested source. It stays in the record after its rows are removed, so that a copy is not ingested again."""

    in_delta: bool = False
    """Whether the raw file is a data file of a Delta table."""
    first_row: int = 0
    end_row: int = 0
    """`[first_row, end_row)` is the source's range of `_row`, if the table has row numbers."""
    was_renamed: bool = False
    was_replaced: bool = False
    """Whether a later delivery has replaced any of its rows."""
    replaced_days: list[int] = []
    is_retracted: bool = False
    retracted_days: dict[int, str] = {}
    """The digest that its rows had on each retracted day."""


class ListedFile(BaseModel):
    stamp: str
    """The `RawFile.fingerprint` at the time of the listing."""
    source_id: str


class IngestionRecord(TableRecord):
    FORMAT_VERSION: ClassVar[int] = 2

    spark_schema: str
    sources: dict[str, SourceFileRecord]
    """By source id."""
    listing: dict[str, ListedFile] = {}
    """The raw files that existed when this version was written, by name."""
    sequence: int = 0
    """Orders the versions of all definitions of the table."""
    settings: TableConfig | None = None
    """None if this version was written in format 1."""
    time_digests: dict[int, str] = {}
    """For a main table with a time join: the digest of each day of the time table, as it was joined."""
    rejected_days: dict[int, str] = {}
    """The rejection reason of each day whose rows are stored but excluded from the table."""
    rejected_days_file: str | None = None
    """Lists the rows of `rejected_days`, in the format of the other rejected rows."""
    watermark: int | None = None
    """The table contains all rows from before this time. None if it has no rows or no times."""

    @classmethod
    def migrate_fields(cls, record: dict[str, Any], stored_format: int) -> dict[str, Any]:
        if stored_format > 1:
            return record
        sources, listing, first_row = {}, {}, 0
        for name, source in sorted(record["sources"].items(), key=lambda item: item[1]["end_row"]):
            source_id = f"{name}@{source['stamp']}"
            sources[source_id] = source | {"id": source_id, "name": name, "first_row": first_row}
            first_row = source["end_row"]
            if not source["rotated"]:
                listing[name] = {"stamp": source["stamp"], "source_id": source_id}
        return record | {"sources": sources, "listing": listing}

    @property
    def present_ids(self) -> set[str]:
        """The ids of the sources that have a raw file in `listing`."""
        return {file.source_id for file in self.listing.values()}

    @property
    def paths(self) -> set[str]:
        paths = {self.rejected_days_file} if self.rejected_days_file else set()
        for source in self.sources.values():
            paths.update(source.set_aside_files, (file.path for file in source.files))
        return paths


@dataclass(frozen=True)
class DaySummary:
    row_count: int
    digest: str
    """A hash of the day's rows that is independent of their files and their order."""
    min_time: int
    max_time: int


def summarize_days(sources: Iterable[SourceRows]) -> dict[int, DaySummary]:
    """Summarize the stored rows of `sources` by day, in ascending order of days."""
    partials_by_day: dict[int, list[PartialDaySummary]] = {}
    for source in sources:
        for partial in source.days:
            partials_by_day.setdefault(partial.day, []).append(partial)
    return {
        day: DaySummary(
            row_count=sum(partial.rows for partial in partials),
            digest=f"{sum(partial.hash_sum for partial in partials) % 2**64:016x}",
            min_time=min(partial.first for partial in partials),
            max_time=max(partial.last for partial in partials),
        )
        for day, partials in sorted(partials_by_day.items())
    }


@dataclass(frozen=True)
class TableSnapshot:
    """One version of an ingested table. `files`, `days` and `row_count` exclude the rejected days."""

    name: str
    path: str
    version: int
    record: IngestionRecord

    @property
    def directory_name(self) -> str:
        return self.path.rpartition("/")[2]

    @cached_property
    def files(self) -> list[IngestedFile]:
        sources, rejected_days = self.record.sources.values(), self.record.rejected_days
        return [file for source in sources for file in source.files if file.day not in rejected_days]

    @cached_property
    def days(self) -> dict[int, DaySummary]:
        """The summary of each day. Empty for an undated table."""
        days = summarize_days(self.record.sources.values())
        return {day: summary for day, summary in days.items() if day not in self.record.rejected_days}

    @property
    def row_count(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def rejected_counts(self) -> dict[str, int]:
        """The number of rejected rows, by reason."""
        counts: Counter[str] = Counter()
        for source in self.record.sources.values():
            counts.update(source.set_aside)
            for summary in source.days:
                if reason := self.record.rejected_days.get(summary.day):
                    counts[reason] += summary.rows
        return dict(counts)

    @property
    def rejected_row_files(self) -> list[str]:
        """The locations of Parquet files with the columns `file`, `text`, `reason` and `detail`."""
        paths = [path for source in self.record.sources.values() for path in source.set_aside_files]
        return [f"{self.path}/{path}" for path in [*paths, self.record.rejected_days_file] if path]

    @property
    def input_row_count(self) -> int:
        """The number of stored and rejected rows."""
        return self.row_count + sum(self.rejected_counts.values())
