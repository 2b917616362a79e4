"""The result of `audit`: the columns that were read, each arm's effect, and problems with the design."""

from dataclasses import dataclass

from chainlift.causal.findings import POST_TREATMENT_CAVEAT, Finding
from chainlift.config.options import Roles
from chainlift.data.checks import format_list
from chainlift.quoting import quote_label
from chainlift.reporting.charts import IntervalPlot, create_rows
from chainlift.reporting.formatting import Block, TextTable, format_estimate
from chainlift.results.base import ChartBuilders, Frames, Result, describe_findings, select_label
from chainlift.results.schema import build_frame, get_items
from chainlift.stats.effects import Effect

_MAX_LISTED_LEAKS = 4


@dataclass(frozen=True)
class ArmSummary:
    rows: int
    rates: dict[str, float]  # by stage, with sample weights and no other adjustment
    value: float | None  # the mean per row


@dataclass(frozen=True, repr=False)
class Audit(Result):
    rows: int
    roles: Roles
    features: dict[str, str]  # the inferred type of each column that models use
    excluded_features: list[str]
    arms: dict[str, ArmSummary]  # control first
    assignment: str  # the source of the propensities: "given", "shares", "strata" or "model"
    balance_p_value: float | None
    effects: list[Effect]
    findings: list[Finding]
    design: list[str]  # the design that was used, as sentences
    assumptions: list[str]  # untestable ones, which the summary must state
    checks: str  # a sentence that lists what was checked

    @property
    def objective_outcome(self) -> str:
        """The outcome that uplift is evaluated on: the value or, without one, the last stage."""
        return self.roles.value or self.roles.funnel[-1]

    def _get_effect_axis(self, outcome: str) -> tuple[float, str]:
        """Return the scale factor and the axis label for an effect on `outcome`."""
        if outcome in self.roles.funnel:
            return 100, f"percentage points of {outcome}"
        return 1, f"change in {outcome} per customer"

    def _merge_findings(self) -> list[Finding]:
        """Return the findings with the leaks that were excluded last, and merged into one if there are many."""
        features = self.features.keys()
        leaks = [item for item in self.findings if item.kind == "leak" and features.isdisjoint(item.columns)]
        others = [finding for finding in self.findings if finding not in leaks]
        if len(leaks) <= _MAX_LISTED_LEAKS:
            return others + leaks
        columns = tuple(name for leak in leaks for name in leak.columns)
        message = f"Left out {len(columns):,} columns that give away the arm or an outcome: {format_list(columns)}."
        return [*others, Finding("leak", f"{message} The audit gives the evidence for each.", columns)]

    def _tabulate_features(self) -> TextTable:
        dtypes = dict.fromkeys(self.features.values())
        rows = [[dtype, ", ".join(name for name in self.features if self.features[name] == dtype)] for dtype in dtypes]
        rows += [["left out", ", ".join(self.excluded_features)]] * bool(self.excluded_features)
        return TextTable(f"Features of the {self.rows:,} rows", ["Read as", "Columns"], rows, 2)

    def _tabulate_arms(self) -> TextTable:
        rows = []
        for arm, summary in self.arms.items():
            mean_value = [] if summary.value is None else [f"{summary.value:,.3f}"]
            rows.append([arm, f"{summary.rows:,}", *(f"{rate:.3%}" for rate in summary.rates.values()), *mean_value])
        header = ["Arm", "Rows", *self.roles.funnel, *([f"mean {self.roles.value}"] if self.roles.value else [])]
        return TextTable("Raw rates", header, rows)

    def _tabulate_effects(self) -> TextTable:
        rows = []
        for effect in self.effects:
            factor, unit = (100, " points") if effect.outcome in self.roles.funnel else (1, "")
            rows.append([effect.outcome, effect.arm, format_estimate(effect.effect, factor, unit, sign=True)])
        title = f"Effects per customer, against {quote_label(self.roles.control)}"
        return TextTable(title, ["Outcome", "Arm", "Effect (95% interval)"], rows, 2)

    def _build_blocks(self) -> list[Block]:
        return [
            *(finding.message for finding in self.findings if finding.kind == "unresolved"),
            self._tabulate_features(),
            self._tabulate_arms(),
            self._tabulate_effects(),
            *self.design,
            *self.assumptions,
            *describe_findings(finding for finding in self.findings if finding.kind != "unresolved"),
            self.checks,
            POST_TREATMENT_CAVEAT,
        ]

    def _build_frames(self) -> Frames:
        return {
            "effects": build_frame(self.effects, Effect),
            "arms": build_frame({"arm": arm, **get_items(summary)} for arm, summary in self.arms.items()),
            "features": build_frame({"feature": name, "kind": dtype} for name, dtype in self.features.items()),
            "findings": build_frame(self.findings, Finding),
        }

    def _get_chart_builders(self) -> ChartBuilders:
        def plot_effects(outcome: str = self.roles.funnel[-1]) -> IntervalPlot:
            outcome = select_label("outcome", (effect.outcome for effect in self.effects), outcome)
            factor, axis_label = self._get_effect_axis(outcome)
            effects = {effect.arm: effect.effect * factor for effect in self.effects if effect.outcome == outcome}
            return IntervalPlot(create_rows(effects), axis_label)

        return {"effects": plot_effects}
