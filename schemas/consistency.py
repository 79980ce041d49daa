"""Validation across the sections of a spec. No data file is read.

Each check raises ValueError with a message of the form `key.path: problem`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from schemas.errors import format_suggestion
from schemas.event_scopes import find_columns_without_events, make_event_spec, reads_event_columns
from schemas.features import (
    MAX_WINDOW,
    AggregateFeature,
    BaseNumericFeature,
    CalendarFeature,
    PageSizeFeature,
    ValueAggregateFeature,
    VectorFeature,
    get_similarity_names,
)
from schemas.fixed_values import find_fixed_sources
from schemas.impressions import BUILTIN_CONTEXTS
from schemas.label_guard import check_label_leaks
from schemas.lineage import ColumnLineage
from schemas.manifest import LABEL_COLUMN, get_outcome_column
from schemas.reserved_names import is_reserved_output_name, is_reserved_raw_name
from schemas.timing import parse_duration

if TYPE_CHECKING:
    from schemas.spec import Spec

_CONDITION_KEYS = ("impressions.predict", "exclude.where")


def check_consistency(spec: Spec) -> None:
    """Check that every reference resolves, and that each key has the keys that it depends on."""
    for check in (
        _check_tables, _check_joins, _check_roles, _check_labels, _check_events, _check_durations, _check_features,
        _check_output_names, _check_contexts, _check_similarities,
    ):  # fmt: skip
        check(spec)


def check_safety(spec: Spec) -> None:
    """Run the checks that a later release may tighten. A bundle's spec skips them, so that the bundle stays usable."""
    _check_reserved_names(spec)
    # These run last, so that any other error is reported without importing SQLGlot.
    _check_expressions(spec)
    _check_event_aggregates(spec)
    check_label_leaks(spec)
    _check_fixed_values(spec)


def _require(condition: object, key: str, message: str) -> None:
    if not condition:
        raise ValueError(f"{key}: {message}")


def _require_choice(name: str, choices: Collection[str], key: str, description: str) -> None:
    if name not in choices:
        raise ValueError(f"{key}: '{name}' is not {description}. {format_suggestion(name, choices)}")


def _require_table_columns(spec: Spec, table: str, names: Iterable[str], key: str) -> None:
    for name in names:
        _require_choice(name, spec.tables[table].column_names, key, f"a column of table '{table}'")


def _require_joined_column(spec: Spec, reference: str, key: str) -> str:
    """Return the alias of the table that has the column `reference`."""
    if column := spec.resolve_column(reference):
        return column[0]
    hint = format_suggestion(reference, (name for _, name in spec.joined_columns))
    raise ValueError(f"{key}: '{reference}' is not a column of the joined tables. {hint}")


def _require_identifier(name: str, key: str) -> None:
    _require(re.fullmatch(r"[^\W\d_]\w*", name), key, "the name must be a letter followed by letters, digits or _.")


def _require_timestamped_table(spec: Spec, table: str, key: str) -> None:
    _require_choice(table, spec.tables, f"{key}.table", "a table")
    _require(spec.tables[table].time, f"tables.{table}.time", f"{key} requires this timestamp column.")
    _require(spec.impressions.time, key, "requires impressions.time.")


def _check_tables(spec: Spec) -> None:
    for name, table in spec.tables.items():
        _require_identifier(name, f"tables.{name}")
        _require_table_columns(spec, name, filter(None, [*table.key, table.time, table.valid_from]), f"tables.{name}")


def _check_joins(spec: Spec) -> None:
    impressions = spec.impressions
    _require_choice(impressions.table, spec.tables, "impressions.from", "a table")
    for join in impressions.join:
        _require_choice(join.table, spec.tables, "impressions.join", "a table")
    earlier_aliases = [impressions.table]
    for join in impressions.join:
        table, key = spec.tables[join.table], f"impressions.join ({join.name})"
        join_columns = join.on or table.key
        _require(join.name not in earlier_aliases, key, "this alias is already in use. Set another with `as`.")
        _require(table.key, f"tables.{join.table}.key", "a joined table requires a key.")
        _require(len(join_columns) == len(table.key), key, f"`on` requires one column for each of {table.key}.")
        _require(impressions.time or not table.valid_from, key, "`valid_from` requires impressions.time.")
        for column in join_columns:
            alias = _require_joined_column(spec, column, key)
            _require(alias in earlier_aliases, key, f"no earlier table has '{column}'. Set the join column with `on`.")
        earlier_aliases.append(join.name)


def _check_roles(spec: Spec) -> None:
    impressions = spec.impressions
    _require_table_columns(spec, impressions.table, impressions.key, "impressions.key")
    _require_table_columns(spec, impressions.table, filter(None, [impressions.page]), "impressions.page")
    for key, source in _list_sources(spec):
        if source.isidentifier() and source.lower() not in ("true", "false", "null") and key not in _CONDITION_KEYS:
            _require_joined_column(spec, source, key)
    for column in impressions.known_before:
        _require_joined_column(spec, column, "impressions.known_before")
    listed_columns = [("keep", name) for name in impressions.keep]
    listed_columns += [("outcomes", name) for name in impressions.outcomes]
    for role, reference in [("user", impressions.user), ("item", impressions.item), *listed_columns]:
        if reference:
            _require_joined_column(spec, reference, f"impressions.{role}")
    if impressions.time:
        time_alias = _require_joined_column(spec, impressions.time, "impressions.time")
        for join in (join for join in impressions.join if join.name == time_alias):
            table = spec.tables[join.table]
            source_aliases = {_require_joined_column(spec, column, "") for column in join.on or table.key}
            message = "its table must be joined directly to the main table, without `valid_from`."
            _require(source_aliases == {impressions.table} and not table.valid_from, "impressions.time", message)


def _check_labels(spec: Spec) -> None:
    impressions, clicks = spec.impressions, spec.impressions.clicks
    _require((impressions.label is None) != (clicks is None), "impressions", "set either `label` or `clicks`.")
    if clicks:
        _require_timestamped_table(spec, clicks.table, "impressions.clicks")
        _require_table_columns(spec, clicks.table, clicks.on, "impressions.clicks.on")
        for column in clicks.on:
            _require_joined_column(spec, column, "impressions.clicks.on")
    _require(impressions.user or not spec.exclude.users, "exclude.users", "requires impressions.user.")
    _require(impressions.time or not spec.exclude.days, "exclude.days", "requires impressions.time.")


def _check_events(spec: Spec) -> None:
    for name, events in spec.events.items():
        key = f"events.{name}"
        is_valid_name = re.fullmatch(r"[a-z][a-z0-9]*", name) and name not in BUILTIN_CONTEXTS
        _require(is_valid_name, key, "the name must be lower-case letters and digits, and not a built-in context.")
        _require(spec.impressions.user and spec.impressions.item, key, "requires impressions.user and .item.")
        _require_timestamped_table(spec, events.table, key)
        _require_table_columns(spec, events.table, [events.user], f"{key}.user")
        _require_table_columns(spec, events.table, [events.item], f"{key}.item")


def _check_durations(spec: Spec) -> None:
    history, clicks, schedule = spec.history, spec.impressions.clicks, spec.schedule
    durations = {
        "history.refresh": history.refresh,
        "history.expiry": history.expiry,
        "impressions.clicks.window": clicks.window if clicks else None,
        "history.lag": history.lag,
    }
    for name, feature in spec.features.items():
        if isinstance(feature, AggregateFeature):
            durations |= {f"features.{name}.{key}": getattr(feature, key) for key in ("half_life", "refresh")}
            durations |= {f"features.{name}.window.{index}": window for index, window in enumerate(feature.window)}
    unit = "time duration, such as 1h" if spec.impressions.time else "row count, such as 1000rows (no impressions.time)"
    for key, duration in durations.items():
        if duration is not None:
            _require(parse_duration(duration) or key == "history.lag", key, "the duration must be positive.")
            _require(
                duration == "0" or duration.endswith("rows") != schedule.has_timestamps, key, f"expected a {unit}."
            )
    if history.expiry:
        message = "expected a multiple of 1d or, in a log without timestamps, of history.refresh."
        _require(parse_duration(history.expiry) % schedule.day_length == 0, "history.expiry", message)


def _check_features(spec: Spec) -> None:
    for name, feature in spec.features.items():
        key = f"features.{name}"
        _require_identifier(name, key)
        if isinstance(feature, PageSizeFeature) or (isinstance(feature, BaseNumericFeature) and feature.in_page):
            _require(spec.impressions.page, key, "requires impressions.page.")
        _require(spec.impressions.time or not isinstance(feature, CalendarFeature), key, "requires impressions.time.")
        if isinstance(feature, AggregateFeature):
            _check_aggregate(spec, feature, key)
    selectable_names = [*spec.features, *(column.name for column in spec.columns)]
    for name in spec.model.features or ():
        _require_choice(name, selectable_names, "model.features", "a feature")


def _check_aggregate(spec: Spec, feature: AggregateFeature, key: str) -> None:
    if feature.event_name is not None:
        _require_choice(feature.event_name, spec.events, f"{key}.of", "an entry of `events`")
    if isinstance(feature, ValueAggregateFeature) and feature.function in ("min", "max"):
        _require(not feature.half_life, key, f"`{feature.function}` cannot have `half_life`. Use `window`.")
    for option in ("half_life", "recency"):
        message = f"`{option}` reads all history, so it cannot be combined with `window`. Use two features."
        _require(not (feature.window and getattr(feature, option, None)), key, message)
    lengths = [parse_duration(window) for window in feature.window]
    _require(len(set(lengths)) == len(lengths), f"{key}.window", f"{feature.window} lists a duration twice.")
    message = f"the limit is {MAX_WINDOW}. Omit `window` to aggregate all history."
    _require(max(lengths, default=0) <= parse_duration(MAX_WINDOW), f"{key}.window", message)


def _check_event_aggregates(spec: Spec) -> None:
    for name, feature in spec.features.items():
        if not (isinstance(feature, ValueAggregateFeature) and feature.of):
            continue
        key, table, is_own = f"features.{name}", spec.events[feature.of].table, reads_event_columns(spec, feature)
        value, own_names = feature.value_source, spec.tables[table].column_names
        scope = make_event_spec(spec, feature.of) if is_own else spec
        if not scope.resolve_column(value):
            names = [*own_names, *(column for _, column in spec.joined_columns)]
            if value.isidentifier():
                _require_choice(value, names, key, f"a column of table '{table}' or of the joined tables")
            _check_expression(value, key, [table, *spec.tables_by_alias, *names])
            joined_names = {column.name for column in ColumnLineage(spec).find_references(value)} - set(own_names)
            message = f"'{value}' reads both table '{table}' and the joined tables. Use only one of them."
            _require(not (is_own and joined_names), key, message)
        for source in feature.sources if is_own else [*feature.sources, feature.value_source]:
            if columns_without_events := find_columns_without_events(spec, source):
                raise ValueError(
                    f"{key}: the events of '{feature.of}' do not have '{columns_without_events[0].name}'. Use the "
                    f"user, the item, or columns of tables that are joined on them. A value may also be from '{table}'."
                )


def _check_output_names(spec: Spec) -> None:
    """Check that the feature table's column names are unique. Spark and Delta compare them case-insensitively."""
    outputs = [(name, "impressions.key") for name in spec.impressions.key]
    outputs += [(name, "impressions.keep") for name in spec.impressions.keep]
    outputs += [(name, f"features.{column.feature}") for column in spec.columns for name in column.stored_names]
    outputs += [(get_outcome_column(name), "impressions.outcomes") for name in spec.impressions.outcomes]
    descriptions_by_name = {LABEL_COLUMN: "the label"}
    for name, key in outputs:
        conflict = descriptions_by_name.get(name.lower())
        message = f"the column '{name}' conflicts with {conflict} (names are case-insensitive). Rename one of them."
        _require(not conflict, key, message)
        descriptions_by_name[name.lower()] = f"'{name}' of {key}"


def _check_contexts(spec: Spec) -> None:
    impressions, contexts = spec.impressions, spec.contexts
    _require(impressions.page or not contexts.page, "contexts.page", "requires impressions.page.")
    _require(impressions.user or not (contexts.clicked or contexts.unclicked), "contexts", "requires impressions.user.")
    if spec.context_lengths:
        _require(impressions.item, "contexts", "requires impressions.item.")
        _require(contexts.fields, "contexts.fields", "list the features that describe an item.")
    static_features = [
        name for name, feature in spec.features.items() if not isinstance(feature, AggregateFeature | PageSizeFeature)
    ]
    for name in contexts.fields:
        _require_choice(
            name, static_features, "contexts.fields", "a static feature (list aggregates under contexts.numbers)"
        )
    numeric_columns = [column.name for column in spec.columns if column.kind == "number"]
    for name in contexts.numbers:
        choices = [*numeric_columns, *impressions.outcomes]
        _require_choice(name, choices, "contexts.numbers", "a numeric column or an outcome")
    for name in spec.context_outcomes:
        message = f"'{name}' is both an outcome and a feature or its column. Rename the feature."
        _require(name not in [*spec.features, *numeric_columns], "contexts.numbers", message)


def _check_similarities(spec: Spec) -> None:
    for name, feature in spec.features.items():
        if isinstance(feature, VectorFeature) and feature.similarity:
            message = f"requires a positive contexts.clicked, and '{name}' in contexts.fields."
            _require(name in spec.similarity_features, f"features.{name}.similarity", message)
    for name in spec.similarity_features:
        for column in get_similarity_names(name):
            message = f"'{column}' is computed from a context, so it cannot be stored in one. Remove it."
            _require(column not in spec.contexts.numbers, "contexts.numbers", message)


def _check_fixed_values(spec: Spec) -> None:
    for name, feature in spec.features.items():
        if getattr(feature, "serve_as", None) is not None:
            key = f"features.{name}.serve_as"
            message = "a context field describes the item, so it cannot be fixed. Remove it from contexts.fields."
            _require(name not in spec.contexts.fields, key, message)
            message = "all items of a scored page would tie. Remove `in_page`."
            _require(not getattr(feature, "in_page", False), key, message)
    find_fixed_sources(spec)


def _check_reserved_names(spec: Spec) -> None:
    features = list(spec.features)
    for alias, table in spec.tables_by_alias.items():
        _require(not is_reserved_raw_name(alias), "impressions.join", f"the alias '{alias}' is reserved.")
        for name in spec.tables[table].column_names:
            message = f"the column name '{name}' is reserved (names are case-insensitive). Rename the column."
            _require(not is_reserved_raw_name(name), f"tables.{table}", message)
    for role in ("key", "keep"):
        for name in getattr(spec.impressions, role):
            is_reserved = is_reserved_output_name(name, features) or (role, name) == ("key", "score")
            message = f"the column name '{name}' is reserved in the output. Copy it to another name with `derive`."
            _require(not is_reserved, f"impressions.{role}", message)


def _list_sources(spec: Spec) -> Iterator[tuple[str, str]]:
    """Yield (spec key, source) for each column or expression that is evaluated on the joined row."""
    for role in ("position", "label", "predict", "weight", "baseline"):
        if source := getattr(spec.impressions, role):
            yield f"impressions.{role}", source
    yield from (("exclude.where", source) for source in spec.exclude.where)
    for name, feature in spec.features.items():
        yield from ((f"features.{name}", source) for source in feature.sources)
        if isinstance(feature, ValueAggregateFeature) and not feature.of:
            yield f"features.{name}", feature.value_source


def _check_expressions(spec: Spec) -> None:
    for table_name, table in spec.tables.items():
        columns = [*table.input_column_names, "_file"]
        for name, expression in table.derive.items():
            if not (expression.isidentifier() and expression in columns):
                _check_expression(expression, f"tables.{table_name}.derive.{name}", [*columns, "*"])
            columns.append(name)
    columns = [*spec.tables_by_alias, *(name for _, name in spec.joined_columns)]
    for key, source in _list_sources(spec):
        if not spec.resolve_column(source):
            _check_expression(source, key, columns)


def _check_expression(expression: str, key: str, columns: Collection[str]) -> None:
    from schemas.expressions import check_expression

    try:
        check_expression(expression, columns)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None
