"""The `features` section of a spec: one class per feature kind.

A kind is identified by the key that holds its source, as in `{category: ad_id}`.
"""

import math
from datetime import date
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag, field_validator

from schemas.base import NameList, StrictConfig
from schemas.manifest import FeatureColumn
from schemas.timing import Duration, DurationList, parse_duration
from schemas.training import EncodingConfig

MAX_LIST_LENGTH = 1_000
MAX_PRIOR_GROUPS = 10_000
MAX_VECTOR_DIMENSION = 4_096
MAX_WINDOW_COUNT = 16
MAX_WINDOW = "36500d"
SOURCE_KEYS = (
    "category", "number", "tags", "weights", "text", "vector", "cross", "overlap", "feedback", "count",
    "prior_by", "by",
)  # fmt: skip

FixedValue = bool | int | float | str


class FeatureConfig(StrictConfig):
    """The base class of all feature kinds."""

    encode: EncodingConfig | None = None
    """Overrides keys of the spec's `encoding` for this feature."""

    @property
    def sources(self) -> list[str]:
        """The columns and expressions that the feature reads of its own row."""
        values = (getattr(self, key, None) or [] for key in SOURCE_KEYS)
        return [source for value in values for source in ([value] if isinstance(value, str) else value)]

    def get_columns(self, name: str) -> list[FeatureColumn]:
        """Return the feature table columns that the feature produces when it is called `name`."""
        return [FeatureColumn(name=name, feature=name, kind="category")]


class FixableFeature(FeatureConfig):
    """The base class of features whose single source can be fixed for scoring."""

    serve_as: FixedValue | None = None
    """The value of the source when rows are scored, in all features. Training and evaluation use the logged value."""

    @field_validator("serve_as", mode="before")
    @classmethod
    def _validate_fixed_value(cls, value: Any) -> Any:
        if isinstance(value, date):
            return str(value)
        if not isinstance(value, FixedValue | None) or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(f"{value!r} is not a finite number, a string, a boolean or a timestamp.")
        return value


class BaseNumericFeature(FeatureConfig):
    """The base class of features that produce one or more numeric columns."""

    in_page: bool = False
    """Adds each value's rank within its page (`_rank`) and its ratio to the page mean (`_ratio`)."""

    def get_numeric_outputs(self, name: str) -> dict[str, bool]:
        """Map each output column, excluding those of `in_page`, to whether it depends on labels."""
        return {name: False}

    def get_columns(self, name: str) -> list[FeatureColumn]:
        suffixes = ("", "_rank", "_ratio") if self.in_page else ("",)
        return [
            FeatureColumn(name=output + suffix, feature=name, kind="number", from_labels=from_labels)
            for output, from_labels in self.get_numeric_outputs(name).items()
            for suffix in suffixes
        ]


class CategoryFeature(FixableFeature):
    category: str
    """The source of a categorical id."""


class CrossFeature(FeatureConfig):
    cross: list[str] = Field(min_length=2)
    """The sources whose combination is hashed to one id. Null is a distinct value."""


class CalendarFeature(FeatureConfig):
    calendar: Literal["hour", "weekday"]
    """The field of the impression's timestamp to extract, in UTC."""


class TagsFeature(FeatureConfig):
    tags: str
    """A list, or a string that is split at `separator`."""
    separator: str = Field(default=",", min_length=1)
    weights: str | None = None
    """A list with one numeric weight per tag."""
    max_length: int = Field(default=64, ge=1, le=MAX_LIST_LENGTH)

    def get_columns(self, name: str) -> list[FeatureColumn]:
        return [FeatureColumn(name=name, feature=name, kind="tags", weighted=self.weights is not None)]


class TextFeature(FeatureConfig):
    text: str
    """A string in any script, or a list of words."""
    max_length: int = Field(default=32, ge=1, le=MAX_LIST_LENGTH)

    def get_columns(self, name: str) -> list[FeatureColumn]:
        return [FeatureColumn(name=name, feature=name, kind="text")]


class VectorFeature(FeatureConfig):
    vector: str
    """A list of numbers of one length, such as a pretrained embedding. Only its direction is used."""
    similarity: bool | None = None
    """Adds the cosine to the mean (`_similarity`) and to the closest (`_similarity_max`) of the user's clicked items.
    Default: true if `contexts.clicked` is set and `contexts.fields` lists the feature, both of which it requires."""
    components: int = Field(default=64, ge=1, le=MAX_VECTOR_DIMENSION)
    """The maximum number of principal components that a network or a linear model reads."""

    def get_columns(self, name: str) -> list[FeatureColumn]:
        """The similarity columns depend on `contexts`, so `Spec.columns` adds them."""
        return [FeatureColumn(name=name, feature=name, kind="vector")]


def get_similarity_names(feature: str) -> tuple[str, str]:
    """Return a vector feature's columns of the cosine to the mean of the clicked items, and of the largest cosine."""
    return f"{feature}_similarity", f"{feature}_similarity_max"


class NumberFeature(BaseNumericFeature, FixableFeature):
    number: str
    """The source of a numeric value."""


class OverlapFeature(BaseNumericFeature):
    overlap: tuple[str, str]
    """Two texts. The value is the fraction of the first text's distinct words that occur in the second."""


class PageSizeFeature(FeatureConfig):
    page: Literal["size"]
    """The number of items on the page."""

    def get_columns(self, name: str) -> list[FeatureColumn]:
        return [FeatureColumn(name=name, feature=name, kind="number")]


class AggregateFeature(BaseNumericFeature):
    """The base class of features that aggregate earlier rows with the same key."""

    half_life: Duration | None = None
    """The half-life of the exponential decay that is applied to the counts or values."""
    window: DurationList = Field(default=[], max_length=MAX_WINDOW_COUNT)
    """Aggregates only this long before the cutoff, and appends the duration to the column names."""
    refresh: Duration | None = None
    """Overrides `history.refresh` for this feature."""

    @property
    def window_lengths(self) -> dict[str, int]:
        """Each window's length in time units, by the suffix of its columns."""
        return {f"_{window.replace(' ', '')}": parse_duration(window) for window in self.window}

    @property
    def event_name(self) -> str | None:
        """The entry of `events` that is aggregated, or None for impressions."""
        return getattr(self, "of", None)

    def get_output_names(self, name: str) -> list[str]:
        """Return the main column of each window, or of all history."""
        return [name + suffix for suffix in self.window_lengths or [""]]


class CountingFeature(AggregateFeature):
    """The base class of features that count impressions, clicks or events."""

    recency: bool = False
    """Adds the seconds or rows since the key's first and last occurrence (`_since_first`, `_since_last`)."""

    def get_numeric_outputs(self, name: str) -> dict[str, bool]:
        return {f"{name}_since_first": False, f"{name}_since_last": False} if self.recency else {}


class SmoothedCtrFeature(CountingFeature):
    feedback: NameList = Field(min_length=1)
    """The aggregation key. Produces the key's smoothed CTR, `_impressions` and `_clicks`."""
    prior_by: NameList = []
    """Fits one prior per value of these sources, and aggregates the key within each such group."""

    def get_numeric_outputs(self, name: str) -> dict[str, bool]:
        names = [
            output + suffix for output in self.get_output_names(name) for suffix in ("", "_impressions", "_clicks")
        ]
        return dict.fromkeys(names, True) | super().get_numeric_outputs(name)


class EventCountFeature(CountingFeature):
    count: NameList = Field(min_length=1)
    """The aggregation key: the user, the item, or columns of tables that are joined on them."""
    of: str
    """The entry of `events` to count."""

    def get_numeric_outputs(self, name: str) -> dict[str, bool]:
        # Every output counts as label-dependent, because an event is often the outcome of an impression.
        return dict.fromkeys([*self.get_output_names(name), *super().get_numeric_outputs(name)], True)


class ValueAggregateFeature(AggregateFeature):
    """The base class of features that aggregate a value. Null values are skipped."""

    function: ClassVar[str]

    by: NameList = Field(min_length=1)
    """The aggregation key."""
    of: str | None = None
    """The entry of `events` to aggregate. Default: the impressions."""

    @property
    def value_source(self) -> str:
        """The value is read only of earlier rows, so it is not among `sources`."""
        return str(getattr(self, self.function))

    def get_numeric_outputs(self, name: str) -> dict[str, bool]:
        # `Spec.columns` also marks the features whose value reads an outcome.
        return dict.fromkeys(self.get_output_names(name), self.of is not None)


class SumFeature(ValueAggregateFeature):
    function = "sum"
    sum: str = Field(coerce_numbers_to_str=True)
    """The source of the values to add. The sum of no values is 0."""


class MeanFeature(ValueAggregateFeature):
    function = "mean"
    mean: str
    """The source of the values to average. The mean of no values is null."""


class MinFeature(ValueAggregateFeature):
    function = "min"
    min: str
    """The source of the values. The minimum of no values is null."""


class MaxFeature(ValueAggregateFeature):
    function = "max"
    max: str
    """The source of the values. The maximum of no values is null."""


FEATURE_KINDS = (
    "category", "number", "tags", "text", "vector", "cross", "calendar", "overlap", "page", "feedback", "count",
    "sum", "mean", "min", "max",
)  # fmt: skip


def _get_union_tag(feature: Any) -> str | None:
    """Return the tag in `AnyFeature` of a parsed or raw feature, or None if it has no key of `FEATURE_KINDS`."""
    keys = dict(feature) if isinstance(feature, FeatureConfig | dict) else {}
    return next((f"<{kind}>" for kind in FEATURE_KINDS if kind in keys), None)


AnyFeature = Annotated[
    Annotated[CategoryFeature, Tag("<category>")]
    | Annotated[NumberFeature, Tag("<number>")]
    | Annotated[TagsFeature, Tag("<tags>")]
    | Annotated[TextFeature, Tag("<text>")]
    | Annotated[VectorFeature, Tag("<vector>")]
    | Annotated[CrossFeature, Tag("<cross>")]
    | Annotated[CalendarFeature, Tag("<calendar>")]
    | Annotated[OverlapFeature, Tag("<overlap>")]
    | Annotated[PageSizeFeature, Tag("<page>")]
    | Annotated[SmoothedCtrFeature, Tag("<feedback>")]
    | Annotated[EventCountFeature, Tag("<count>")]
    | Annotated[SumFeature, Tag("<sum>")]
    | Annotated[MeanFeature, Tag("<mean>")]
    | Annotated[MinFeature, Tag("<min>")]
    | Annotated[MaxFeature, Tag("<max>")],
    Discriminator(
        _get_union_tag,
        custom_error_type="kind",
        custom_error_message=f"expected one of the feature kinds {', '.join(FEATURE_KINDS)}",
    ),
]
