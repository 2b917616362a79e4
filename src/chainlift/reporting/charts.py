"""Chart specifications: records of what to draw, which do not need matplotlib."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from chainlift.stats.estimates import Estimate

BLACK, DARK_GREY, GREY, LIGHT_GREY = "#1b2430", "#566170", "#8a94a1", "#c5ccd6"
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe-Ito, safe for color blindness


@dataclass(frozen=True)
class Style:
    """The appearance of a series, and its label in a legend."""

    color: str = PALETTE[0]
    label: str = ""
    marker: str = "o"
    is_hollow: bool = False
    line_style: str = ""


@dataclass(frozen=True)
class Mark:
    """An estimate or a number without an interval, drawn as a dot or else as a bar from `bar_start`."""

    value: Estimate | float
    style: Style
    bar_start: float | None = None

    @property
    def estimate(self) -> Estimate:
        return self.value if isinstance(self.value, Estimate) else Estimate(self.value, math.nan, math.nan, math.nan)

    @property
    def positions(self) -> list[float]:
        """The coordinates of the lower bound, the value and the upper bound."""
        return [x + (self.bar_start or 0.0) for x in (self.estimate.low, self.estimate.value, self.estimate.high)]


@dataclass(frozen=True)
class Row:
    label: str
    marks: list[Mark]
    is_bold: bool = False


@dataclass(frozen=True)
class IntervalPlot:
    """Labeled rows on one axis. With a `legend`, each mark shows its value; without, a row's one mark its interval."""

    rows: Sequence[Row]
    axis_label: str
    legend: Sequence[Style] = ()
    sign: bool = True  # whether positive values get a "+"
    unit: str = ""
    related_rows: Sequence[Row] = ()  # of other plots, which the axis also covers so that they are comparable


@dataclass(frozen=True)
class Line:
    """With `intervals`, a solid line in a confidence band. Without, a thin one with a marker at its last point."""

    style: Style
    x: Sequence[float]
    y: Sequence[float]
    intervals: Sequence[Estimate] = ()


@dataclass(frozen=True)
class LinePlot:
    lines: Sequence[Line]
    legend: Sequence[Style]
    x_label: str
    y_label: str
    x_unit: str = ""


type Chart = IntervalPlot | LinePlot


def create_rows(values: Mapping[str, Estimate | float], color: str = PALETTE[0], as_bars: bool = False) -> list[Row]:
    return [Row(label, [Mark(value, Style(color), 0.0 if as_bars else None)]) for label, value in values.items()]


def create_band(label: str, color: str, x: Sequence[float], estimates: Sequence[Estimate]) -> Line:
    return Line(Style(color, label, marker="", line_style="-"), x, [item.value for item in estimates], estimates)


def plot_gain_curves(curves: Mapping[str, Sequence[Estimate]], colors: Sequence[str] = PALETTE) -> LinePlot:
    """Plot each ranking's gain per row, given at evenly spaced treated fractions from 0 to 1."""
    bands = []
    for (label, gains), color in zip(curves.items(), colors, strict=False):
        percentages = [100 * index / (len(gains) - 1) for index in range(len(gains))]
        bands.append(create_band(label, color, percentages, [gain * 1000 for gain in gains]))
    random = Line(Style(GREY, "At random", marker="", line_style="--"), [0, 100], [0, bands[0].y[-1]])
    legend = [line.style for line in (*bands, random)]
    return LinePlot([random, *bands], legend, "share of customers treated", "gain per 1,000 customers", x_unit="%")
