"""The result of `evaluate`: a policy's value on held-out rows, against its baselines."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from chainlift.policy.baselines import BaselineComparison
from chainlift.policy.gain_curve import GainCurve, GainPoint
from chainlift.policy.policy_value import PolicyValue
from chainlift.quoting import quote_label
from chainlift.reporting import formatting
from chainlift.reporting.charts import Chart
from chainlift.reporting.formatting import Block, TextTable, format_estimate, format_number, join_words
from chainlift.results import plan_summary
from chainlift.results.base import ChartBuilders, Frames, describe_findings, select_label
from chainlift.results.evaluation_charts import EvaluationCharts
from chainlift.results.report import Report
from chainlift.results.schema import build_frame
from chainlift.results.segments import SegmentResult, build_segment_frame, tabulate_segments
from chainlift.results.uplift_quality import FeatureImportance, Quality, Responders, tabulate_ranking, tabulate_slopes
from chainlift.stats.effects import Effect, Segment, StageContribution, is_every_arm_losing
from chainlift.stats.estimates import Estimate
from chainlift.stats.multiple_testing import widen_interval

_SPEND_TOLERANCE = 0.05
_MAX_LISTED_ARMS = 4
_VERDICT_SUBJECTS = {"plan": "Targeting", "scores": "Targeting by these scores", "policy": "This policy"}


@dataclass(frozen=True)
class Violation:
    """A limit that lies outside the confidence interval of its measured value on the held-out rows."""

    option: str  # "budget", "min_roi" or "cap"
    limit: float
    measured: Estimate
    arm: str | None = None  # of a cap

    def describe(self, subject: str) -> str:
        measured = format_estimate(self.measured, labeled=True)
        if self.arm is not None:
            count, arm = self.measured.value, quote_label(self.arm)
            return f"{subject} exceeds its cap of {self.limit:,.0f} on {arm}: it gives that to {count:,.0f}."
        if self.option == "budget":
            return f"{subject} is shown to exceed its budget of {self.limit:,.12g}: it spends {measured}."
        return f"{subject} is shown to miss its minimum ROI of {self.limit:g}: the measured ROI is {measured}."


@dataclass(frozen=True, repr=False)
class Evaluation(Report):
    """Totals are for a list of `customers`, and gains are relative to giving all of them control."""

    subject: str  # "plan", "scores" or "policy"
    objective: str
    in_money: bool
    constraints: list[str]
    customers: int
    arm_gains: list[Effect]  # each arm's effect on the objective, per customer
    stage_parts: list[StageContribution]
    plan: PolicyValue
    curve: GainCurve | None = None
    quality: list[Quality] = field(default_factory=list)
    responders: Responders | None = None
    others: list[BaselineComparison] = field(default_factory=list)  # a user-supplied policy or scores, against the plan
    violations: list[Violation] = field(default_factory=list)
    withheld: GainPoint | None = None  # the model's own plan, where control is sent instead
    matched_fraction: float = 1.0  # of the send list's outlay that the evaluation rows could take
    predicted_spend: float | None = None  # the model's prediction, where the held-out rows reject it
    has_fallback: bool = False  # whether rows with no evidence about control keep an offer, as their baseline
    segments: list[SegmentResult] = field(default_factory=list)

    _template = "evaluation.html"

    @property
    def subject_name(self) -> str:
        """What the sentences call the evaluated policy."""
        return "the policy" if self.subject == "policy" else "the plan"

    @property
    def answer(self) -> list[str]:
        """The summary sentences of the terminal, the report and summary.json."""
        return list(self._generate_answer())

    def widen_arm_gains(self) -> dict[str, Estimate]:
        """Return each arm's gain with simultaneous intervals, as in `evaluation.widen_arm_gains()["coupon_a"].low`."""
        arm_count = sum(math.isfinite(gain.effect.error) for gain in self.arm_gains)
        return {gain.arm: widen_interval(gain.effect, arm_count) for gain in self.arm_gains}

    def _describe_conclusion(self) -> str:
        """Say whether targeting beats the best single arm, whether any arm gains, and whether to send the plan."""
        plan, control = self.plan, quote_label(self.audit.roles.control)
        is_losing = (self.withheld or plan).gain.high < 0
        if is_losing:
            targeting = f"is shown to do worse than leaving everyone on {control}"
        else:
            targeting = plan_summary.describe_significance(plan, control)

        gaining = [quote_label(arm) for arm, gain in self.widen_arm_gains().items() if gain.low > 0]
        stage = quote_label(self.audit.roles.funnel[-1])
        singular, plural = ("pays", "pay") if self.in_money else (f"raises {stage}", f"raise {stage}")
        if gaining:
            names = join_words(gaining) if len(gaining) <= _MAX_LISTED_ARMS else f"{len(gaining)} arms"
            arms = f"{names} {plural if len(gaining) > 1 else singular}"
        elif is_every_arm_losing(self.arm_gains):
            arms = f"every arm does worse than {control}"
        else:
            arms = f"no arm is shown to {plural}"

        verdict = f"{_VERDICT_SUBJECTS[self.subject]} {targeting}; {arms} on average"
        if plan.treats_anyone or self.subject == "policy":
            return f"{verdict}.{' The advice is not to send it.' * is_losing}"
        advice = "to add no offers to those that were always given" if self.has_fallback else "to treat nobody"
        return f"{verdict}{'. The plan adds no offers' * bool(gaining)}, so the advice is {advice}."

    def _tabulate_plans(self) -> TextTable:
        rows = [[self.subject_name.capitalize(), format_estimate(self.plan.gain), ""]]
        for baseline in plan_summary.list_baselines(self.plan, self.others, self.audit.roles.control):
            rows.append([baseline.name, format_estimate(baseline.gain), format_estimate(baseline.lead, sign=True)])
        title = "Plans at the same spend" if self.plan.has_costs else "Plans side by side"
        return TextTable(title, ["Plan", self.objective, "Lead over it"], rows)

    def _tabulate_stage_contributions(self) -> TextTable:
        rows = [[step.arm, step.stage, format_estimate(step.estimate, 100, sign=True)] for step in self.stage_parts]
        return TextTable("Every arm's parts, in percentage points", ["Arm", "Stage", "Part"], rows, 2)

    def _tabulate_segments(self) -> list[TextTable]:
        return tabulate_segments(self.segments, self.audit.roles.funnel, self.objective)

    def _generate_answer(self) -> Iterator[str]:
        plan, subject, control = self.plan, self.subject_name, quote_label(self.audit.roles.control)
        yield from (violation.describe(subject.capitalize()) for violation in self.violations)
        yield self._describe_conclusion()
        if withheld := self.withheld:
            spend, offers = f"for a spend of {format_number(withheld.spend)}", f"from {withheld.spend:,.0f} offers"
            yield (
                f"The model's own plan would earn {format_estimate(withheld.gain, labeled=True)} {self.objective} "
                f"{spend if plan.has_costs else offers}, so it is not sent: the send list and its prices give everyone "
                f"{control}{', but for those who never got it' * self.has_fallback}."
            )
        spend = f", for a spend of {plan_summary.format_spend(plan.spend.value, plan.realised_spend)}"
        yield (
            f"On {self.customers:,} customers {subject} earns {format_estimate(plan.gain, labeled=True)} "
            f"{self.objective} over leaving everyone on {control}{spend if plan.spend.value else ''}."
        )
        yield from self._describe_spend_mismatch()
        yield from plan_summary.describe_baselines(plan, subject)
        for other in self.others:
            separator = " at its own spend; made afresh at that spend, " if plan.has_costs else "; "
            lead = f"the plan's lead over it is {format_estimate(other.lead, sign=True)}"
            yield f"{formatting.capitalize_first(other.name)} earns {format_estimate(other.gain)}{separator}{lead}."
        for guardrail in self.audit.roles.guardrail:
            change = format_estimate(plan.outcomes[guardrail], sign=True)
            yield f"Guardrail: {subject} changes {quote_label(guardrail)} by {change}."
        if self.has_fallback:
            yield (
                f"Some kinds of customer never got {control} in the experiment. They keep their offer, which counts in "
                "the spend, and gains are measured from that; pass --any-arm to let the model decide about them."
            )
        yield from self.audit.assumptions
        yield f"These figures come from {self._describe_rows()}."

    def _describe_spend_mismatch(self) -> Iterator[str]:
        """Explain a spend that differs from the send list's prediction."""
        if not (fraction := self.matched_fraction):
            yield "No evaluated row may get the send list's offers, so these figures do not describe that list."
        elif abs(fraction - 1) > _SPEND_TOLERANCE:
            percent, noun = formatting.format_percent(fraction), "spend" if self.plan.has_costs else "offers"
            yield f"The evaluated rows could take {percent} of the send list's {noun}, so the figures are scaled."
        if self.predicted_spend and abs(self.plan.spend.value / self.predicted_spend - 1) > _SPEND_TOLERANCE:
            predicted = format_number(self.predicted_spend)
            yield f"That spend is measured: the evaluated rows contradict the model's prediction of {predicted}."

    def _build_blocks(self) -> list[Block]:
        return [
            *self.answer,
            *(self.responders.describe_rule() if self.responders else []),
            plan_summary.format_constraints(self.constraints),
            self._tabulate_plans(),
            self.audit._tabulate_effects(),
            *self._tabulate_segments(),
            tabulate_ranking(self.quality),
            tabulate_slopes(self.quality),
            *describe_findings(self.audit.findings),
        ]

    def _build_frames(self) -> Frames:
        plan, curve, responders = self.plan, self.curve, self.responders
        plans = [{"name": self.subject, "gain": plan.gain}, *plan.single_arms, plan.random, *self.others]
        points = [{curve.axis: point.spend, "gain": point.gain} for point in curve.points] if curve else []
        return {
            "plans": build_frame(plans),
            "curve": build_frame(points, GainPoint),
            "outcomes": build_frame({"outcome": name, "change": change} for name, change in plan.outcomes.items()),
            "stage_parts": build_frame(self.stage_parts, StageContribution),
            "quality": build_frame(self.quality, Quality),
            "drivers": build_frame(responders.drivers if responders else [], FeatureImportance),
            "segments": build_frame(responders.segments if responders else [], Segment),
            **({"segment_effects": build_segment_frame(self.segments)} if self.segments else {}),
            **self.audit._build_frames(),
        }

    def _create_charts(self) -> EvaluationCharts:
        return EvaluationCharts(self.audit, self.plan, self.others, self.subject_name, self.objective, self.customers)

    def _get_chart_builders(self) -> ChartBuilders:
        charts, last, best = self._create_charts(), self.audit.roles.funnel[-1], self.plan.best_single_arm.name
        outcomes, segments = self.plan.outcomes, self.responders.segments if self.responders else []
        select_arm = partial(select_label, "arm", list(self.audit.arms)[1:])
        select_feature = partial(select_label, "feature", [segment.feature for segment in segments])

        def plot_quality(plot: Callable[[Quality], Chart], arm: object = best, outcome: str | None = None) -> Chart:
            by_outcome = {quality.outcome: quality for quality in self.quality if quality.arm == select_arm(arm)}
            default = self.audit.objective_outcome if self.audit.objective_outcome in by_outcome else None
            return plot(by_outcome[select_label("outcome", by_outcome, outcome or default)])

        def plot_chain_bias(arm: object = best, feature: str | None = None) -> Chart:
            return charts.plot_chain_bias(segments, select_arm(arm), select_feature(feature))

        builders: ChartBuilders = {"plans": charts.plot_gains, "leads": charts.plot_leads}
        builders["effects"] = lambda outcome=last: charts.plot_effects(select_label("outcome", outcomes, outcome))
        if self.curve:
            builders["curve"] = partial(charts.plot_curve, self.curve)
        if steps := self.stage_parts:
            builders["stage_parts"] = lambda arm=best: charts.plot_stage_contributions(steps, select_arm(arm))
        if self.quality:
            builders["qini"] = partial(plot_quality, charts.plot_qini)
            builders["calibration"] = partial(plot_quality, charts.plot_calibration)
        if self.responders and segments:
            builders["drivers"] = self.responders.plot_drivers
            builders["segments"] = lambda feature=None: charts.plot_segments(segments, select_feature(feature))
        if steps and segments:
            builders["chain_bias"] = plot_chain_bias
        return builders

    def _render_page(self, **context: object) -> str:
        return super()._render_page(
            charts=self._create_charts(),
            campaign_spend=Estimate(self.plan.spend.value, self.plan.spend.error, *self.plan.realised_spend),
            ranking_table=tabulate_ranking(self.quality),
            slopes_table=tabulate_slopes(self.quality),
            widen_interval=widen_interval,
            **context,
        )
