"""Plain-text tables for terminal output."""

import io
import sys
from collections.abc import Iterable, Sequence

lazy from rich.console import Console
lazy from rich.table import Column, Table


def format_table(rows: Iterable[Sequence[object]], alignments: str, headers: Sequence[str] = ()) -> str:
    """Align `rows` in columns. `alignments` has "<" (left) or ">" (right) for each column.

    Cells are literal text: they are never wrapped, truncated or parsed as markup.
    """
    columns = [Column(justify="left" if alignment == "<" else "right") for alignment in alignments]
    table = Table(*columns, box=None, show_header=False, pad_edge=False)
    for row in [headers, *rows] if headers else rows:
        table.add_row(*(_replace_unprintable(str(cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=sys.maxsize, color_system=None, markup=False, emoji=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _replace_unprintable(text: str) -> str:
    """Replace the line breaks and terminal control codes that a logged value may contain with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)
