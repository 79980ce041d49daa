"""Detects label leakage: a model input that is computed from its own row's label, outcomes or baseline.

These protect the raw columns that they are computed from. docs/expressions.md lists the exceptions.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from schemas.event_scopes import make_event_spec, reads_event_columns
from schemas.features import ValueAggregateFeature
from schemas.lineage import ColumnLineage, ColumnRef

if TYPE_CHECKING:
    from schemas.spec import Spec

_LABEL, _OUTCOME, _BASELINE = "the label", "an outcome", "the baseline"
_HINTS = {
    _LABEL: "Use `feedback` for earlier clicks. If the label also reads a column that is known before the impression, "
    "list it in impressions.known_before.",
    _OUTCOME: "Use it as the value of `sum`, `mean`, `min` or `max`, or in contexts.numbers. If a derived outcome "
    "also reads a column that is known before the impression, list it in impressions.known_before.",
    _BASELINE: "The model is compared with it, so it is never an input. If it also reads an ordinary column, list "
    "that in impressions.known_before.",
}


class _TableColumn(NamedTuple):
    """A `ColumnRef` that is independent of the alias under which its table is joined."""

    table: str
    name: str
    derive_index: int | None = None


_Leaks = dict[_TableColumn, str]  # What each protected column reveals: a key of `_HINTS`.


def check_label_leaks(spec: Spec) -> None:
    """Raise ValueError if a feature, or a role that features are computed from, reads a protected column."""
    guard, impressions = _LabelGuard(spec), spec.impressions
    for role in ("time", "user", "item", "page", "position"):
        if source := getattr(impressions, role):
            # An id or a time may be extracted from a string that also contains the label, as in `N3-1`.
            include_strings = role == "position" or source == impressions.label
            leaks = guard.find_role_leaks(source, include_strings)
            _require_no_leaks(leaks, f"impressions.{role}: features depend on this column, so it")
    for name, feature in spec.features.items():
        for source in feature.sources:
            _require_no_leaks(guard.find_feature_leaks(source), f"features.{name}: a feature")
        if not isinstance(feature, ValueAggregateFeature):
            continue
        if not feature.of:
            leaks = guard.find_feature_leaks(feature.value_source)
            baselines = {column: kind for column, kind in leaks.items() if kind == _BASELINE}
            _require_no_leaks(baselines, f"features.{name}: a feature")
        elif not reads_event_columns(spec, feature):
            _require_no_leaks(guard.find_feature_leaks(feature.value_source), f"features.{name}: a value of events")
        elif spec.events[feature.of].table == impressions.table:
            # An event would publish the outcome regardless of exclusions and of the attribution window.
            references = ColumnLineage(make_event_spec(spec, feature.of)).find_references(feature.value_source)
            _require_no_leaks(guard.find_column_leaks(references), f"features.{name}: a value of events")


def find_outcome_aggregates(spec: Spec) -> set[str]:
    """Return the features that aggregate a value of impressions which is known only with the label."""
    sources = {
        name: feature.value_source
        for name, feature in spec.features.items()
        if isinstance(feature, ValueAggregateFeature) and not feature.of
    }
    if not sources:
        return set()
    outcome_sources = set(filter(_LabelGuard(spec).find_feature_leaks, set(sources.values())))
    return {name for name, source in sources.items() if source in outcome_sources}


def _require_no_leaks(leaks: _Leaks, subject: str) -> None:
    if leaks:
        column = min(leaks, key=lambda column: column[:2])
        raise ValueError(f"{subject} cannot read {leaks[column]} ('{column.name}'). {_HINTS[leaks[column]]}")


class _LabelGuard:
    """Determines a spec's protected columns, and finds the ones that a source reads."""

    def __init__(self, spec: Spec) -> None:
        impressions, lineage = spec.impressions, ColumnLineage(spec)
        self._spec, self._lineage = spec, lineage
        self._known_before = self._find_references(impressions.known_before)
        self._roles = self._find_references([impressions.time, impressions.user, impressions.item, impressions.page])
        # No exception applies to a column that the spec itself names as an outcome or as the baseline.
        self._declared: _Leaks = {}
        inputs: dict[ColumnRef, str] = {}
        if baseline := impressions.baseline:
            references = lineage.find_references(baseline)
            inputs |= dict.fromkeys(lineage.find_raw_columns(references, self._known_before | self._roles), _BASELINE)
            if spec.resolve_column(baseline):
                self._declared |= dict.fromkeys(map(self._to_table_column, references), _BASELINE)
        for outcome in impressions.outcomes:
            references = lineage.find_references(outcome)
            self._declared |= dict.fromkeys(map(self._to_table_column, references), _OUTCOME)
            if lineage.find_raw_columns(references, self._known_before):
                inputs |= dict.fromkeys(self._find_label_outcomes(outcome), _OUTCOME)
        if impressions.label:
            inputs |= dict.fromkeys(self._find_label_outcomes(impressions.label), _LABEL)
        self._inputs = {self._to_table_column(column): kind for column, kind in inputs.items()}
        for join in impressions.join:
            table = spec.tables[join.table]
            key = [lineage.get_columns(join.name)[name.lower()] for name in table.key]
            kinds = [_LABEL] if impressions.clicks and impressions.clicks.table == join.table else []
            kinds += [inputs[column] for column in lineage.find_raw_columns(key) if column in inputs]
            # With a label such as `clicks.id IS NOT NULL`, every column of the table leaks it by being null or not.
            for name in [*table.input_column_names, "_file"] if kinds else ():
                self._inputs[_TableColumn(join.table, name)] = max(kinds)

    def find_role_leaks(self, source: str, include_strings: bool) -> _Leaks:
        leaks = self._find_leaks(self._lineage.find_references(source), stop_at=self._known_before)
        return {
            column: kind
            for column, kind in leaks.items()
            if include_strings or column in self._declared or not self._is_string(column)
        }

    def find_feature_leaks(self, source: str) -> _Leaks:
        return self.find_column_leaks(self._lineage.find_references(source))

    def find_column_leaks(self, columns: set[ColumnRef]) -> _Leaks:
        return self._find_leaks(columns, stop_at=self._known_before | self._roles)

    def _find_leaks(self, columns: set[ColumnRef], stop_at: set[ColumnRef]) -> _Leaks:
        leaks = self._select_read_columns(self._inputs, columns, stop_at)
        return leaks | self._select_read_columns(self._declared, columns, set()) if self._declared else leaks

    def _select_read_columns(self, protected: _Leaks, columns: set[ColumnRef], stop_at: set[ColumnRef]) -> _Leaks:
        join_keys = [key for column in columns - stop_at for key in self._lineage.find_join_keys(column.alias)]
        walked = self._lineage.walk_columns([*columns, *join_keys], stop_at)
        read_columns = (self._to_table_column(column) for column, _ in walked)
        return {column: protected[column] for column in read_columns if column in protected}

    def _find_label_outcomes(self, label: str) -> set[ColumnRef]:
        """Return a label's or outcome's raw inputs, except roles, `known_before`, identifiers and thresholds."""
        lineage, impressions = self._lineage, self._spec.impressions
        references = lineage.find_references(label)
        inputs = lineage.find_raw_columns(references)
        if inputs and not lineage.find_raw_columns(references, self._known_before):
            raise ValueError(f"impressions.known_before: must not list every input of the label '{label}'.")
        if len(inputs) < 2:
            return inputs
        from schemas.label_terms import find_label_terms

        exempt_columns = self._known_before | self._roles
        key_and_position = self._find_references([*impressions.key, impressions.position])
        identifiers = lineage.find_raw_columns(self._roles | key_and_position)
        outcomes, measurements, thresholds = set(), set(), set()
        for term in find_label_terms(lineage, self._to_expression(label)):
            columns = lineage.find_raw_columns(term.columns, exempt_columns)
            columns = (columns - identifiers) or columns
            outcomes |= columns
            term_measurements = columns & lineage.find_raw_columns(term.columns - term.thresholds, exempt_columns)
            if term_measurements and term.thresholds:
                measurements |= term_measurements
                thresholds |= columns - term_measurements
        return (outcomes - (thresholds - measurements)) or inputs

    def _to_expression(self, source: str) -> str:
        """Quote `source` if it is a column name, which may contain any character. An expression is unchanged."""
        column = self._spec.resolve_column(source)
        if not column:
            return source
        identifiers = (source,) if column[1] == source else column
        return ".".join(f"`{name.replace('`', '``')}`" for name in identifiers)

    def _find_references(self, sources: Iterable[str | None]) -> set[ColumnRef]:
        return {column for source in sources if source for column in self._lineage.find_references(source)}

    def _to_table_column(self, column: ColumnRef) -> _TableColumn:
        return _TableColumn(self._spec.tables_by_alias[column.alias], column.name, column.derive_index)

    def _is_string(self, column: _TableColumn) -> bool:
        return column.name == "_file" or "string" in self._spec.tables[column.table].columns.get(column.name, "")
