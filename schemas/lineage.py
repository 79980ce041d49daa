"""Column lineage: traces a source through `derive`, `explode` and joins to the columns of the raw files."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from schemas.expressions import ColumnPath
    from schemas.spec import Spec


class ColumnRef(NamedTuple):
    """A column of the main table or of a joined table."""

    alias: str
    name: str
    derive_index: int | None = None
    """The index of its `derive` entry, which may shadow an input column of the same name. None for an input column."""


class ColumnLineage:
    """Resolves the columns that a spec's sources read. A source is a column name or a Spark SQL expression."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def get_columns(self, alias: str, before: int | None = None) -> dict[str, ColumnRef]:
        """Return a table's ingested columns by lower-cased name.

        With `before`, return the columns that are visible to the `derive` entry at that index instead.
        """
        table = self._spec.tables[self._spec.tables_by_alias[alias]]
        names = [*table.input_column_names, "_file"]
        columns = [ColumnRef(alias, name) for name in names if before is not None or name in table.column_names]
        columns += [ColumnRef(alias, name, index) for index, name in enumerate(list(table.derive)[:before])]
        return {column.name.lower(): column for column in columns}

    def get_expression(self, column: ColumnRef) -> str | None:
        """Return the `derive` expression of `column`, or None if it is not derived."""
        table = self._spec.tables[self._spec.tables_by_alias[column.alias]]
        return None if column.derive_index is None else table.derive[column.name]

    def resolve_paths(self, paths: Iterable[ColumnPath], derived: ColumnRef | None = None) -> set[ColumnRef]:
        """Resolve column paths in the scope of the joined row, or of the `derive` entry for `derived`."""
        return {column for path in paths for column in self._resolve_path(path, derived)}

    def _resolve_path(self, path: ColumnPath, derived: ColumnRef | None) -> Iterable[ColumnRef]:
        aliases = [derived.alias] if derived else list(self._spec.tables_by_alias)
        tables = {alias: self.get_columns(alias, derived and derived.derive_index) for alias in aliases}
        if path == ("*",):
            return [column for columns in tables.values() for column in columns.values()]
        for columns in tables.values():
            if path[0] in columns:
                return [columns[path[0]]]
        # An alias can be used as a struct of its table's columns. Of aliases that differ only in case, the first wins.
        columns = {} if derived else next((tables[alias] for alias in aliases if alias.lower() == path[0]), {})
        return [columns[path[1]]] if len(path) > 1 and path[1] in columns else columns.values()

    def find_references(self, source: str, derived: ColumnRef | None = None) -> set[ColumnRef]:
        """Return the columns that `source` references directly. `derived` selects the scope, as in `resolve_paths`."""
        if not derived and (column := self._spec.resolve_column(source)):
            alias, name = column
            return {self.get_columns(alias)[name.lower()]}
        if source.isidentifier():
            return self.resolve_paths([(source.lower(),)], derived)
        from schemas.expressions import find_column_paths, parse_expression

        return self.resolve_paths(find_column_paths(parse_expression(source)), derived)

    def find_raw_columns(self, columns: Iterable[ColumnRef], stop_at: Collection[ColumnRef] = ()) -> set[ColumnRef]:
        """Return the raw columns that `columns` are computed from. The traversal skips the columns in `stop_at`."""
        return {column for column, is_raw in self.walk_columns(columns, stop_at) if is_raw}

    def walk_columns(
        self, columns: Iterable[ColumnRef], stop_at: Collection[ColumnRef] = ()
    ) -> Iterator[tuple[ColumnRef, bool]]:
        """Yield `columns` and all that they are computed from, except `stop_at`, each with whether it is raw."""
        visited, pending = set(stop_at), list(columns)
        while pending:
            if (column := pending.pop()) in visited:
                continue
            visited.add(column)
            table = self._spec.tables[self._spec.tables_by_alias[column.alias]]
            if (expression := self.get_expression(column)) is not None:
                pending += self.find_references(expression, column)
            elif column.name in table.explode:
                pending.append(ColumnRef(column.alias, table.explode[column.name]))
            yield column, expression is None and column.name not in table.explode

    def find_join_keys(self, alias: str) -> Iterator[ColumnRef]:
        """Yield the columns that the join for `alias` matches on, then recursively those of the joins before it."""
        for join in self._spec.impressions.join:
            if join.name == alias:
                for name in join.on or self._spec.tables[join.table].key:
                    for column in self.find_references(name):
                        yield column
                        yield from self.find_join_keys(column.alias)
