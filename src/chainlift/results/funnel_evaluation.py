"""The evaluation of a funnel without a treatment: each model against one independent model per stage."""

import math
from dataclasses import dataclass, replace

from chainlift.reporting.charts import BLACK, IntervalPlot, create_rows
from chainlift.reporting.formatting import Block, TextTable, format_estimate, join_words
from chainlift.results import model_ranking as ranking
from chainlift.results.base import ChartBuilders, Frames, describe_findings, select_label
from chainlift.results.report import Report
from chainlift.results.schema import build_frame, get_items
from chainlift.results.uplift_quality import Quintile, plot_quintiles
from chainlift.stats.estimates import Estimate
from chainlift.stats.multiple_testing import PairedDifference

MIN_EVENT_COUNT = 30  # with fewer events, an interval omits most of the sampling variance


@dataclass(frozen=True)
class StageMetrics:
    """Metrics of the predicted probability of one stage. Differences are paired, against the independent model."""

    log_loss: Estimate
    auc: Estimate
    observed_over_predicted: Estimate  # 1 if calibrated
    slope: Estimate  # of the outcome on the prediction; 1 if calibrated
    quintiles: list[Quintile]
    loss_reduction: Estimate
    auc_lead: Estimate
    verdict: str  # "better", "worse" or "not shown", by log loss and corrected for the number of stages and models


@dataclass(frozen=True, repr=False)
class FunnelEvaluation(Report):
    event_counts: dict[str, int]  # the number of evaluation rows that reached each stage
    baseline: str  # a description of the independent models
    independent: dict[str, StageMetrics]  # by stage
    models: dict[str, dict[str, StageMetrics]]  # by model and stage, by increasing loss
    loss_gaps: dict[str, PairedDifference]  # in log loss, summed over the stages
    seconds: dict[str, float]  # the duration of each model's largest fit
    failures: dict[str, str]

    _template = "funnel_evaluation.html"
    _no_plan_note = (
        "There is no plan: without --treatment there are no arms to choose among, and no uplift. `chainlift score` "
        "gives each row's probabilities, and `chainlift rank` chooses among each request's candidates."
    )

    @property
    def answer(self) -> list[str]:
        """The summary sentences of the terminal, the report and summary.json."""
        best, stages = next(iter(self.models.items()))
        sentences = [_describe_verdict(name, metrics) for name, metrics in self.models.items()]
        sentences += ranking.describe_ranking(self.loss_gaps, "has the lowest log loss, summed over the stages")
        sentences += [
            f"For {stage}, {best} has an AUC of {format_estimate(metrics.auc)}, and there were "
            f"{format_estimate(metrics.observed_over_predicted)} events for each that it predicted."
            for stage, metrics in stages.items()
            if math.isfinite(metrics.auc.value)
        ]
        sentences += [
            f"{f'Only {count}' if count else 'None'} of the test rows reached {stage}, too few to trust its figures."
            for stage, count in self.event_counts.items()
            if count < MIN_EVENT_COUNT
        ]
        source = f"These figures come from {self._describe_rows()}. The independent models are {self.baseline}."
        return [*sentences, *ranking.describe_failures(self.failures), source]

    def _tabulate_metrics(self) -> list[Block]:
        accuracy, calibration, leads = [], [], []
        for stage in self.event_counts:
            for name, stages in (*self.models.items(), ("independent models", self.independent)):
                metrics, ratio = stages[stage], stages[stage].observed_over_predicted
                accuracy.append([stage, name, format_estimate(metrics.log_loss), format_estimate(metrics.auc)])
                calibration.append([stage, name, format_estimate(ratio), format_estimate(metrics.slope)])
                if stages is not self.independent:
                    loss = format_estimate(metrics.loss_reduction, sign=True)
                    auc = format_estimate(metrics.auc_lead, sign=True)
                    leads.append([stage, name, ranking.mark_significant(loss, metrics.verdict != "not shown"), auc])
        differences, labels = ranking.format_differences(self.loss_gaps), ["Stage", "Model"]
        totals = [[name, difference, f"{self.seconds[name]:,.2f}"] for name, difference in differences.items()]
        totals_header = ["Model", f"Behind {next(iter(differences))}", "Seconds to fit"]
        return [
            TextTable("Accuracy", [*labels, "Log loss", "AUC"], accuracy, 2),
            TextTable("Calibration (1 is right)", [*labels, "Observed over predicted", "Slope"], calibration, 2),
            TextTable("Lead over independent models (below 0 is harm)", [*labels, "Log loss saved", "AUC"], leads, 2),
            TextTable("Log loss, summed over the stages", totals_header, totals if len(totals) > 1 else []),
            ranking.SIGNIFICANCE_NOTE,
        ]

    def _plot_loss_reductions(self, stage: str) -> IntervalPlot:
        reductions = {name: stages[stage].loss_reduction for name, stages in self.models.items()}
        return IntervalPlot(create_rows(reductions), "log loss saved")

    def _plot_calibration(self, stage: str) -> IntervalPlot:
        quintiles = next(iter(self.models.values()))[stage].quintiles
        return replace(plot_quintiles(quintiles, BLACK, 100, "share that reach the stage"), sign=False, unit="%")

    def _build_blocks(self) -> list[Block]:
        return [*self.answer, *self._tabulate_metrics(), *describe_findings(self.audit.findings)]

    def _build_frames(self) -> Frames:
        rows = (
            {"model": name, "stage": stage, **get_items(metrics)}
            for name, stages in {**self.models, "independent": self.independent}.items()
            for stage, metrics in stages.items()
        )
        return {"stages": build_frame(rows), **self.audit._build_frames()}

    def _get_chart_builders(self) -> ChartBuilders:
        stages, last = self.independent, self.audit.roles.funnel[-1]
        return {
            "stages": lambda outcome=last: self._plot_loss_reductions(select_label("outcome", stages, outcome)),
            "calibration": lambda outcome=last: self._plot_calibration(select_label("outcome", stages, outcome)),
        }


def _describe_verdict(name: str, stages: dict[str, StageMetrics]) -> str:
    if all(metrics.loss_reduction.value == metrics.loss_reduction.error == 0 for metrics in stages.values()):
        return f"{name} shares nothing between stages here, so it matches one independent model per stage."
    clauses = []
    for verdict in ("worse", "better"):
        if matching := [stage for stage, metrics in stages.items() if metrics.verdict == verdict]:
            clauses.append(f"{join_words(matching)} {verdict}")
    if not clauses:
        return f"{name} is not shown to predict any stage better or worse than one independent model per stage."
    return f"{name} predicts {' but '.join(clauses)} than one independent model per stage."
