"""The result of `compare`: several models' plans, evaluated on the same held-out rows."""

from dataclasses import dataclass

from chainlift.policy.baselines import BaselineComparison
from chainlift.policy.policy_value import PolicyValue
from chainlift.quoting import quote_label
from chainlift.reporting.charts import GREY, IntervalPlot, create_rows
from chainlift.reporting.formatting import Block, TextTable, format_estimate, format_number, join_words
from chainlift.results import model_ranking as ranking
from chainlift.results.base import ChartBuilders, Frames, describe_findings
from chainlift.results.model_ranking import format_differences, mark_significant
from chainlift.results.plan_summary import format_constraints
from chainlift.results.report import Report
from chainlift.results.schema import build_frame, get_items
from chainlift.stats.estimates import Estimate
from chainlift.stats.multiple_testing import PairedDifference


@dataclass(frozen=True)
class Candidate:
    """One model's plan, with baselines at its spend. The flags are corrected for the number of models."""

    plan: PolicyValue
    response: BaselineComparison  # the best single arm, given first to the rows most likely to reach the last stage
    beats_random: bool
    beats_single_arms: bool  # every one of them, and treating nobody
    beats_response: bool
    loss: Estimate  # doubly robust; below 0 is better than a constant effect
    seconds: float  # the duration of its largest fit

    @property
    def beats_baselines(self) -> bool:
        return self.beats_random and self.beats_single_arms


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    objective: str
    constraints: list[str]
    customers: int
    models: dict[str, Candidate]  # by decreasing gain
    gain_gaps: dict[str, PairedDifference]
    loss_gaps: dict[str, PairedDifference]  # by increasing loss
    failures: dict[str, str]

    _template = "comparison.html"

    @property
    def answer(self) -> list[str]:
        """The summary sentences of the terminal, the report and the JSON."""
        best_name, best = next(iter(self.models.items()))
        beat_baselines = _format_subject([name for name, model in self.models.items() if model.beats_baselines])
        beat_response = _format_subject([name for name, model in self.models.items() if model.beats_response])
        return [
            f"{beat_baselines} shown to beat both the best single arm and random targeting, at the same spend.",
            f"{beat_response} shown to beat ranking by response.",
            f"On {self.customers:,} customers {best_name} earns {format_estimate(best.plan.gain, labeled=True)} "
            f"{self.objective} over giving everyone {quote_label(self.audit.roles.control)}.",
            *ranking.describe_ranking(self.gain_gaps, "earns the most, and being picked for that flatters its figure"),
            *ranking.describe_ranking(self.loss_gaps, "has the lowest doubly robust loss"),
            *ranking.describe_failures(self.failures),
            *self.audit.assumptions,
            f"These figures come from {self._describe_rows()}, the same for every model.",
        ]

    def _get_baselines(self) -> dict[str, BaselineComparison]:
        """Return the baselines at the spend of the model with the highest gain."""
        best = next(iter(self.models.values()))
        single, random = best.plan.best_single_arm, best.plan.random
        return {best.response.name: best.response, f"{quote_label(single.name)} alone": single, random.name: random}

    def _tabulate_gains(self) -> TextTable:
        best, differences = next(iter(self.models)), format_differences(self.gain_gaps)
        rows = [
            [name, format_estimate(model.plan.gain), format_number(model.plan.spend.value), differences[name]]
            for name, model in self.models.items()
        ]
        for name, baseline in self._get_baselines().items():
            rows.append([name, format_estimate(baseline.gain), f"as {best}", format_estimate(baseline.lead)])
        return TextTable("Held-out value", ["Plan", self.objective, "Spend", f"Behind {best}"], rows)

    def _tabulate_leads(self) -> TextTable:
        rows = [
            [
                name,
                mark_significant(format_estimate(model.plan.random.lead, sign=True), model.beats_random),
                mark_significant(format_estimate(model.plan.best_single_arm.lead, sign=True), model.beats_single_arms),
                mark_significant(format_estimate(model.response.lead, sign=True), model.beats_response),
            ]
            for name, model in self.models.items()
        ]
        header = ["Model", "Over random targeting", "Over the best single arm", "Over ranking by response"]
        return TextTable("Each model's lead, at its own spend", header, rows)

    def _tabulate_losses(self) -> TextTable:
        outcome, has_value = self.audit.objective_outcome, self.audit.roles.value
        factor, unit = (1.0, "its squared units") if has_value else (ranking.SQUARED_POINTS, "squared points")
        rows = [
            [name, format_estimate(self.models[name].loss, factor), difference, f"{self.models[name].seconds:,.2f}"]
            for name, difference in format_differences(self.loss_gaps, factor).items()
        ]
        title = f"Doubly robust loss of uplift in {outcome}, in {unit} (below 0 beats one effect for all)"
        return TextTable(title, ["Model", "Loss", f"Behind {next(iter(self.loss_gaps))}", "Seconds to fit"], rows)

    def _plot_gains(self) -> IntervalPlot:
        rows = create_rows({name: model.plan.gain for name, model in self.models.items()})
        rows += create_rows({name: baseline.gain for name, baseline in self._get_baselines().items()}, GREY)
        return IntervalPlot(rows, self.objective, sign=False)

    def _plot_differences(self) -> IntervalPlot:
        """Plot the paired difference of the best model from each other model and each baseline."""
        _, *others = self.gain_gaps.items()
        rows = create_rows({mark_significant(name, item.is_significant): item.estimate for name, item in others})
        rows += create_rows({name: baseline.lead for name, baseline in self._get_baselines().items()}, GREY)
        return IntervalPlot(rows, f"lead, in {self.objective}")

    def _build_blocks(self) -> list[Block]:
        tables = [self._tabulate_gains(), self._tabulate_leads(), self._tabulate_losses()]
        notes = [ranking.SIGNIFICANCE_NOTE, *describe_findings(self.audit.findings)]
        return [*self.answer, format_constraints(self.constraints), *tables, *notes]

    def _build_frames(self) -> Frames:
        rows = (
            {"model": name, "gain": model.plan.gain, "behind": self.gain_gaps[name].estimate}
            | {key: value for key, value in get_items(model).items() if key not in ("plan", "response")}
            for name, model in self.models.items()
        )
        return {"models": build_frame(rows), **self.audit._build_frames()}

    def _get_chart_builders(self) -> ChartBuilders:
        return {"models": self._plot_gains, "gaps": self._plot_differences}


def _format_subject(names: list[str]) -> str:
    return f"{join_words(names)} {'are' if names[1:] else 'is'}" if names else "No model is"
