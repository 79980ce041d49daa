"""Replaces columns and subexpressions in a spec's sources. The rest of each expression keeps its text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from sqlglot import exp

from schemas.expressions import find_column_paths
from schemas.lineage import ColumnLineage, ColumnRef
from schemas.sql_parser import get_span, get_token_span, parse_expression

if TYPE_CHECKING:
    from schemas.spec import Spec

_Replacement = tuple[int, int, str]  # The start offset, the end offset and the new text.


class _NotInlinableError(Exception):
    """A `derive` expression reads a column that the ingested table does not have, such as `_file`."""


class SourceSubstitution:
    """Replaces each source in the keys of `replacements` by the SQL in its value, however it is spelled.

    A derived column that reads a replaced column is inlined, unless it also reads a column that is not stored.
    """

    def __init__(self, spec: Spec, replacements: Mapping[str, str]) -> None:
        self._spec, self._lineage = spec, ColumnLineage(spec)
        self._replacements = {self.normalize(source): sql for source, sql in replacements.items()}

    def normalize(self, source: str) -> ColumnRef | exp.Expr:
        """Return a value that is equal for sources that differ only in case, spacing or qualification."""
        if self._spec.resolve_column(source):
            (column,) = self._lineage.find_references(source)
            return column
        return self._normalize_node(parse_expression(source).unnest(), None)

    def apply(self, source: str) -> str:
        if self._spec.resolve_column(source):
            (column,) = self._lineage.find_references(source)
            return self._replace_column(column) or source
        return _splice(source, list(self._find_replacements(source, parse_expression(source), None)))

    def _replace_column(self, column: ColumnRef) -> str | None:
        """Return the SQL that replaces `column`, or None if it is unchanged."""
        if column in self._replacements:
            return self._replacements[column]
        expression = self._lineage.get_expression(column)
        if expression is None or not self._reads_replaced_source(expression, column):
            return None
        try:
            return self._inline_column(column)
        except _NotInlinableError:
            return None

    def _reads_replaced_source(self, expression: str, derived: ColumnRef) -> bool:
        nodes = (self._normalize_node(node, derived) for node in parse_expression(expression).walk())
        return any(
            node in self._replacements or (isinstance(node, ColumnRef) and self._replace_column(node)) for node in nodes
        )

    def _inline_column(self, derived: ColumnRef) -> str:
        expression = self._lineage.get_expression(derived)
        assert expression is not None
        replacements = list(self._find_replacements(expression, parse_expression(expression), derived))
        return f"({_splice(expression, replacements)}\n)"  # The newline ends a trailing comment.

    def _find_replacements(self, text: str, node: exp.Expr, derived: ColumnRef | None) -> Iterator[_Replacement]:
        """`derived` is the column whose expression is `text`. Its references are then rewritten for the joined row."""
        normalized = self._normalize_node(node, derived)
        if isinstance(normalized, ColumnRef):
            if sql := self._replace_column(normalized) or (derived and self._format_reference(normalized)):
                yield *_get_reference_span(text, node, normalized), sql
        elif normalized in self._replacements and (span := get_span(node)):
            yield *span, self._replacements[normalized]
        elif derived and isinstance(node, exp.Star):
            raise _NotInlinableError
        else:
            for child in node.iter_expressions():
                yield from self._find_replacements(text, child, derived)

    def _normalize_node(self, node: exp.Expr, derived: ColumnRef | None) -> ColumnRef | exp.Expr:
        """Return the column that `node` references or, for any other node, a copy with qualified column names."""
        if column := self._resolve_node(node, derived):
            return column
        normalized = node.copy()
        for original, copy in list(zip(node.find_all(exp.Column), normalized.find_all(exp.Column), strict=True)):
            if column := self._resolve_node(original, derived):
                fields = [part.name.lower() for part in original.parts[_count_name_parts(original, column) :]]
                copy.replace(exp.column(repr([column, fields])))
        return normalized

    def _resolve_node(self, node: exp.Expr, derived: ColumnRef | None) -> ColumnRef | None:
        if not isinstance(node, exp.Column):
            return None
        path = next(find_column_paths(node), ())
        columns = self._lineage.resolve_paths([path] if path else [], derived)
        return next((column for column in columns if column.name.lower() in path[:2]), None)

    def _format_reference(self, column: ColumnRef) -> str:
        # The qualified name is preferred, because a lambda parameter may shadow the other.
        for parts in ([column.alias, column.name], [column.name]):
            if self._lineage.resolve_paths([tuple(part.lower() for part in parts)]) == {column}:
                return ".".join(f"`{part.replace('`', '``')}`" for part in parts)
        raise _NotInlinableError


def _count_name_parts(node: exp.Column, column: ColumnRef) -> int:
    """Return 1 for `column`, and 2 for `alias.column` or `alias['column']`. Later parts are struct fields."""
    return 1 if node.parts[0].name.lower() == column.name.lower() else 2


def _get_reference_span(text: str, node: exp.Expr, column: ColumnRef) -> tuple[int, int]:
    assert isinstance(node, exp.Column)
    start, part_count = get_token_span(node.parts[0])[0], _count_name_parts(node, column)
    if part_count <= len(node.parts):
        return start, get_token_span(node.parts[part_count - 1])[1]
    assert node.parent
    return start, text.index("]", get_token_span(node.parent.expressions[0])[1]) + 1


def _splice(text: str, replacements: list[_Replacement]) -> str:
    for start, end, sql in sorted(replacements, reverse=True):
        text = f"{text[:start]} {sql}{text[end:]}" if text[:start][-1:].isalnum() else text[:start] + sql + text[end:]
    return text
