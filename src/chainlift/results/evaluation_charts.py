"""The chart specifications of an evaluation. Each arm has the same color in all of them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from chainlift.policy.baselines import BaselineComparison
from chainlift.policy.gain_curve import GainCurve
from chainlift.policy.policy_value import PolicyValue
from chainlift.reporting import charts
from chainlift.reporting.charts import BLACK, GREY, PALETTE, IntervalPlot, Line, LinePlot, Mark, Row, Style
from chainlift.results.audit import Audit
from chainlift.results.plan_summary import list_baselines
from chainlift.results.uplift_quality import Quality, plot_quintiles
from chainlift.stats.effects import Segment, StageContribution
from chainlift.stats.estimates import Estimate

_MAX_DETAILED_ARMS = 4
_PLAN_STYLE = Style(BLACK, "The plan", marker="D")


@dataclass
class EvaluationCharts:
    audit: Audit
    plan: PolicyValue
    others: list[BaselineComparison]
    subject: str  # "the plan" or "the policy"
    objective: str
    customer_count: int

    def __post_init__(self) -> None:
        """The best single arm and the most assigned arms get a color, and the first few also charts of their own."""
        control, *arms = self.audit.arms
        ranked = sorted(arms, key=lambda arm: (arm != self.plan.best_single_arm.name, -self.plan.rows[arm]))
        self.colored_arms = [arm for arm in arms if arm in ranked[: len(PALETTE)]]
        self.detailed_arms = [arm for arm in arms if arm in ranked[:_MAX_DETAILED_ARMS]]
        self.colors = {control: charts.LIGHT_GREY} | dict.fromkeys(arms, GREY)
        self.colors.update(zip(self.colored_arms, PALETTE, strict=False))

    def get_arm_fractions(self, counts: Mapping[str, float]) -> list[tuple[str, float, float, str]]:
        """Return the label, count, fraction and color of each assigned arm. Several without a color are pooled."""
        entries = [(arm, count, self.colors[arm]) for arm, count in counts.items() if count]
        if len(pooled := [count for _, count, color in entries if color == GREY]) > 1:
            entries = [entry for entry in entries if entry[-1] != GREY]
            entries.append((f"{len(pooled)} other arms", sum(pooled), GREY))
        return [(label, count, count / sum(counts.values()), color) for label, count, color in entries]

    def select_qualities(self, qualities: list[Quality]) -> list[Quality]:
        """Select each detailed arm's quality of uplift in the value or, without one, in the last stage."""
        by_key = {(quality.arm, quality.outcome): quality for quality in qualities}
        objective, last = self.audit.objective_outcome, self.audit.roles.funnel[-1]
        return list(filter(None, (by_key.get((arm, objective), by_key.get((arm, last))) for arm in self.detailed_arms)))

    def plot_gains(self) -> IntervalPlot:
        """Plot the gain of each baseline and of the plan."""
        rows = [Row(baseline.name, [Mark(baseline.gain, style)]) for baseline, style in self._style_baselines()]
        return IntervalPlot([*rows, self._create_plan_row(self.plan.gain)], self.objective, sign=False)

    def plot_leads(self) -> IntervalPlot:
        """Plot the paired difference between the plan and each baseline."""
        rows = [Row(baseline.name, [Mark(baseline.lead, style)]) for baseline, style in self._style_baselines()]
        return IntervalPlot(rows, f"lead, in {self.objective}")

    def plot_curve(self, curve: GainCurve) -> LinePlot:
        """Plot gain against spend, for the plan and for each arm assigned at random."""
        spends, gains = [point.spend for point in curve.points], [point.gain for point in curve.points]
        band = charts.create_band("Targeted", BLACK, spends, gains)
        # The cheapest plan costs what control does, unless some arm is cheaper; where the lines start is then unknown.
        start = spends[0] if spends[0] == 0 or gains[0].value == 0 else math.nan
        arms = []
        for arm in self.detailed_arms:
            end = curve.single_arms[arm]
            arms.append(Line(Style(self.colors[arm], arm, line_style="--"), [start, end.spend], [0, end.gain.value]))
        points = {_PLAN_STYLE: curve.plan, Style(BLACK, "Most profitable", is_hollow=True): curve.most_profitable}
        markers = [Line(style, [point.spend], [point.gain.value]) for style, point in points.items() if point]
        legend = [line.style for line in (band, *markers, *arms)]
        x_label = "spend" if curve.axis == "spend" else "number treated"
        return LinePlot([band, *arms, *markers], legend, x_label, self.objective)

    def plot_arm_gains(self, gains: Mapping[str, Estimate]) -> IntervalPlot:
        """Plot each arm's and the plan's effect on the objective, per customer."""
        return self._plot_per_customer(gains, self.plan.gain, 1, f"{self.objective} per customer")

    def plot_effects(self, outcome: str) -> IntervalPlot:
        """Plot each arm's and the plan's effect on a stage, the value or a guardrail."""
        effects = {effect.arm: effect.effect for effect in self.audit.effects if effect.outcome == outcome}
        return self._plot_per_customer(effects, self.plan.outcomes[outcome], *self._get_axis(outcome))

    def plot_stage_contributions(self, contributions: list[StageContribution], arm: str) -> IntervalPlot:
        """Plot an arm's effect on the last stage as a waterfall of each stage's contribution."""
        last = self.audit.roles.funnel[-1]
        totals = {effect.arm: effect.effect for effect in self.audit.effects if effect.outcome == last}

        def create_rows(arm: str) -> list[Row]:
            rows, start, style = [], 0.0, Style(self.colors[arm], is_hollow=True)
            for step in contributions:
                if step.arm == arm:
                    rows.append(Row(f"At {step.stage}", [Mark(step.estimate * 100, style, start)]))
                    start += step.estimate.value * 100
            return [*rows, Row("In all", [Mark(totals[arm] * 100, Style(style.color), 0.0)], is_bold=True)]

        related_rows = [row for other in self.detailed_arms for row in create_rows(other)]
        return IntervalPlot(create_rows(arm), f"percentage points of {last}", related_rows=related_rows)

    def plot_chain_bias(self, segments: list[Segment], arm: str, feature: str) -> IntervalPlot:
        """Plot each segment's uplift over all rows, and the non-causal uplift conditional on the first stage."""
        funnel = self.audit.roles.funnel
        causal = Style(self.colors[arm], "All customers")
        biased = Style(charts.DARK_GREY, f"Only those who reached {funnel[0]}", is_hollow=True)

        def create_rows(*arms: str) -> list[Row]:
            return [
                Row(
                    f"{feature}: {segment.label}",
                    [Mark(segment.stage_effect * 100, causal), Mark(effect * 100, biased)],
                )
                for segment in segments
                if segment.feature == feature and segment.arm in arms and (effect := segment.conditional_effect)
            ]

        axis_label, related_rows = f"percentage points of {funnel[-1]}", create_rows(*self.detailed_arms)
        return IntervalPlot(create_rows(arm), axis_label, [causal, biased], related_rows=related_rows)

    def plot_segments(self, segments: list[Segment], feature: str) -> IntervalPlot:
        """Plot each arm's effect on the value or else the last stage, in each segment of `feature`."""
        factor, axis_label = self.audit._get_effect_axis(self.audit.objective_outcome)
        styles, rows = {arm: Style(self.colors[arm], arm) for arm in self.detailed_arms}, dict[str, Row]()
        for segment in segments:
            if segment.feature == feature and segment.arm in styles:
                label = f"{feature}: {segment.label} ({segment.fraction:.0%} of customers)"
                rows.setdefault(label, Row(label, [])).marks.append(Mark(segment.effect * factor, styles[segment.arm]))
        return IntervalPlot(list(rows.values()), axis_label, list(styles.values()))

    def plot_predicted_gain(self) -> IntervalPlot:
        """Plot the plan's predicted gain, and its measured gain on the same rows."""
        predicted = Row("Promised", [Mark(self.plan.predicted_gain, Style(GREY, is_hollow=True))])
        measured = Row("Earned", [Mark(self.plan.gain, _PLAN_STYLE)], is_bold=True)
        return IntervalPlot([predicted, measured], self.objective, sign=False)

    def plot_qini(self, quality: Quality) -> LinePlot:
        """Plot the gain from giving one arm to a growing fraction of customers, by decreasing predicted uplift."""
        gains = [Estimate(0, 0, 0, 0), *quality.curve]
        return charts.plot_gain_curves({"Highest predicted first": gains}, [self.colors[quality.arm]])

    def plot_calibration(self, quality: Quality) -> IntervalPlot:
        return plot_quintiles(quality.quintiles, self.colors[quality.arm], *self._get_axis(quality.outcome))

    def _get_axis(self, outcome: str) -> tuple[float, str]:
        if outcome in self.audit.roles.guardrail:
            return 1000, "change per 1,000 customers"
        return (100, "percentage points") if outcome in self.audit.roles.funnel else (1, "change per customer")

    def _plot_per_customer(
        self, effects: Mapping[str, Estimate], plan_total: Estimate, factor: float, axis_label: str
    ) -> IntervalPlot:
        arms = [arm for arm in effects if arm in self.colored_arms]
        rows = [Row(arm, [Mark(effects[arm] * factor, Style(self.colors[arm]))]) for arm in arms]
        return IntervalPlot([*rows, self._create_plan_row(plan_total * (factor / self.customer_count))], axis_label)

    def _create_plan_row(self, estimate: Estimate) -> Row:
        return Row(self.subject.capitalize(), [Mark(estimate, _PLAN_STYLE)], is_bold=True)

    def _style_baselines(self) -> list[tuple[BaselineComparison, Style]]:
        baselines = list_baselines(self.plan, self.others, self.audit.roles.control, self.colored_arms)
        styles = [Style(self.colors[arm]) for arm in self.colored_arms]
        styles += [Style(GREY)] * 2 + [Style(GREY, marker="s")] * len(self.others)
        return list(zip(baselines, styles, strict=True))
