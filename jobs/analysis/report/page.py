"""The data model of a report, and its rendering as one self-contained HTML file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import resources
from typing import Literal, NamedTuple

import jinja2
from markupsafe import Markup

from ctr_models.common import files
from ctr_models.metrics.intervals import ConfidenceInterval
from jobs.analysis.report.text import format_table

UNDEFINED = "-"


def format_number(value: float | None, format_spec: str = ".4f") -> str:
    return UNDEFINED if value is None else format(value, format_spec)


def format_interval(interval: ConfidenceInterval | None, format_spec: str = ".4f") -> str:
    if interval is None or interval.low is None:
        return UNDEFINED
    return f"{format_number(interval.low, format_spec)} to {format_number(interval.high, format_spec)}"


def format_difference(interval: ConfidenceInterval | None) -> str:
    if interval is None:
        return UNDEFINED
    return f"{interval.value:+.4f} ({'no interval' if interval.low is None else format_interval(interval, '+.4f')})"


@dataclass
class MarkedCell:
    """A table cell that is colored if it shows a significant difference."""

    text: str
    mark: Literal["better", "worse", ""] = ""

    def __str__(self) -> str:
        return self.text


@dataclass
class BarCell:
    """A table cell with a bar behind its text, which fills `fraction` of the cell's width."""

    text: str
    fraction: float

    def __str__(self) -> str:
        return self.text


def make_bar_cells(values: Sequence[float | None], format_spec: str = ".4f", origin: float = 0) -> list[BarCell]:
    """Scale the bars so that the largest value fills its cell, and a value of `origin` or less has none."""
    lengths = [0 if value is None else max(value - origin, 0) for value in values]
    max_length = max(lengths, default=0) or 1
    return [
        BarCell(format_number(value, format_spec), length / max_length)
        for value, length in zip(values, lengths, strict=True)
    ]


@dataclass
class ReportTable:
    columns: Mapping[str, Sequence[str | BarCell | MarkedCell]]  # By header.
    title: str = ""
    note: str = ""
    text_column_count: int = 1  # These leading columns are left-aligned; the rest are numeric.

    @property
    def rows(self) -> list[tuple[str | BarCell | MarkedCell, ...]]:
        return list(zip(*self.columns.values(), strict=True))

    def to_text(self) -> str:
        alignments = "<" * self.text_column_count + ">" * (len(self.columns) - self.text_column_count)
        return format_table(self.rows, alignments, list(self.columns))


@dataclass
class Chart:
    title: str
    svg: Markup
    legend: dict[str, str] = field(default_factory=dict)  # Colors by line name.
    note: str = ""


@dataclass
class CodeBlock:
    title: str
    code: str
    note: str = ""


class Tile(NamedTuple):
    """A headline number at the top of a report."""

    label: str
    value: str
    note: str


@dataclass
class ReportSection:
    title: str
    cards: Sequence[ReportTable | Chart | CodeBlock]  # Laid out in a grid.
    note: str = ""


@dataclass
class ReportPage:
    title: str
    subtitle: str
    tiles: list[Tile]
    sections: list[ReportSection]
    warnings: list[str] = field(default_factory=list)

    def write_html(self, location: str) -> None:
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
        template = environment.from_string(resources.read_text("jobs.analysis.report", "page.html", encoding="utf-8"))
        files.write_bytes(location, template.render(page=self, now=datetime.now(UTC)).encode())
