"""The `impressions`, `history`, `events`, `contexts` and `exclude` sections of a spec."""

from datetime import date
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeInt

from schemas.base import NameList, StrictConfig
from schemas.timing import Duration

BUILTIN_CONTEXTS = ("page", "clicked", "unclicked")
MAX_CONTEXT_LENGTH = 1_000
MAX_PAGE_SIZE = 10_000
ContextLength = Annotated[NonNegativeInt, Field(le=MAX_CONTEXT_LENGTH)]


class JoinConfig(StrictConfig):
    table: str
    """A table with a `key`."""
    on: NameList = []
    """The columns to match with the table's key. Default: the columns with the same names as the key."""
    alias: str | None = Field(default=None, alias="as")
    """The alias that qualifies the table's columns, as in `alias.column`. Default: the table name."""
    may_miss: bool = False
    """Allows most impressions to have no matching row, which is otherwise an error."""

    @property
    def name(self) -> str:
        """The alias, or the table name if there is none."""
        return self.alias or self.table


def _expand_join_shorthand(join: Any) -> Any:
    return {"table": join} if isinstance(join, str) else join


JoinOrName = Annotated[JoinConfig, BeforeValidator(_expand_join_shorthand, json_schema_input_type=JoinConfig | str)]


class ClicksConfig(StrictConfig):
    table: str
    """A table with a `time` and one row per click."""
    on: NameList
    """The columns that join a click to an impression. They have the same names in both tables."""
    window: Duration
    """The attribution window. An impression has no label until its window closes."""


class ImpressionsConfig(StrictConfig):
    table: str = Field(alias="from")
    """The main table, with one row per impression."""
    join: list[JoinOrName] = Field(default=[], max_length=60)
    """Left joins, in order. An unqualified column name resolves to the first table that has it."""
    key: NameList = Field(min_length=1)
    """The main table's columns that identify an impression."""
    time: str | None = None
    """A timestamp column of the main table or of a table joined directly to it. Default: row order."""
    user: str | None = None
    """The user id column."""
    item: str | None = None
    """The item id column."""
    page: str | None = None
    """The main table's column that groups the items shown together."""
    position: str | None = None
    """The sort order within a page. Default: the key."""
    label: str | None = None
    """1 or true for a click, 0 or false for no click, null if unknown."""
    clicks: ClicksConfig | None = None
    """Derives the label from a separate click table, instead of `label`."""
    outcomes: NameList = []
    """Numeric or boolean columns that are known only with the label. They may be history or extra targets."""
    weight: str | None = None
    """A non-negative weight for each row, in the loss, the calibration and the metrics. Null counts as 1."""
    baseline: str | None = None
    """The click probability that the incumbent model logged. It is compared with, and is never a feature."""
    known_before: NameList = []
    """Columns that the label reads but that are known before the impression, so that features may read them."""
    predict: str | None = None
    """A condition that selects the rows to predict. Other rows serve only as page context."""
    keep: NameList = []
    """Raw columns to copy into the feature table, for slicing metrics. They are not model inputs."""


class HistoryConfig(StrictConfig):
    refresh: Duration
    """The interval at which history is published, such as 1s, 1h, 1d or, in a log without timestamps, 1000rows."""
    lag: Duration = "0"
    """The delay between the end of an interval and its publication."""
    expiry: Duration | None = None
    """Drops context entries older than this duration, and the counts of keys that are inactive for longer."""


class EventsConfig(StrictConfig):
    """A table of other user events, used as a context and by aggregate features."""

    table: str
    user: str
    item: str
    length: ContextLength = 0
    """The number of the user's latest events in the context."""


class ContextsConfig(StrictConfig):
    page: ContextLength = 0
    """The maximum number of other items from the same page."""
    clicked: ContextLength = 0
    """The maximum number of the user's latest clicked items."""
    unclicked: ContextLength = 0
    """The maximum number of the user's latest unclicked items."""
    fields: NameList = []
    """The features that describe an item. They are stored once per item version."""
    numbers: NameList = []
    """Numeric columns of the impression, such as its CTR at the time, and outcomes. They are stored with each entry."""


class ExcludeConfig(StrictConfig):
    """Impressions whose labels are treated as unknown, in every feature and in training."""

    days: list[date] = []
    users: list[Annotated[str, BeforeValidator(str, json_schema_input_type=str | int)]] = []
    where: NameList = []
    """Spark SQL conditions. An impression is excluded if any of them is true."""
