"""Rendering a chart specification as a matplotlib figure, or as inline SVG."""

import io
import math
import re
import warnings
from functools import partial
from typing import Any, cast

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from chainlift.reporting import figure_layout as layout
from chainlift.reporting.charts import BLACK, DARK_GREY, Chart, IntervalPlot, LinePlot, Mark
from chainlift.reporting.figure_layout import LINE_HEIGHT, SMALL_FONT_SIZE, WIDTH, measure_text, wrap_text
from chainlift.reporting.formatting import format_estimate, format_number

_GRID_COLOR, _ROW_COLOR = "#e1e5ea", "#f1f3f6"
_MARK_HEIGHT, _ROW_SPACING = 15, 9  # of an interval plot
_AXES_HEIGHT, _LEFT_MARGIN = 230, 56  # of a line plot
_RC_PARAMS = {
    "font.size": layout.FONT_SIZE,
    "text.color": BLACK,
    "text.parse_math": False,
    "axes.labelcolor": DARK_GREY,
    "axes.labelsize": SMALL_FONT_SIZE,
    "axes.axisbelow": True,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    "svg.fonttype": "none",
}


@matplotlib.style.context(["default", _RC_PARAMS])
def render_figure(chart: Chart) -> Figure:
    """Draw `chart`, independently of the user's matplotlib settings."""
    axes = _draw_interval_plot(chart) if isinstance(chart, IntervalPlot) else _draw_line_plot(chart)
    return cast(Figure, axes.figure)


def render_svg(chart: Chart, id_salt: str) -> str:
    """Return an <svg> element that scales with its container. `id_salt` must be unique within a page."""
    figure, buffer = render_figure(chart), io.StringIO()
    with matplotlib.style.context(["default", _RC_PARAMS, {"svg.hashsalt": id_salt}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # the browser draws the text, in its own fonts
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # "<" is escaped in user-supplied text, so these patterns match only matplotlib's own tags.
    body = buffer.getvalue().partition("</defs>")[2]
    body = re.sub(r'<g id="[^"]*"', "<g", body)
    body = re.sub(r'(<text style="[^"]*?)font-family: [^;"]*;? ?', r"\1", body)
    body = re.sub(r">\s+<", "><", body).strip()
    return f'<svg viewBox="0 0 {WIDTH} {figure.get_figheight() * 72:.0f}">{body}'


def _draw_interval_plot(plot: IntervalPlot) -> Axes:
    all_marks = [mark for row in (*plot.rows, *plot.related_rows) for mark in row.marks]
    left, right = limits = layout.compute_limits(x for mark in all_marks for x in mark.positions)
    rows, height = [], -_ROW_SPACING
    for row in plot.rows:
        annotation = "" if plot.legend else format_estimate(row.marks[0].estimate, unit=plot.unit, sign=plot.sign)
        label_lines = wrap_text(row.label, (WIDTH - measure_text(annotation) - 8) / (1.06 if row.is_bold else 1))
        rows.append((row, label_lines, annotation))
        height += LINE_HEIGHT * len(label_lines) + 2 + _MARK_HEIGHT * len(row.marks) + _ROW_SPACING
    height, scale = max(height, LINE_HEIGHT), max(map(abs, limits)) / 3
    margin = measure_text(format_number(-scale * 3, scale, sign=True)) + 6 if plot.legend else 0
    axis_lines = wrap_text(plot.axis_label, WIDTH - margin)
    axes = layout.create_axes(height, plot.legend, 0, margin, 26 + LINE_HEIGHT * len(axis_lines))
    axes.set(xlim=limits, ylim=(height, 0))
    axes.yaxis.set_visible(False)
    axes.grid(axis="x", color="white", linewidth=1.2)
    layout.set_ticks(axes.xaxis, limits, plot.unit)
    draw_text = partial(axes.text, transform=axes.get_yaxis_transform())

    y, row_spans = 0.0, []
    for row, label_lines, annotation in rows:
        for line in label_lines:
            y += LINE_HEIGHT
            draw_text(0, y - 3, line, weight="bold" if row.is_bold else "normal")
        draw_text(1, y - 3, annotation, ha="right", color=BLACK if row.is_bold else DARK_GREY)
        top = y = y + 2
        for mark in row.marks:
            _draw_mark(axes, mark, y + _MARK_HEIGHT / 2)
            y += _MARK_HEIGHT
            if plot.legend:
                text = format_number(value, scale, plot.sign) if math.isfinite(value := mark.estimate.value) else "?"
                draw_text(WIDTH / (WIDTH - margin), y - 3.5, text, ha="right", color=DARK_GREY, size=SMALL_FONT_SIZE)
        row_spans.append((top, y))
        y += _ROW_SPACING
    for index, line in enumerate(axis_lines):
        draw_text(0.5, y + 26 + LINE_HEIGHT * index, line, ha="center", color=DARK_GREY, size=SMALL_FONT_SIZE)
    backgrounds = [[(left, top), (right, top), (right, bottom), (left, bottom)] for top, bottom in row_spans]
    axes.add_collection(PolyCollection(backgrounds, facecolors=_ROW_COLOR, linewidths=0, zorder=0))
    zero_line = [y for span in row_spans for y in (*span, math.nan)]
    axes.plot([0] * len(zero_line), zero_line, color=DARK_GREY, linewidth=1, solid_capstyle="butt", zorder=2)
    return axes


def _draw_mark(axes: Axes, mark: Mark, y: float) -> None:
    low, value, high = mark.positions
    draw_line = partial(axes.plot, color=mark.style.color, zorder=3)
    if mark.bar_start is None:
        draw_line([low, high], [y, y], linewidth=2, solid_capstyle="round")
        axes.plot([value], [y], zorder=4, **layout.get_line_properties(mark.style))
    else:
        alpha = 0.45 if mark.style.is_hollow else 0.9
        draw_line([mark.bar_start, value], [y, y], linewidth=_MARK_HEIGHT - 4, solid_capstyle="butt", alpha=alpha)
        axes.plot([low, high], [y, y], color=BLACK, linewidth=1.2, marker="|", markersize=5, zorder=4)


def _draw_line_plot(plot: LinePlot) -> Axes:
    bounds = [bound for line in plot.lines for estimate in line.intervals for bound in (estimate.low, estimate.high)]
    x_limits = layout.compute_limits(x for line in plot.lines for x in line.x)
    y_limits = layout.compute_limits([*bounds, *(y for line in plot.lines for y in line.y)])
    axes = layout.create_axes(_AXES_HEIGHT, plot.legend, _LEFT_MARGIN, 0, 42)
    axes.set(xlim=x_limits, ylim=y_limits, xlabel=plot.x_label)
    y_label, *overflow = wrap_text(plot.y_label, _AXES_HEIGHT)
    axes.set_ylabel(f"{y_label[:-1]}…" if overflow else y_label, va="top")
    axes.yaxis.set_label_coords(-_LEFT_MARGIN / (WIDTH - _LEFT_MARGIN), 0.5)
    layout.set_ticks(axes.xaxis, x_limits, plot.x_unit)
    layout.set_ticks(axes.yaxis, y_limits)
    axes.grid(axis="y", color=_GRID_COLOR, linewidth=0.8)
    axes.axhline(0, color=DARK_GREY, linewidth=1)
    for line in plot.lines:
        if line.intervals:
            lows, highs = [estimate.low for estimate in line.intervals], [estimate.high for estimate in line.intervals]
            axes.fill_between(line.x, lows, highs, color=line.style.color, alpha=0.12, linewidth=0)
            axes.plot(line.x, line.y, color=line.style.color, linewidth=2)
        else:
            ring: dict[str, Any] = {"markersize": 13, "markerfacecolor": "none"} if line.style.is_hollow else {}
            axes.plot(line.x, line.y, linewidth=1.4, markevery=[-1], **layout.get_line_properties(line.style) | ring)
    return axes
