"""Properties of `impressions.key` that determine how duplicate impressions are detected."""

from schemas.lineage import ColumnLineage
from schemas.spec import Spec


def has_unique_key(spec: Spec) -> bool:
    """Whether the key includes the row number (and, with `explode`, the element number), so that it cannot repeat."""
    table = spec.tables[spec.impressions.table]
    numbering_columns = {table.row_number, table.element_number} if table.explode else {table.row_number}
    return numbering_columns <= set(spec.impressions.key) - set(table.derive)


def has_surrogate_key(spec: Spec) -> bool:
    """Whether the key may be an id that is never reused. A key that includes the user recurs when the user returns."""
    includes_user = _find_main_columns(spec, spec.impressions.user) & set(spec.impressions.key)
    return bool(get_identity_columns(spec)) and not includes_user


def get_identity_columns(spec: Spec) -> list[str]:
    """Return the main table's non-key columns that determine the user, the item, the page and the position."""
    impressions = spec.impressions
    sources = (impressions.user, impressions.item, impressions.page, impressions.position)
    return sorted({name for source in sources for name in _find_main_columns(spec, source)} - set(impressions.key))


def _find_main_columns(spec: Spec, source: str | None) -> set[str]:
    """Return the main table's columns that `source` reads, directly or as join keys."""
    lineage = ColumnLineage(spec)
    columns = lineage.find_references(source) if source else set()
    columns |= {key for column in columns for key in lineage.find_join_keys(column.alias)}
    return {column.name for column in columns if column.alias == spec.impressions.table}
