"""Charts as inline SVG, with labels as text elements and not as paths."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ctr_models.metrics.intervals import ConfidenceInterval
from jobs.analysis.report.page import Chart

COLORS = ("#2563eb", "#ea7317", "#0f9d76", "#c2379b", "#7c5cdb", "#8a6d1d", "#0aa2c9", "#d12f2f")
_DARK_GRAY, _LIGHT_GRAY = "#5d6b7c", "#aab4c2"
_MAX_LABEL_LENGTH = 36
_RC_PARAMS: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.labelcolor": _DARK_GRAY,
    "grid.color": "#e9edf3",
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{f"{axis}tick.color": _DARK_GRAY for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}

Points = Sequence[tuple[float, float | None]]


@contextmanager
def _create_axes(width: float, height: float, left_margin: float) -> Iterator[Axes]:
    """Sizes are in inches. The margins are fixed, since automatic layout would double the rendering time."""
    with matplotlib.rc_context(_RC_PARAMS), warnings.catch_warnings():
        # Missing glyphs do not matter: the browser renders the text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        rectangle = (left_margin / width, 0.45 / height, 1 - (left_margin + 0.2) / width, 1 - 0.53 / height)
        yield Figure((width, height)).add_axes(rectangle)


def _render_svg(axes: Axes) -> Markup:
    output = io.StringIO()
    axes.figure.canvas.print_figure(output, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    document = output.getvalue()
    return Markup(document[document.index("<svg") :])


def plot_lines(
    title: str,
    lines: Mapping[str, Points],
    x_label: str,
    y_label: str,
    x_tick_labels: Sequence[str] = (),
    show_diagonal: bool = False,
    intervals: Sequence[ConfidenceInterval | None] = (),
    x_mark: float | None = None,
    y_mark: float | None = None,
) -> Chart:
    """Plot the first `len(COLORS)` lines. With `x_tick_labels`, each x is an index into them and into `intervals`.

    `intervals` belong to the first line. `x_mark` and `y_mark` are the positions of dashed reference lines.
    """
    legend = dict(zip(lines, COLORS, strict=False))
    with _create_axes(4.3, 3.0, left_margin=0.68) as axes:
        for name, color in reversed(legend.items()):
            x, y = np.array(lines[name], float).reshape(-1, 2).T
            axes.plot(x, y, color=color, linewidth=1.6, marker="o" if len(x) <= 40 else "", markersize=3.5)
        if bars := [(x, bar.low, bar.high) for x, bar in enumerate(intervals) if bar and bar.low is not None]:
            axes.vlines(*np.array(bars).T, color=COLORS[0], alpha=0.3, linewidth=np.clip(100 / len(intervals), 1, 5))
        for draw_line, position in ((axes.axvline, x_mark), (axes.axhline, y_mark)):
            if position is not None:
                draw_line(position, color=_DARK_GRAY, linewidth=1, linestyle="--", zorder=1)
        if show_diagonal:
            limit = max(axes.get_xlim()[1], axes.get_ylim()[1])
            axes.plot([0, limit], [0, limit], color=_LIGHT_GRAY, linewidth=1, linestyle="--", zorder=1)
            axes.set(xlim=(0, limit), ylim=(0, limit))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=not show_diagonal, min_n_ticks=2))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        if x_tick_labels:
            axes.set_xlim(-0.5 - len(x_tick_labels) / 10, len(x_tick_labels) * 1.1 - 0.5)
            axes.set_xticks(np.unique(np.linspace(0, len(x_tick_labels) - 1, 3).astype(int)))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: dict(enumerate(x_tick_labels)).get(x, "")))
        axes.set(xlabel=x_label, ylabel=y_label)
        return Chart(title, _render_svg(axes), legend if len(legend) > 1 else {})


def plot_intervals(
    title: str, intervals: Mapping[str, ConfidenceInterval], x_label: str, compare_to_zero: bool = False
) -> Chart:
    """Plot one interval per row, from the top. With `compare_to_zero`, an interval that includes 0 is gray."""
    labels = [name if len(name) <= _MAX_LABEL_LENGTH else name[: _MAX_LABEL_LENGTH - 1] + "…" for name in intervals]
    with _create_axes(6.6, 0.8 + 0.27 * len(labels), left_margin=0.2 + 0.068 * max(map(len, labels))) as axes:
        for row, interval in enumerate(intervals.values()):
            bounds = [bound for bound in (interval.low, interval.high) if bound is not None]
            excludes_zero = bool(bounds) and bounds[0] * bounds[1] > 0
            color = _LIGHT_GRAY if compare_to_zero and not excludes_zero else COLORS[0]
            axes.plot(bounds, [row] * len(bounds), color=color, linewidth=2.5, alpha=0.55, solid_capstyle="round")
            axes.plot(interval.value, row, "o", color=color, markersize=6)
        if compare_to_zero:
            axes.axvline(0, color=_DARK_GRAY, linewidth=1)
        axes.set_yticks(range(len(labels)), labels)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        axes.set(xlabel=x_label, ylim=(len(labels) - 0.5, -0.5))
        return Chart(title, _render_svg(axes))
