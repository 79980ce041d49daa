"""The manifest of one feature table version, with which the table can be read without Spark or Delta.

Each Parquet file in `files` contains rows of one day, grouped by user, with these columns:

    the key and `keep` columns     typed as in the raw tables
    label                          int8, null if unknown
    _time                          the page's time: timestamp[us, UTC], or an int64 row index without timestamps
    _user, _page                   int64 hashes, if the spec has those roles
    _outcome_<name>                float64 for each of `outcomes`; null if it is missing or the label is null
    _weight                        float64, if `has_weights`; finite and non-negative
    _baseline                      float64 in [0, 1], if `has_baseline`; null if missing
    a category feature             int64 hash, null if missing
    a number feature               float64, null if missing; may be infinite
    a tags or text feature         list<int64> of hashes, null or empty if missing
    a vector feature               list<float32> of one length, finite and not all zero; null if missing
    <tags>_weights                 list<float32>, for weighted tags
    _context_<name>                list<int64> of item versions, never null, without padding
    _context_<name>_<number>       list<float32> of the same length for each of `context_numbers`, NaN if missing

Each file in `item_files` contains `_version` (int64, unique across the files), `_item` (the raw id as a string) and
the `item_fields`, typed as above.
"""

from typing import Literal

from pydantic import BaseModel

from schemas.base import VersionedRecord

LABEL_COLUMN = "label"
TIME_COLUMN = "_time"
DAY_COLUMN = "_day"
USER_COLUMN = "_user"
PAGE_COLUMN = "_page"
ITEM_COLUMN = "_item"
VERSION_COLUMN = "_version"
WEIGHT_COLUMN = "_weight"
BASELINE_COLUMN = "_baseline"


def get_outcome_column(outcome: str) -> str:
    return f"_outcome_{outcome}"


def get_weights_column(tags_column: str) -> str:
    return f"{tags_column}_weights"


def get_context_column(context: str, number: str | None = None) -> str:
    """Return the name of a context's item version column, or of its column for one of `context_numbers`."""
    return f"_context_{context}_{number}" if number else f"_context_{context}"


class FeatureColumn(BaseModel, frozen=True):
    """A model input in the feature table."""

    name: str
    feature: str  # The entry of the spec's `features` that produces the column.
    kind: Literal["category", "number", "tags", "text", "vector"]
    weighted: bool = False
    from_labels: bool = False  # Whether the values depend on the labels or events of earlier rows.

    @property
    def has_ids(self) -> bool:
        """Whether the values are hashes or lists of hashes."""
        return self.kind in ("category", "tags", "text")

    @property
    def stored_names(self) -> list[str]:
        """The Parquet columns that store the values and, for weighted tags, the weights."""
        return [self.name, get_weights_column(self.name)] if self.weighted else [self.name]


class ManifestFile(BaseModel, frozen=True):
    """One Parquet file of the feature table, with its counts of all, labelled and clicked rows."""

    path: str  # An absolute path or a URL.
    day: int  # `_time` in time units // `day_length`.
    rows: int
    labelled: int
    clicks: int


class Manifest(VersionedRecord):
    table: str
    version: int
    definition: str  # `Spec.definition_hash`.
    keys: list[str]
    keep: list[str] = []
    timed: bool  # Whether `_time` is a timestamp rather than a row index.
    day_length: int  # In time units; see `schemas.timing`.
    has_users: bool
    has_pages: bool
    outcomes: list[str] = []
    has_weights: bool = False
    has_baseline: bool = False
    columns: list[FeatureColumn]
    contexts: dict[str, int] = {}  # Maximum length by name. All except `page` depend on labels or events.
    item_fields: list[str] = []  # Names in `columns`.
    context_numbers: list[str] = []  # Names in `columns` or `outcomes`.
    files: list[ManifestFile]
    item_files: list[str] = []

    @property
    def row_count(self) -> int:
        return sum(file.rows for file in self.files)
