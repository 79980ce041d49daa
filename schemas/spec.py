"""The spec: the complete configuration of one dataset, its features and its model."""

from collections.abc import Collection
from typing import Any, Self

from pydantic import Field, ValidationInfo, model_validator

from schemas.base import StrictConfig, compute_config_hash
from schemas.consistency import check_consistency, check_safety
from schemas.features import AggregateFeature, AnyFeature, VectorFeature, get_similarity_names
from schemas.impressions import ContextsConfig, EventsConfig, ExcludeConfig, HistoryConfig, ImpressionsConfig
from schemas.label_guard import find_outcome_aggregates
from schemas.manifest import BASELINE_COLUMN, WEIGHT_COLUMN, FeatureColumn, get_context_column, get_outcome_column
from schemas.operations import RefreshConfig, SubmissionConfig
from schemas.tables import TableConfig
from schemas.timing import PublicationSchedule, parse_duration
from schemas.training import EncodingConfig, ModelConfig, SplitConfig, TrainConfig

_STORED_CONTEXT = "stored"
_HASHED_SECTIONS = {"tables", "impressions", "history", "events", "features", "contexts"}


class Spec(StrictConfig):
    name: str = Field(default="model", pattern=r"^[A-Za-z0-9][\w.-]*$")
    """The model name in the store and the registry. Default: the spec's file name."""
    tables: dict[str, TableConfig]
    impressions: ImpressionsConfig
    history: HistoryConfig
    events: dict[str, EventsConfig] = {}
    features: dict[str, AnyFeature] = Field(min_length=1)
    contexts: ContextsConfig = Field(default_factory=ContextsConfig)
    exclude: ExcludeConfig = Field(default_factory=ExcludeConfig)
    encoding: EncodingConfig = Field(default_factory=EncodingConfig)
    split: SplitConfig = Field(default_factory=SplitConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    refresh: RefreshConfig = Field(default_factory=RefreshConfig)
    submission: SubmissionConfig | None = None

    @model_validator(mode="after")
    def _validate_sections(self, info: ValidationInfo) -> Self:
        check_consistency(self)
        if info.context != _STORED_CONTEXT:
            check_safety(self)
        return self

    @classmethod
    def from_stored_dict(cls, raw_spec: dict[str, Any], source_name: str) -> Self:
        """Parse the spec that is stored in a bundle. Unlike `from_dict`, this skips `check_safety`."""
        return cls.from_dict(raw_spec, source_name, _STORED_CONTEXT)

    def to_dict(self) -> dict[str, Any]:
        """Return the explicitly set keys as JSON-compatible data, from which `from_dict` restores the spec."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)

    @property
    def definition_hash(self) -> str:
        """The hash of the keys that determine the feature table. Defaults are omitted, so a new key changes no hash."""
        definition = self._dump_definition()
        for join in definition["impressions"].get("join", ()):
            join.pop("may_miss", None)
        return compute_config_hash(definition)

    @property
    def format1_definition_hash(self) -> str:
        """The hash under which format 1 stored the feature table. It differs only if a join sets `may_miss`."""
        return compute_config_hash(self._dump_definition())

    @property
    def feature_hashes(self) -> dict[str, str]:
        """For each feature, the hash of the keys that determine it, the rows and the contexts."""
        definition = self._dump_definition()
        features, context_columns = definition["features"], {*self.contexts.fields, *self.contexts.numbers}
        context_features = {column.feature for column in self.columns if column.name in context_columns}
        definition["features"] = {name: features[name] for name in context_features}
        return {name: compute_config_hash([definition, feature]) for name, feature in features.items()}

    def _dump_definition(self) -> dict[str, Any]:
        definition = self.model_dump(mode="json", by_alias=True, exclude_defaults=True, include=_HASHED_SECTIONS)
        definition["impressions"].pop("known_before", None)
        for feature in definition["features"].values():
            feature.pop("encode", None)
            feature.pop("serve_as", None)
            feature.pop("components", None)
        for table in definition["tables"].values():
            table.pop("max_unreadable", None)
        return definition

    @property
    def schedule(self) -> PublicationSchedule:
        return self.get_schedule(None)

    def get_schedule(self, refresh: str | None) -> PublicationSchedule:
        """Return the schedule of a feature with this `refresh`, which defaults to `history.refresh`."""
        return PublicationSchedule(
            has_timestamps=self.impressions.time is not None,
            refresh_interval=parse_duration(refresh or self.history.refresh),
            lag=parse_duration(self.history.lag),
            block_length=parse_duration(self.history.refresh),
        )

    def find_schedules(self, columns: Collection[str] | None = None) -> list[PublicationSchedule]:
        """Return the distinct schedules of the history that `columns` read, by default all columns of the table."""
        refreshes = [
            feature.refresh
            for name, feature in self.features.items()
            if isinstance(feature, AggregateFeature)
            and (columns is None or any(column.name in columns for column in feature.get_columns(name)))
        ]
        context_columns = [get_context_column(name) for name in self.context_lengths if name != "page"]
        context_columns += [column for name in self.similarity_features for column in get_similarity_names(name)]
        refreshes += [None for column in context_columns if columns is None or column in columns]
        return list(dict.fromkeys(map(self.get_schedule, refreshes)))

    @property
    def expiry_days(self) -> int | None:
        return parse_duration(self.history.expiry) // self.schedule.day_length if self.history.expiry else None

    @property
    def columns(self) -> list[FeatureColumn]:
        """The feature table's model inputs, in the order of `features`."""
        columns, similarity_features = [], self.similarity_features
        outcome_aggregates = find_outcome_aggregates(self)
        for name, feature in self.features.items():
            for column in feature.get_columns(name):
                columns.append(
                    column.model_copy(update={"from_labels": True}) if name in outcome_aggregates else column
                )
            for output in get_similarity_names(name) if name in similarity_features else ():
                columns.append(FeatureColumn(name=output, feature=name, kind="number", from_labels=True))
        return columns

    @property
    def similarity_features(self) -> list[str]:
        """The vector features that are compared with the user's clicked items."""
        names = self.contexts.fields if self.contexts.clicked else []
        return [
            name
            for name, feature in self.features.items()
            if isinstance(feature, VectorFeature) and feature.similarity is not False and name in names
        ]

    @property
    def context_outcomes(self) -> list[str]:
        """The entries of `contexts.numbers` that are outcomes."""
        return [name for name in self.contexts.numbers if name in self.impressions.outcomes]

    @property
    def item_columns(self) -> list[str]:
        """The columns that are stored for each item version."""
        columns_by_name = {column.name: column for column in self.columns}
        return [name for field in self.contexts.fields for name in columns_by_name[field].stored_names]

    @property
    def supervision_sources(self) -> dict[str, str]:
        """The source of each feature table column that training or evaluation reads beside the label."""
        impressions = self.impressions
        sources = {WEIGHT_COLUMN: impressions.weight, BASELINE_COLUMN: impressions.baseline}
        outcomes = {get_outcome_column(name): name for name in impressions.outcomes}
        return outcomes | {column: source for column, source in sources.items() if source}

    @property
    def context_lengths(self) -> dict[str, int]:
        """The maximum length of each enabled context, by name."""
        lengths = {"page": self.contexts.page, "clicked": self.contexts.clicked, "unclicked": self.contexts.unclicked}
        lengths |= {name: events.length for name, events in self.events.items()}
        return {name: length for name, length in lengths.items() if length}

    @property
    def tables_by_alias(self) -> dict[str, str]:
        """The table name for each alias in join order, starting with the main table."""
        return {self.impressions.table: self.impressions.table} | {
            join.name: join.table for join in self.impressions.join
        }

    @property
    def joined_columns(self) -> list[tuple[str, str]]:
        """The (alias, column) pairs of the main and joined tables, in join order."""
        return [
            (alias, name) for alias, table in self.tables_by_alias.items() for name in self.tables[table].column_names
        ]

    def resolve_column(self, reference: str) -> tuple[str, str] | None:
        """Resolve `column` or `alias.column` to (alias, column). Returns None if `reference` is not a column name."""
        columns = self.joined_columns
        unqualified_matches = ((alias, name) for alias, name in columns if name == reference)
        qualified_matches = ((alias, name) for alias, name in columns if f"{alias}.{name}" == reference)
        return next(unqualified_matches, None) or next(qualified_matches, None)

    def get_time_column(self, table: str) -> str | None:
        """Return `impressions.time` if it is a column of `table`, and otherwise the table's `time`."""
        column = self.resolve_column(self.impressions.time) if self.impressions.time else None
        return column[1] if column and self.tables_by_alias[column[0]] == table else self.tables[table].time

    def get_encoding(self, feature: str) -> EncodingConfig:
        """Return `encoding` with the feature's `encode` overrides applied."""
        overrides = self.features[feature].encode
        return self.encoding.model_copy(update=overrides.model_dump(exclude_unset=True)) if overrides else self.encoding
