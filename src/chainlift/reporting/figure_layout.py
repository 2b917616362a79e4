"""Axes, legends, ticks and text wrapping. A figure is as wide as a phone and laid out in points, for any screen."""

import io
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from chainlift.quoting import escape_controls
from chainlift.reporting.charts import DARK_GREY, Style

WIDTH, LINE_HEIGHT, FONT_SIZE, SMALL_FONT_SIZE = 360, 15, 12, 11.5
_MAX_LINES = 3
_TICK_SUFFIXES = ((1e9, 1e9, "bn"), (1e6, 1e6, "m"), (5e3, 1e3, "k"), (0, 1, ""))  # threshold, divisor, suffix


class _NotebookFigure(Figure):
    """A notebook displays a plain Figure only after pyplot has been used."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=120, bbox_inches="tight", facecolor="white")
        return buffer.getvalue()


def get_line_properties(style: Style) -> dict[str, Any]:
    return {
        "color": style.color,
        "marker": style.marker,
        "markersize": 7,
        "markeredgewidth": 1.5,
        "markerfacecolor": "white" if style.is_hollow else style.color,
        "linestyle": style.line_style,
    }


def create_axes(height: float, legend: Sequence[Style], left: float, right: float, bottom: float) -> Axes:
    """Create a figure whose axes are `height` points tall, within the given margins and below the legend."""
    entries, x, y, legend_height = [], 0.0, 0.0, 0.0
    for style in legend:
        lines = wrap_text(style.label, WIDTH - 24)
        width = 24 + max(map(measure_text, lines))
        if x + width > WIDTH:
            x, y = 0.0, legend_height
        entries.append((style, lines, x, y))
        x, legend_height = x + width + 10, max(legend_height, y + LINE_HEIGHT * len(lines) + 3)
    total_height = legend_height + 6 * bool(legend) + height + bottom
    figure = _NotebookFigure(figsize=(WIDTH / 72, total_height / 72))
    for style, lines, x, y in entries:
        handle_x, handle_y = [(x + offset) / WIDTH for offset in (1, 10, 19)], [1 - (y + 8) / total_height] * 3
        figure.add_artist(Line2D(handle_x, handle_y, markevery=[1], **get_line_properties(style)))
        for index, line in enumerate(lines):
            figure.text((x + 24) / WIDTH, 1 - (y + 12 + LINE_HEIGHT * index) / total_height, line)
    axes = figure.add_axes((left / WIDTH, bottom / total_height, 1 - (left + right) / WIDTH, height / total_height))
    axes.tick_params(length=0, pad=5, labelsize=SMALL_FONT_SIZE, labelcolor=DARK_GREY)
    return axes


def compute_limits(values: Iterable[float]) -> tuple[float, float]:
    """Return axis limits that contain zero and all finite `values`, padded for their markers."""
    finite = [0.0, *filter(math.isfinite, values)]
    low, high = (min(finite), max(finite)) if max(finite) - min(finite) > 1e-12 else (-1.0, 1.0)
    return low - 0.05 * (high - low), high + 0.05 * (high - low)


def set_ticks(axis: Axis, limits: tuple[float, float], unit: str = "") -> None:
    """Set round ticks, except those so near a limit that the label would be clipped."""
    low, high = limits
    margin, locator = 0.04 * (high - low), MaxNLocator(7, steps=[1, 2, 5, 10])
    ticks = [tick for tick in locator.tick_values(low, high) if low + margin < tick < high - margin]
    _, divisor, suffix = next(entry for entry in _TICK_SUFFIXES if max(map(abs, ticks)) >= entry[0])
    axis.set_ticks(ticks, [f"{round(tick / divisor, 10):z,g}{suffix if tick else ''}{unit}" for tick in ticks])


def measure_text(text: str) -> float:
    """Return an upper estimate of the width in points, because the browser selects the font."""
    return FONT_SIZE * sum(map(_get_em_width, text))


def _get_em_width(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF" or character in "MWmw@%":
        return 1.0
    return 0.32 if character in " .,:;'()-fijlrt" else 0.74 if character.isupper() else 0.58


def wrap_text(text: str, width: float) -> list[str]:
    """Wrap to `width` points, after a space or an underscore if possible. Elide the middle of a very long text."""
    lines = [""]
    for word in re.findall(r"[^ _]+[ _]*|[ _]", escape_controls(text)):
        for token in [word] if measure_text(word) <= width else word:
            if lines[-1] and measure_text(lines[-1] + token.rstrip()) > width:
                lines.append("")
            lines[-1] += token
    if len(lines) > _MAX_LINES:
        lines = [lines[0], f"{lines[1][:-2]}…", lines[-1]]
    return [line.strip() for line in lines]
