"""The components of an evaluation that describe the predictions: ranking, calibration and heterogeneity."""

from dataclasses import dataclass

from chainlift.policy.rules import Rule
from chainlift.quoting import quote_label
from chainlift.reporting.charts import DARK_GREY, IntervalPlot, Mark, Row, Style, create_rows
from chainlift.reporting.formatting import TextTable, format_estimate, format_percent, join_words
from chainlift.stats.effects import Segment
from chainlift.stats.estimates import Estimate

_QUINTILE_LABELS = ("Top fifth", "Second fifth", "Middle fifth", "Fourth fifth", "Bottom fifth")


@dataclass(frozen=True)
class Quintile:
    """One quintile of the rows, by their prediction."""

    predicted: float
    observed: Estimate


@dataclass(frozen=True)
class Quality:
    """The quality of one arm's predicted uplift in one outcome. Values are per row, in the outcome's units."""

    arm: str
    outcome: str
    qini: Estimate  # the gain over random targeting, averaged over all treated fractions; equal to AUUC
    rate: Estimate  # RATE, weighted as AUTOC
    top_uplift: Estimate  # in the top quintile
    curve: list[Estimate]  # the gain from treating the top one, two, ... five quintiles
    slope: Estimate  # of observed on predicted uplift; 1 if calibrated
    raw_slope: Estimate | None  # the same before calibration
    quintiles: list[Quintile]
    qini_lead: Estimate | None  # the paired difference from other scores


@dataclass(frozen=True)
class FeatureImportance:
    feature: str
    variance_fraction: float  # of the variance of predicted uplift that it explains alone; correlated features overlap


@dataclass(frozen=True)
class Responders:
    drivers: list[FeatureImportance]
    segments: list[Segment]
    rule: Rule | None
    evaluation_row_count: int

    def plot_drivers(self) -> IntervalPlot:
        percentages = {driver.feature: 100 * driver.variance_fraction for driver in self.drivers}
        rows = create_rows(percentages, DARK_GREY, as_bars=True)
        return IntervalPlot(rows, "share of the variation in predicted uplift", sign=False, unit="%")

    def describe_rule(self) -> list[str]:
        if not (rule := self.rule):
            return []
        subset = f", or a random {format_percent(rule.treated_fraction)} of those to stay within the plan's limits"
        coverage = (
            f"{format_percent(rule.matching_fraction)} of customers{'' if rule.treated_fraction > 0.995 else subset}"
        )
        return [
            f"A rule to apply by hand: give {quote_label(rule.arm)} where {join_words(rule.conditions)} ({coverage}). "
            f"It earns {format_estimate(rule.gain)}, beside the full plan's {format_estimate(rule.plan_gain)} on the "
            "same rows."
        ]


def plot_quintiles(quintiles: list[Quintile], color: str, factor: float, axis_label: str) -> IntervalPlot:
    """Plot each quintile's predicted and observed mean, multiplied by `factor`."""
    predicted, observed = legend = Style(DARK_GREY, "Predicted", is_hollow=True), Style(color, "Observed")
    rows = [
        Row(label, [Mark(quintile.predicted * factor, predicted), Mark(quintile.observed * factor, observed)])
        for label, quintile in zip(_QUINTILE_LABELS, quintiles, strict=True)
    ]
    return IntervalPlot(rows, axis_label, legend)


def tabulate_ranking(qualities: list[Quality]) -> TextTable:
    is_paired = any(quality.qini_lead for quality in qualities)
    header, rows = ["Arm", "Outcome", "Qini", "RATE", "Top fifth's uplift", *["Qini over other scores"] * is_paired], []
    for quality in qualities:
        metrics = [format_estimate(metric, 1000) for metric in (quality.qini, quality.rate, quality.top_uplift)]
        metrics += [format_estimate(quality.qini_lead, 1000, sign=True)] * is_paired
        rows.append([quality.arm, quality.outcome, *metrics])
    return TextTable("The ranking, per 1,000 customers", header, rows, 2)


def tabulate_slopes(qualities: list[Quality]) -> TextTable:
    is_calibrated = any(quality.raw_slope for quality in qualities)
    rows = [
        [item.arm, item.outcome, *[format_estimate(item.raw_slope)] * is_calibrated, format_estimate(item.slope)]
        for item in qualities
    ]
    header = ["Arm", "Outcome", *(["Before repair", "After repair"] if is_calibrated else ["Slope"])]
    return TextTable("The size: slope of observed on predicted uplift, where 1 is right", header, rows, 2)
