"""Deciding which raw files to read, by matching their checksums with the sources that are already recorded.

A delivery is new content at a path. A renamed, copied or compressed file has a known checksum, and is not a delivery.
"""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pyarrow as pa
import xxhash

from jobs.ingestion.discovery import (
    CHECKSUM_CHUNK_BYTES,
    RawFile,
    is_frame_file,
    open_raw_stream,
    parse_partition_values,
)
from jobs.ingestion.history.file_order import DeltaHistory
from jobs.ingestion.history.retractions import TableRetractions
from jobs.ingestion.records import (
    DUPLICATE,
    IngestionRecord,
    ListedFile,
    SourceFileRecord,
    SourceIdentity,
    TableSnapshot,
)
from jobs.ingestion.table_plans import TablePlan
from schemas.errors import UserError

_CHECKSUM_THREAD_COUNT = 8


def lists_frame_files(record: IngestionRecord) -> bool:
    """Return whether the table's latest delivery was a DataFrame."""
    return is_frame_file(next(iter(record.listing), ""))


@dataclass
class DeliveryPlan:
    """The sources that the next version of a table reads from raw files or inherits from siblings."""

    record: IngestionRecord
    """The next version's record. The sources that are to be read or inherited have no rows in it yet."""
    sequence: int = 0
    """The `IngestionRecord.sequence` of the next version, if one is written."""
    files_to_read: dict[str, RawFile] = field(default_factory=dict)
    """By source id, in reading order."""
    new_ids: set[str] = field(default_factory=set)
    """The sources that no definition of the table has ingested. They may replace rows of the other sources."""
    inherited_from: dict[str, TableSnapshot] = field(default_factory=dict)
    """For the id of each source that only a sibling has ingested, that sibling."""
    first_rows: dict[str, int] = field(default_factory=dict)
    """The first `_row` of the sources that reuse row numbers, by id. Other sources continue after the last row."""

    @property
    def siblings(self) -> list[TableSnapshot]:
        """The distinct tables that sources are inherited from."""
        return list({sibling.path: sibling for sibling in self.inherited_from.values()}.values())

    def get_sources(self, source_ids: Iterable[str]) -> list[SourceFileRecord]:
        return [self.record.sources[source_id] for source_id in source_ids]

    def is_overwritten(self, source: SourceFileRecord) -> bool:
        """Return whether the path of `source` now has other content. A new Delta deletion vector does not count."""
        listed_file = self.record.listing.get(source.name)
        if listed_file is None:
            # A DataFrame overwrites all files of the previous one, even if it has fewer.
            return is_frame_file(source.name) and lists_frame_files(self.record)
        return listed_file.source_id != source.id and not source.in_delta

    def is_obsolete(self, source: SourceFileRecord, table_plan: TablePlan) -> bool:
        """Return whether a source whose raw file is deleted or overwritten loses all rows, whatever the new content."""
        if table_plan.is_dated:
            return table_plan.is_row_ordered and self.is_overwritten(source)
        return source.in_delta or self.is_overwritten(source)


class DeliveryPlanner:
    """Compares `raw_files`, sorted by age, with a table's `previous_record`. Unchanged files are not opened."""

    def __init__(
        self,
        table_plan: TablePlan,
        previous_record: IngestionRecord,
        raw_files: Sequence[RawFile],
        retractions: TableRetractions,
    ) -> None:
        self._table_plan, self._previous_record = table_plan, previous_record
        self._raw_files, self._retractions = raw_files, retractions

    def make_plan(
        self, inheritable_sources: Iterable[tuple[TableSnapshot, SourceFileRecord]], delta_history: DeltaHistory
    ) -> DeliveryPlan:
        """Plan the table's next version. Of several `inheritable_sources` with equal content, the first is used.

        Raises:
            UserError: If a changed file cannot be read, or a row-ordered Delta source has lost its row order.
        """
        plan = DeliveryPlan(self._previous_record.model_copy(deep=True))
        index = _SourceIndex(plan.record.sources, self._table_plan.depends_on_file_name)
        # The id of the source that was last seen at each path.
        previous_ids = {name: listed_file.source_id for name, listed_file in self._previous_record.listing.items()}
        visited_ids: set[str] = set()
        for sibling, sibling_source in inheritable_sources:
            source = index.find_source(sibling_source)
            is_sibling_newer = sibling.record.sequence > self._previous_record.sequence
            if source is None:
                source = sibling_source.model_copy(deep=True)
                source.drop_all_rows()
                index.add_source(source)
                plan.inherited_from[source.id] = sibling
                if listed_file := sibling.record.listing.get(source.name):
                    previous_ids.setdefault(source.name, listed_file.source_id)
            elif source.id == sibling_source.id and source.id not in visited_ids and is_sibling_newer:
                self._apply_sibling_changes(plan, source, sibling)
            visited_ids.add(source.id)
        self._update_listing(plan, index)
        if self._table_plan.is_row_ordered:
            self._skip_copied_delta_files(plan, delta_history)
        self._detect_reverts(plan, previous_ids)
        self._detect_renames(plan, previous_ids)
        self._select_files_to_read(plan, previous_ids)
        return plan

    def _apply_sibling_changes(self, plan: DeliveryPlan, source: SourceFileRecord, sibling: TableSnapshot) -> None:
        """Apply to `source` the renames, corrections and reverts that a more recently written `sibling` recorded."""
        sibling_source = sibling.record.sources[source.id]
        source.name, source.was_renamed = sibling_source.name, sibling_source.was_renamed
        if sibling_source.was_replaced:
            source.was_replaced = True
            source.replaced_days = sorted({*source.replaced_days, *sibling_source.replaced_days})
            if not sibling_source.row_count:
                source.drop_all_rows()
            else:
                source.drop_rows(sibling_source.replaced_days)
        elif source.was_replaced and self._previous_record.sources.keys() <= sibling.record.sources.keys():
            # The sibling has seen every delivery and still has the rows, so the replacement was reverted.
            source.drop_all_rows()
            source.was_replaced, source.replaced_days = False, []
            plan.inherited_from[source.id] = sibling

    def _update_listing(self, plan: DeliveryPlan, index: _SourceIndex) -> None:
        """Record the source of each raw file, and create a source for each unknown checksum."""
        if not self._raw_files and lists_frame_files(plan.record):
            # A DataFrame's files are temporary. They stay listed until the next delivery.
            return
        names = {file.name for file in self._raw_files}
        deleted_names = self._previous_record.listing.keys() - names
        plan.record.listing = {name: listed_file for name, listed_file in plan.record.listing.items() if name in names}
        changed_files = list(filter(self._needs_checksum, self._raw_files))
        with ThreadPoolExecutor(_CHECKSUM_THREAD_COUNT) as executor:
            checksums = list(executor.map(_compute_checksum, changed_files))
        for file, checksum in zip(changed_files, checksums, strict=True):
            identity = SourceIdentity(id=f"{file.name}@{file.fingerprint}", name=file.name, checksum=checksum)
            source = index.find_source(identity, deleted_names)
            if source is None:
                source_id = f"{checksum}:{file.name}" if self._table_plan.depends_on_file_name else checksum
                source = SourceFileRecord(id=source_id, name=file.name, in_delta=file.is_delta)
                plan.new_ids.add(source_id)
            if source.checksum is None:
                source.checksum = checksum
                index.add_source(source)
            plan.record.listing[file.name] = ListedFile(stamp=file.fingerprint, source_id=source.id)

    def _needs_checksum(self, file: RawFile) -> bool:
        listed_file = self._previous_record.listing.get(file.name)
        return (
            listed_file is None
            or listed_file.stamp != file.fingerprint
            or self._previous_record.sources[listed_file.source_id].checksum is None
        )

    def _skip_copied_delta_files(self, plan: DeliveryPlan, delta_history: DeltaHistory) -> None:
        """Skip the new Delta files that only repeat ingested rows, so that those rows keep their numbers."""
        known_names = {source.name for source in plan.record.sources.values() if source.id not in plan.new_ids}
        if not known_names:
            return
        for source in plan.get_sources(plan.new_ids):
            if delta_history.has_only_rows_of(source.name, known_names):
                source.was_replaced = True
                plan.new_ids.remove(source.id)
            elif delta_history.is_rewritten(source.name):
                raise UserError(
                    f"Rows of the Delta table {self._table_plan.table.path} were updated, or compacted before they "
                    "were ingested, so its row order is no longer chronological. Set impressions.time, or use a new "
                    "store."
                )

    def _detect_reverts(self, plan: DeliveryPlan, previous_ids: dict[str, str]) -> None:
        """Treat replaced content that returns to its own path as a new delivery. Elsewhere it is a stale copy."""
        for name, listed_file in plan.record.listing.items():
            source = plan.record.sources[listed_file.source_id]
            has_returned = source.name == name and previous_ids.get(name) != source.id
            if source.was_replaced and has_returned and not source.in_delta:
                source.was_replaced, source.replaced_days = False, []
                plan.new_ids.add(source.id)

    def _detect_renames(self, plan: DeliveryPlan, previous_ids: dict[str, str]) -> None:
        """Update the names of moved sources.

        A source whose path is overwritten counts as moved only if its content appears at another path in the same
        ingestion, as in a log rotation.
        """
        for name, listed_file in plan.record.listing.items():
            source = plan.record.sources[listed_file.source_id]
            old_names = {path for path in (name, source.name) if previous_ids.get(path) == source.id}
            if source.name not in plan.record.listing or (plan.is_overwritten(source) and old_names == {source.name}):
                source.name, source.was_renamed = name, True

    def _select_files_to_read(self, plan: DeliveryPlan, previous_ids: dict[str, str]) -> None:
        sources, listing = plan.record.sources, plan.record.listing
        # By the id of a new source: the source that it has overwritten.
        predecessors = {
            source.id: sources[previous_ids[source.name]]
            for source in plan.get_sources(plan.new_ids)
            if previous_ids.get(source.name) in sources and plan.is_overwritten(sources[previous_ids[source.name]])
        }
        is_renumbering = False
        for file in self._raw_files:
            source = sources[listing[file.name].source_id]
            if source.id in plan.files_to_read or (source.name != file.name and not plan.is_overwritten(source)):
                continue
            sibling = plan.inherited_from.get(source.id)
            stored_row_count = (sibling.record.sources[source.id] if sibling else source).row_count
            if source.was_replaced and not (stored_row_count or source.retracted_days or source.is_retracted):
                continue
            is_new = source.id in plan.new_ids
            # In a row-ordered table, a new or resized file shifts the row numbers of all later files.
            is_renumbering |= self._table_plan.is_row_ordered and is_new
            is_renumbered = is_renumbering and (is_new or not source.was_renamed)
            # The accepted copy of a row that was rejected as a duplicate may be in an overwritten file.
            may_restore_duplicates = bool(predecessors) and DUPLICATE in source.set_aside
            is_retraction_undone = self._retractions.clear_undone_marks(source)
            needs_read = is_new or sibling or is_retraction_undone or is_renumbered or may_restore_duplicates
            if needs_read and not self._retractions.is_file_retracted(source):
                source.drop_all_rows()
                plan.files_to_read[source.id] = file
                numbered_source = source if source.end_row else predecessors.get(source.id)
                if numbered_source and not is_renumbered:
                    plan.first_rows[source.id] = numbered_source.first_row


class _SourceIndex:
    """An index of `sources` by id and by checksum. `add_source` also adds to that dictionary."""

    def __init__(self, sources: dict[str, SourceFileRecord], compare_names: bool) -> None:
        self._sources, self._compare_names = sources, compare_names
        self._sources_by_checksum: dict[str | None, list[SourceFileRecord]] = {}
        for source in list(sources.values()):
            self.add_source(source)

    def add_source(self, source: SourceFileRecord) -> None:
        self._sources[source.id] = source
        if source.checksum:
            self._sources_by_checksum.setdefault(source.checksum, []).append(source)

    def find_source(self, identity: SourceIdentity, deleted_names: Iterable[str] = ()) -> SourceFileRecord | None:
        """Find the matching source. One whose name is in `deleted_names` was renamed, and matches by checksum alone."""
        if identity.id in self._sources:
            return self._sources[identity.id]
        candidates = self._sources_by_checksum.get(identity.checksum, [])
        matches = [source for source in candidates if source.is_same_source(identity, self._compare_names)]
        return next(iter(matches or [source for source in candidates if source.name in deleted_names]), None)


def _compute_checksum(file: RawFile) -> str:
    """Hash the decompressed bytes of `file`, and the values of its `name=value` directories."""
    if file.is_delta or is_frame_file(file.name):
        # These files are immutable. The fingerprint covers the deletion vector, or the entire DataFrame.
        return xxhash.xxh3_128_hexdigest(f"{file.name}@{file.fingerprint}".encode())
    checksum = xxhash.xxh3_128(json.dumps(parse_partition_values(file.name), sort_keys=True).encode())
    # Bytes that were appended after the listing may not be parsed, so they must not count as ingested.
    remaining_bytes = 2**63 if file.is_gzipped else file.size
    try:
        with open_raw_stream(file, "utf-8") as stream:
            while chunk := stream.read_buffer(min(CHECKSUM_CHUNK_BYTES, remaining_bytes)):
                checksum.update(chunk)
                remaining_bytes -= len(chunk)
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {file.location}: {error}. Repair or remove the file.") from None
    return checksum.hexdigest()
