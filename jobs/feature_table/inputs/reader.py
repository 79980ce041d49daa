"""Reads, joins and projects the input rows of a batch of days."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jobs.engines.relation import Relation
from jobs.engines.scans import scan_table
from jobs.feature_table.attribution import find_click_coverage, get_attribution_days
from jobs.feature_table.columns import EVENT_TIME
from jobs.feature_table.identity import has_unique_key
from jobs.feature_table.inputs.aggregated_values import (
    make_impression_values,
    make_value_columns,
    select_event_features,
)
from jobs.feature_table.inputs.fixed_values import check_fixed_value_types
from jobs.feature_table.inputs.graph import ColumnNode, apply_kernel, evaluate_nodes, make_row_node, project_rows
from jobs.feature_table.inputs.joins import TableReader, join_tables
from jobs.feature_table.inputs.labels import (
    get_click_key,
    join_clicks,
    make_inclusion_condition,
    make_null_outcome_columns,
    make_outcome_columns,
)
from jobs.feature_table.inputs.projections import make_event_columns, make_identity_hashes, make_impression_projection
from jobs.feature_table.inputs.sources import DAY_NODE, EVENT_TIME_NODE, SourceResolver
from jobs.feature_table.stages.messages import LOGGED_IMPRESSIONS, EventTopic, PreviousKeysTopic, Topic
from jobs.ingestion.records import TableSnapshot
from jobs.ingestion.table_plans import build_table_plans
from jobs.ingestion.transforms.conversion import convert_snapshot
from jobs.ingestion.transforms.snapshots import read_ingested_table
from jobs.kernels.casts import keep_where
from schemas.errors import UserError
from schemas.event_scopes import make_event_spec
from schemas.features import AggregateFeature
from schemas.impressions import ExcludeConfig
from schemas.manifest import DAY_COLUMN, LABEL_COLUMN, TIME_COLUMN
from schemas.serving import make_serving_spec
from schemas.spec import Spec


@dataclass(frozen=True)
class ImpressionReader:
    """Builds relations over `tables`, which are pinned versions of the spec's ingested tables."""

    spec: Spec
    tables: Mapping[str, TableSnapshot]

    def read_log(self, days: range, exclude: ExcludeConfig, last_day: int) -> dict[Topic, Relation]:
        """Return the impressions and events of `days`, and the keys of the day before if they need deduplication.

        Labels reflect the clicks up to the end of `last_day`. Rows that `exclude` matches have no label.
        """
        spec, readers = self.spec, self._make_readers(days)
        resolver = SourceResolver(spec, _get_column_types(readers))
        outcome_columns = make_outcome_columns(resolver, exclude, find_click_coverage(spec, self.tables, last_day))
        outcome_columns |= make_impression_values(resolver, outcome_columns[LABEL_COLUMN])
        projection = make_impression_projection(resolver, outcome_columns, {})
        rows = _join_impressions(resolver, [*projection.nodes, *get_click_key(resolver)], readers)
        if spec.impressions.clicks:
            click_days = range(days.start, min(days.stop + get_attribution_days(spec), last_day + 1))
            rows = join_clicks(resolver, rows, self._make_reader(spec.impressions.clicks.table, click_days))
        relations: dict[Topic, Relation] = {LOGGED_IMPRESSIONS: rows.map(projection)}

        read_events = {
            feature.event_name for feature in spec.features.values() if isinstance(feature, AggregateFeature)
        }
        for name, events in spec.events.items():
            if (events.length or name in read_events) and any(day in days for day in self.tables[events.table].days):
                relations[EventTopic(name)] = self._read_events(name, days, readers)
        if not has_unique_key(spec) and days.start - 1 in self.tables[spec.impressions.table].days:
            relations[PreviousKeysTopic()] = self._read_keys(resolver, days.start - 1)
        return relations

    def prepare_queries(self, rows: Relation, days: range, extra_columns: Sequence[str]) -> Relation:
        """Join and project unlabelled `rows` of `days`, which have the columns of the ingested main table."""
        readers = self._make_readers(days) | {self.spec.impressions.table: partial(_select_columns, rows)}
        resolver = SourceResolver(make_serving_spec(self.spec), _get_column_types(readers))
        extra_nodes = {name: make_row_node(name, rows.schema.field(name).type) for name in extra_columns}
        projection = make_impression_projection(resolver, make_null_outcome_columns(self.spec), extra_nodes)
        check_fixed_value_types(self.spec, _get_column_types(readers))
        return _join_impressions(resolver, projection.nodes, readers, extra_columns).map(projection)

    def evaluate_sources(self, sources: Iterable[str], day: int, condition: Callable[[pa.Table], Any]) -> pa.Table:
        """Evaluate `sources` on the few rows of `day` that satisfy `condition`, a function of the main table's columns.

        A source that the selected engine cannot evaluate is omitted.
        """
        readers, main_table = self._make_readers(range(day, day + 1)), self.spec.impressions.table
        readers[main_table] = partial(
            _select_columns, scan_table(readers[main_table](None).filter(condition).collect())
        )
        resolver, nodes = SourceResolver(self.spec, _get_column_types(readers)), {}
        for source in sources:
            with suppress(UserError):
                nodes[source] = resolver.resolve_source(source, "features")
        return _join_impressions(resolver, list(nodes.values()), readers).map(partial(evaluate_nodes, nodes)).collect()

    def find_first_affected_day(self, old_exclude: ExcludeConfig, new_exclude: ExcludeConfig) -> int | None:
        """Return the first day with a row that exactly one of the two exclusions matches. Scans the whole log."""
        readers = self._make_readers(None)
        resolver = SourceResolver(self.spec, _get_column_types(readers))
        conditions = (make_inclusion_condition(resolver, exclude) for exclude in (old_exclude, new_exclude))
        affected_day = apply_kernel(keep_where, apply_kernel(pc.xor, *conditions), DAY_NODE)

        def find_first_days(tables: Iterator[pa.Table]) -> Iterator[int | None]:
            return (pc.min(project_rows({DAY_COLUMN: affected_day}, rows)[0]).as_py() for rows in tables)

        first_days = _join_impressions(resolver, [affected_day], readers).execute(find_first_days)
        return min((day for day in first_days if day is not None), default=None)

    def _read_events(self, name: str, days: range, readers: Mapping[str, TableReader]) -> Relation:
        """Join the rows of `spec.events[name]` as if they were impressions with only a user, an item and a time."""
        spec, events = self.spec, self.spec.events[name]
        read_events, value_names = self._add_event_values(name, self._make_reader(events.table, days))
        roles = [(spec.impressions.user, events.user), (spec.impressions.item, events.item)]
        stored_names = {
            column: stored_name for role, stored_name in roles if role and (column := spec.resolve_column(role))
        }
        event_types = {
            column: read_events([stored_name]).schema.types[0] for column, stored_name in stored_names.items()
        }
        resolver = SourceResolver(spec, _get_column_types(readers) | event_types)
        left_columns = {
            resolver.columns[alias][column].name: stored for (alias, column), stored in stored_names.items()
        }
        left_columns |= {TIME_COLUMN: EVENT_TIME, DAY_COLUMN: DAY_COLUMN}
        left_columns |= {value_name: value_name for value_name in value_names}
        columns = make_event_columns(resolver, name)
        columns |= {value_name: make_row_node(value_name, pa.float64()) for value_name in value_names}
        columns |= make_value_columns(resolver, select_event_features(spec, name, reads_own_columns=False))
        rows = join_tables(resolver, columns.values(), read_events, left_columns, readers)
        return rows.map(partial(project_rows, columns))

    def _add_event_values(self, name: str, read_events: TableReader) -> tuple[TableReader, list[str]]:
        """Return a reader of the events' roles and the values that read their own columns, and those values' names."""
        if not (features := select_event_features(self.spec, name, reads_own_columns=True)):
            return read_events, []
        events = self.spec.events[name]
        readers = {events.table: read_events}
        resolver = SourceResolver(make_event_spec(self.spec, name), _get_column_types(readers))
        values = make_value_columns(resolver, features)
        columns = {role: resolver.columns[events.table][role] for role in (events.user, events.item)}
        columns |= {EVENT_TIME: EVENT_TIME_NODE, DAY_COLUMN: DAY_NODE} | values
        rows = _join_impressions(resolver, list(columns.values()), readers).map(partial(project_rows, columns))
        return partial(_select_columns, rows), list(values)

    def _read_keys(self, resolver: SourceResolver, day: int) -> Relation:
        main_table = self.spec.impressions.table
        hashes = make_identity_hashes(self.spec, resolver.columns[main_table].__getitem__)
        columns = {EVENT_TIME: EVENT_TIME_NODE, DAY_COLUMN: DAY_NODE} | hashes
        rows = _join_impressions(resolver, list(columns.values()), self._make_readers(range(day, day + 1)))
        return rows.map(partial(project_rows, columns))

    def _make_reader(self, name: str, days: range | None) -> TableReader:
        return partial(read_ingested_table, self.tables[name], days)

    def _make_readers(self, days: range | None) -> dict[str, TableReader]:
        """Return a reader of each alias's table."""
        table_plans, prunable_tables, readers = build_table_plans(self.spec), find_prunable_tables(self.spec), {}
        for alias, name in self.spec.tables_by_alias.items():
            table = self.tables[name]
            readers[alias] = self._make_reader(name, days if name in prunable_tables else None)
            if not table.path.endswith(table_plans[name].definition_hash):
                # The days are bound to a snapshot of another definition of this table.
                converted_rows = convert_snapshot(readers[alias](None), table.record, table_plans[name])
                readers[alias] = partial(_select_columns, converted_rows)
        return readers


def find_prunable_tables(spec: Spec) -> set[str]:
    """Return the tables that need to be read only for the impressions' days: the main one and the time's source."""
    impressions = spec.impressions
    names = {impressions.table}
    time_column = spec.resolve_column(impressions.time) if impressions.time else None
    if time_column:
        time_table = spec.tables_by_alias[time_column[0]]
        join_keys = [join.on or spec.tables[time_table].key for join in impressions.join if join.table == time_table]
        # All rows of a page take the day of its first. Their matches are in that day only if joined by the page.
        if len(join_keys) == 1 and (not impressions.page or join_keys[0] == [impressions.page]):
            names.add(time_table)
    return names


def _join_impressions(
    resolver: SourceResolver,
    outputs: Sequence[ColumnNode],
    readers: Mapping[str, TableReader],
    extra_columns: Sequence[str] = (),
) -> Relation:
    main_table = resolver.spec.impressions.table
    left_columns = {node.name: name for name, node in resolver.columns[main_table].items()}
    left_columns |= {name: name for name in [EVENT_TIME, TIME_COLUMN, DAY_COLUMN, *extra_columns]}
    return join_tables(resolver, outputs, readers[main_table], left_columns, readers)


def _get_column_types(readers: Mapping[str, TableReader]) -> dict[tuple[str, str], pa.DataType]:
    return {(alias, field.name): field.type for alias, read in readers.items() for field in read(None).schema}


def _select_columns(rows: Relation, names: Sequence[str] | None) -> Relation:
    return rows if names is None else rows.select(names)
