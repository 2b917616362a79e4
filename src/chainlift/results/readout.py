"""The result of `readout`: the measured outcomes of the policies in a live test."""

import math
from dataclasses import dataclass

from chainlift.causal.findings import Finding
from chainlift.quoting import quote_label
from chainlift.reporting.charts import IntervalPlot, create_rows
from chainlift.reporting.formatting import Block, TextTable, format_estimate, format_number, join_words
from chainlift.results.base import ChartBuilders, Frames, Result, describe_findings
from chainlift.results.schema import build_frame
from chainlift.stats.estimates import Estimate


@dataclass(frozen=True)
class PolicyEstimate:
    """One policy on one measure, per row.

    ROI is extra profit over extra spend, both from the baseline. Gross return is all margin earned over all spend.
    """

    policy: str
    measure: str
    level: Estimate
    change: Estimate | None  # from the baseline
    relative_change: Estimate | None  # as a fraction of the baseline; unknown where that may be 0

    def format_cells(self) -> list[str]:
        estimates = (self.level, self.change, self.relative_change)
        level, change, relative = (item if item and math.isfinite(item.value) else None for item in estimates)
        changes = [format_estimate(change, sign=True), format_estimate(relative, 100, "%", sign=True)]
        return [self.measure, self.policy, format_estimate(level), *changes]


@dataclass(frozen=True, repr=False)
class Readout(Result):
    rows: dict[str, int]  # by policy, the baseline first
    readings: list[PolicyEstimate]
    extra_roi: dict[str, Estimate]  # the ROI of each policy that spends significantly more than the baseline
    findings: list[Finding]
    design: list[str]  # the design that was used, its assumptions and what was checked, as sentences

    def _build_blocks(self) -> list[Block]:
        baseline, sentences = quote_label(next(iter(self.rows))), []
        for policy in list(self.rows)[1:]:
            if changes := [
                f"{reading.measure} {format_estimate(reading.relative_change, 100, '%', sign=True)}"
                for reading in self.readings
                if reading.policy == policy and reading.relative_change and reading.relative_change.error > 0
            ]:
                sentences.append(f"Against {baseline}, {quote_label(policy)} changes {join_words(changes)}.")
            if roi := self.extra_roi.get(policy):
                sentences.append(f"Each extra unit that it spent made {format_estimate(roi)} in profit.")
        counts = ", ".join(f"{quote_label(policy)} {format_number(count, 100)}" for policy, count in self.rows.items())
        title = f"Per customer, with 95% intervals (rows: {counts})"
        rows = [reading.format_cells() for reading in self.readings]
        table = TextTable(title, ["Measure", "Policy", "Level", "Change", "Relative"], rows, 2)
        return [*sentences, table, *self.design, *describe_findings(self.findings)]

    def _build_frames(self) -> Frames:
        return {"readings": build_frame(self.readings), "findings": build_frame(self.findings, Finding)}

    def _get_chart_builders(self) -> ChartBuilders:
        changes = {
            f"{reading.policy}: {reading.measure}": reading.relative_change * 100
            for reading in self.readings
            if reading.relative_change and reading.relative_change.error >= 0
        }
        return {"changes": lambda: IntervalPlot(create_rows(changes), f"percent change from {next(iter(self.rows))}")}
