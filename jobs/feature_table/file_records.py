"""Stored records of the files in a feature table's directory. Paths are relative to it, so that a store can move."""

from pydantic import BaseModel

from schemas.manifest import ManifestFile


class HashRange(BaseModel, frozen=True):
    """Partition `part` out of `parts`, as assigned by `get_partition_ids`. By default, all hashes."""

    part: int = 0
    parts: int = 1

    def overlaps_partition(self, partition: int, partition_count: int) -> bool:
        starts_before_end = self.part * partition_count < (partition + 1) * self.parts
        ends_after_start = partition * self.parts < (self.part + 1) * partition_count
        return starts_before_end and ends_after_start


class TableFile(ManifestFile, HashRange, frozen=True):
    """A data file of the Delta table, with one day's rows of a range of partition keys."""

    size: int

    def to_manifest_file(self, directory: str) -> ManifestFile:
        fields = self.model_dump(include=set(ManifestFile.model_fields))
        return ManifestFile(**fields | {"path": f"{directory}/{self.path}"})


class HashRangeFile(HashRange, frozen=True):
    """A file with the rows of a range of hashes."""

    path: str
    rows: int
    size: int


class StateFile(HashRangeFile, frozen=True):
    """The daily deltas of `first_day` to `last_day` or, if `snapshot`, the complete state after `last_day`."""

    name: str  # The feature or the context column.
    first_day: int
    last_day: int  # A rebuild may lower it. The file's rows of later days are then ignored.
    snapshot: bool
