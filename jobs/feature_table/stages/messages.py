"""The messages between stages: topics, which identify the shuffled tables, and results for the driver."""

from dataclasses import dataclass
from enum import StrEnum, auto

import pyarrow as pa

from jobs.engines.job import ShuffleBlock
from jobs.feature_table.aggregations.arrays import Arrays
from jobs.feature_table.file_records import HashRangeFile, TableFile


class Stage(StrEnum):
    DEDUPLICATE = auto()  # By impression key: find duplicates across users and days.
    PREPARE = auto()  # By user: sort the rows, pre-aggregate outcomes into tiles, and emit lookup requests.
    AGGREGATE = auto()  # By feature key: merge tiles with the state, serve the lookups, and store new item versions.
    FIT_PRIORS = auto()  # By feature: fit the daily priors.
    ASSEMBLE = auto()  # By user: compute numeric features and contexts, and write the data files.


@dataclass(frozen=True)
class Topic:
    """Identifies the content of a shuffled table. Topics are equal if their types and fields are."""


@dataclass(frozen=True)
class ImpressionTopic(Topic):
    """Impressions, from the input through PREPARE to ASSEMBLE. Queries read history but do not add to it."""

    is_query: bool


LOGGED_IMPRESSIONS = ImpressionTopic(is_query=False)
QUERY_IMPRESSIONS = ImpressionTopic(is_query=True)


@dataclass(frozen=True)
class EventTopic(Topic):
    """The rows of an entry of the spec's `events`, from the input through PREPARE to ASSEMBLE."""

    name: str


class PreviousKeysTopic(Topic):
    """The impression keys of the day before the batch, from the input to DEDUPLICATE."""


class DiscardTopic(Topic):
    """The duplicates to drop, as (key, day, partition_key, reason), from DEDUPLICATE to PREPARE."""


class HashedFeaturesTopic(Topic):
    """The non-numeric features of the prediction rows, already in output order, from PREPARE to ASSEMBLE."""


class ItemVersionsTopic(Topic):
    """Item versions with their attributes, from PREPARE to AGGREGATE."""


@dataclass(frozen=True)
class TilesTopic(Topic):
    """A feature's partial aggregates, from PREPARE to AGGREGATE."""

    feature: str


@dataclass(frozen=True)
class LookupRequestTopic(Topic):
    """Requests (key, day, cutoff) with their source_partition and request_index, from PREPARE to AGGREGATE."""

    feature: str  # The features that `find_request_owners` maps to it share these requests.
    impressions: ImpressionTopic


@dataclass(frozen=True)
class LookupResponseTopic(Topic):
    """The totals and request_index of each request whose key has history, from AGGREGATE to ASSEMBLE."""

    feature: str
    impressions: ImpressionTopic


@dataclass(frozen=True)
class HistogramDeltasTopic(Topic):
    """The daily changes of a feature's histogram of key totals, from AGGREGATE to FIT_PRIORS."""

    feature: str


@dataclass(frozen=True)
class PriorsTopic(Topic):
    """A feature's priors (group, day, a, b), broadcast from FIT_PRIORS to ASSEMBLE."""

    feature: str


type StageInput = dict[Topic, pa.Table]
"""The tables of one partition. A stage pops those that it has consumed, to release their memory."""


@dataclass(frozen=True)
class DayKeyCounts:
    """A result of DEDUPLICATE, for one partition and day."""

    day: int
    row_count: int
    recurring_key_count: int  # Keys that also occur on the previous day.
    repeat_count: int  # Those of them that have the same content there.


@dataclass(frozen=True)
class DayRowCounts:
    """A result of PREPARE: the dropped rows and join misses of one partition and day."""

    day: int
    duplicate_count: int
    conflict_count: int  # Rows dropped because a different row has their key.
    context_only_count: int  # Rows that serve only as page neighbours.
    conflict_example: str  # The formatted key of a conflict in the partition, or "".
    prediction_count: int  # Prediction rows before deduplication.
    miss_counts: dict[str, int]  # Those of them without a match, by join alias.


@dataclass(frozen=True, order=True)
class IndexFile:
    """A result of retrieval for an export: one partition of a lookup index. Partitions are ascending ranges of keys."""

    name: str  # A feature, a context column, or the result of `get_priors_name`.
    partition: int
    location: str


def get_priors_name(feature: str) -> str:
    return f"_priors_{feature}"


# AGGREGATE and ASSEMBLE return a record from `file_records` for each file that they write.
type StageOutput = ShuffleBlock | DayKeyCounts | DayRowCounts | IndexFile | HashRangeFile | TableFile


def to_arrays(table: pa.Table) -> Arrays:
    return {name: table[name].to_numpy() for name in table.column_names}
