"""What an aggregate of an event table can read: that table's own columns, or the user, the item and their tables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from schemas.features import ValueAggregateFeature
from schemas.lineage import ColumnLineage, ColumnRef

if TYPE_CHECKING:
    from schemas.spec import Spec


def make_event_spec(spec: Spec, event_name: str) -> Spec:
    """Return a spec for resolving sources, whose joined row is a row of the table of `spec.events[event_name]`."""
    impressions = spec.impressions.model_copy(update={"table": spec.events[event_name].table, "join": []})
    return spec.model_copy(update={"impressions": impressions})


def reads_event_columns(spec: Spec, feature: ValueAggregateFeature) -> bool:
    """Whether the value names a column of its event table. It is then resolved in that table alone."""
    if not feature.of:
        return False
    return bool(ColumnLineage(make_event_spec(spec, feature.of)).find_references(feature.value_source))


def find_columns_without_events(spec: Spec, source: str) -> list[ColumnRef]:
    """Return the columns of the joined row that `source` reads and that an event does not have."""
    lineage, impressions = ColumnLineage(spec), spec.impressions
    roles = {column for role in (impressions.user, impressions.item) for column in lineage.find_references(role or "")}

    def is_available(column: ColumnRef) -> bool:
        join_keys = list(lineage.find_join_keys(column.alias))
        return column in roles or (bool(join_keys) and all(map(is_available, join_keys)))

    return [column for column in lineage.find_references(source) if not is_available(column)]
