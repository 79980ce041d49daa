"""Table plans: what a spec requires of each table at ingestion."""

from dataclasses import dataclass
from itertools import combinations

from schemas.base import compute_config_hash
from schemas.features import ValueAggregateFeature
from schemas.lineage import ColumnLineage
from schemas.spec import Spec
from schemas.tables import TableConfig
from schemas.timing import MICROSECONDS_PER_DAY
lazy from schemas import expressions


@dataclass(frozen=True)
class TimeJoin:
    """The join through which the main table takes its times from another table, called the time table."""

    table_plan: TablePlan
    """The plan of the time table."""
    join_columns: list[str]
    """The main table's columns that match the time table's key."""


@dataclass(frozen=True)
class TablePlan:
    """A table's configuration, with the requirements that follow from how the spec uses the table."""

    name: str
    table: TableConfig
    is_main: bool
    """Whether this is the impressions table."""
    time_column: str | None
    """The table's own event-time column."""
    required_columns: list[str]
    """A row with a null in one of these columns is rejected as unreadable."""
    unique_key: list[str]
    """The columns that must be unique together. Empty unless the table is joined."""
    day_length: int = MICROSECONDS_PER_DAY
    """In microseconds, or in rows if the table is row-ordered."""
    time_join: TimeJoin | None = None
    page_column: str | None = None
    """Set only if the rows of one page may have different times."""

    # Set for the main table only. They are not inputs of `definition_hash`.
    user_column: str | None = None
    label: str | None = None
    impression_key: tuple[str, ...] = ()

    @property
    def is_row_ordered(self) -> bool:
        """Whether the table is an impression log without timestamps, in which row numbers serve as times."""
        return self.is_main and not (self.time_column or self.time_join)

    @property
    def has_row_numbers(self) -> bool:
        return self.is_row_ordered or bool(self.table.row_number)

    @property
    def is_partitioned(self) -> bool:
        """Whether the Delta table is partitioned by `_day`."""
        return self.is_main or bool(self.time_column)

    @property
    def is_dated(self) -> bool:
        """Whether rows have `_at` and `_day`. A table with only `valid_from` is dated but not partitioned."""
        return self.is_partitioned or bool(self.table.valid_from)

    @property
    def stored_columns(self) -> list[str]:
        date_columns = ["_at", "_day"] if self.is_dated else []
        return [*self.table.column_names, *date_columns, *(["_time"] if self.is_main else [])]

    @property
    def depends_on_file_name(self) -> bool:
        """Whether a `derive` expression reads `_file`."""
        return any("_file" in expressions.find_column_names(expression) for expression in self.table.derive.values())

    @property
    def definition_hash(self) -> str:
        """The hash of everything that determines the stored rows. It names the table's directory."""
        settings = self.table.model_dump(exclude_defaults=True, exclude={"max_unreadable", "optional"})
        column_order = [] if self.table.header else list(self.table.columns)
        column_order += _get_derive_order(self.table)
        time_join = self.time_join and [self.time_join.table_plan.definition_hash, self.time_join.join_columns]
        requirements = [self.is_main, self.time_column, self.required_columns, self.unique_key, self.day_length]
        return compute_config_hash([settings, column_order, *requirements, time_join, self.page_column])

    def get_identity_columns(self, same_path: bool) -> list[str]:
        """Return the stored columns in which a row equals its redelivery.

        A redelivery at the `same_path` may correct a row's time, so it is compared by `_day` instead of `_at`.
        """
        raw_names = set(self.table.input_column_names) - {self.table.row_number}
        raw_columns = [name for name in self.table.column_names if name in raw_names]
        if not (self.impression_key and set(self.impression_key) <= set(raw_columns)):
            return [*raw_columns, "_at"]
        time_column = "_day" if same_path else "_at"
        return list(dict.fromkeys(filter(None, [*self.impression_key, self.user_column, time_column])))


def _get_derive_order(table: TableConfig) -> list[str]:
    """Return the names in `derive`, in order, or an empty list if sorting them would give the same values."""
    names = list(table.derive)
    for earlier, later in combinations(names, 2):
        if earlier > later and (
            earlier.lower() in expressions.find_column_names(table.derive[later])
            or later.lower() in expressions.find_column_names(table.derive[earlier])
        ):
            return names
    return []


def build_table_plans(spec: Spec) -> dict[str, TablePlan]:
    """Return the plan of every table that `spec` uses, by name. The main table is last."""
    impressions = spec.impressions
    joined_tables = [join.table for join in impressions.join]
    event_tables = [events.table for events in spec.events.values()]
    click_tables = [impressions.clicks.table] if impressions.clicks else []
    plans = {}
    for name in [*joined_tables, *event_tables, *click_tables]:
        table, time_column = spec.tables[name], spec.get_time_column(name)
        key = table.key if name in joined_tables else []
        plans[name] = TablePlan(
            name,
            table,
            is_main=False,
            time_column=time_column,
            required_columns=[*key, time_column] if time_column else [*key],
            unique_key=[*key, table.valid_from] if key and table.valid_from else key,
        )
    plans.pop(impressions.table, None)
    return plans | {impressions.table: _build_main_plan(spec, plans)}


def _build_main_plan(spec: Spec, other_plans: dict[str, TablePlan]) -> TablePlan:
    impressions = spec.impressions
    time_reference = spec.resolve_column(impressions.time) if impressions.time else None
    time_alias, time_column = time_reference or (impressions.table, None)
    time_join, page_column = None, impressions.page
    for join in impressions.join:
        if join.name == time_alias:
            key_references = filter(None, map(spec.resolve_column, join.on or spec.tables[join.table].key))
            time_join, time_column = TimeJoin(other_plans[join.table], [name for _, name in key_references]), None
            # If the page id is the join key, all rows of a page get the same time from the join.
            page_column = None if time_join.join_columns == [page_column] else page_column
    user_reference = spec.resolve_column(impressions.user) if impressions.user else None
    user_alias, user_column = user_reference or (None, None)
    return TablePlan(
        impressions.table,
        spec.tables[impressions.table],
        is_main=True,
        time_column=time_column,
        required_columns=[*impressions.key, time_column] if time_column else [*impressions.key],
        unique_key=[],
        day_length=spec.schedule.day_length,
        time_join=time_join,
        page_column=page_column,
        user_column=user_column if user_alias == impressions.table else None,
        label=impressions.label,
        impression_key=tuple(impressions.key),
    )


def find_label_only_columns(spec: Spec) -> set[str]:
    """Return the main table's declared columns that are read only for labels, supervision or aggregated values."""
    impressions, lineage = spec.impressions, ColumnLineage(spec)

    def find_main_table_columns(sources: list[str | None]) -> set[str]:
        columns = [column for source in filter(None, sources) for column in lineage.find_references(source)]
        return {column.name for column in lineage.find_raw_columns(columns) if column.alias == impressions.table}

    label_sources = [impressions.label, *(impressions.clicks.on if impressions.clicks else []), *spec.exclude.where]
    label_sources += spec.supervision_sources.values()
    aggregates = (feature for feature in spec.features.values() if isinstance(feature, ValueAggregateFeature))
    label_sources += [feature.value_source for feature in aggregates if not feature.of]
    other_sources = [getattr(impressions, key) for key in ("time", "user", "item", "page", "position", "predict")]
    other_sources += [*impressions.key, *impressions.keep]
    other_sources += [name for join in impressions.join for name in join.on or spec.tables[join.table].key]
    other_sources += [source for feature in spec.features.values() for source in feature.sources]
    label_only_columns = find_main_table_columns(label_sources) - find_main_table_columns(other_sources)
    return label_only_columns & spec.tables[impressions.table].columns.keys()
