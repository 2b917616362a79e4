"""The results of `run`, with and without a treatment."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chainlift.causal.findings import POST_TREATMENT_CAVEAT
from chainlift.files import StrPath
from chainlift.models.base import FunnelModel
from chainlift.registry import MODELS
from chainlift.reporting.formatting import Block
from chainlift.results.base import RUN_FILES, ChartBuilders, Frames, Result, check_no_stale_plan, describe_findings
from chainlift.results.evaluation import Evaluation
from chainlift.results.funnel_evaluation import FunnelEvaluation
from chainlift.results.plan_summary import format_constraints
from chainlift.results.schema import to_builtins
from chainlift.results.send_list import SendList

_DRIFT_NOTE = "The customers to plan for differ markedly from those rows, so the figures may not carry over."
_IN_SAMPLE_NOTE = (
    "Without --customers, the send list is for the experiment's own rows. The model was fitted on them, so their "
    "expected_gain is left empty."
)


@dataclass(frozen=True, repr=False)
class Run(Result):
    evaluation: Evaluation
    model: FunnelModel
    plan: SendList

    @property
    def answer(self) -> list[str]:
        """The summary sentences of the terminal, the report and summary.json."""
        notes = [_DRIFT_NOTE] * bool(self.plan.findings) + [_IN_SAMPLE_NOTE] * self.plan.in_sample
        return self.evaluation.answer + notes

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of summary.json, as in `run.to_dict()["send_list"]["expected_spend"]`."""
        items = {"answer": self.answer, "model": MODELS.get_name(self.model), "send_list": self.plan.to_dict()}
        return self.evaluation.to_dict() | items | {"diagnostics": to_builtins(self.model.diagnostics_)}

    def _describe_convergence(self) -> str:
        return (
            "Its Markov chains have a median R-hat of {r_hat:.2f}, above 1.1 for {high_r_hat_fraction:.0%} of "
            "predictions, and a median effective sample size of {effective_sample_size:.0f}."
        ).format_map(self.model.diagnostics_ or {})

    def save(self, folder: StrPath) -> None:
        """Write the report, summary, model, send list and prices to `folder` atomically, as in `run.save("out")`."""
        page = self.evaluation._render_page(run=self, model_name=MODELS.get_name(self.model))
        with self._replace_files(*(Path(folder, name) for name in RUN_FILES)) as (report, summary, model, plan, prices):
            report.write_text(page, encoding="utf-8")
            summary.write_text(self.to_json(), encoding="utf-8")
            self.model.save(model)
            self.plan.save(plan, prices)

    def _build_blocks(self) -> list[Block]:
        notes = describe_findings(self.evaluation.audit._merge_findings())
        notes += [POST_TREATMENT_CAVEAT] * any(finding.kind == "leak" for finding in self.evaluation.audit.findings)
        plan = self.plan._describe_allocation(), format_constraints(self.plan.constraints)
        return [*self.answer, *plan, *self.evaluation._tabulate_segments(), *notes]

    def _build_frames(self) -> Frames:
        return self.evaluation._build_frames() | self.plan._build_frames()

    def _get_chart_builders(self) -> ChartBuilders:
        return self.evaluation._get_chart_builders() | self.plan._get_chart_builders()


@dataclass(frozen=True, repr=False)
class FunnelRun(Result):
    """A run without a treatment, and so without a plan."""

    evaluation: FunnelEvaluation
    model: FunnelModel

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of summary.json, as in `run.to_dict()["models"]`."""
        items = {"model": MODELS.get_name(self.model), "no_plan": self.evaluation._no_plan_note}
        return self.evaluation.to_dict() | items

    def save(self, folder: StrPath) -> None:
        """Write the report, summary and model to `folder` atomically, as in `run.save("out")`."""
        check_no_stale_plan(folder)
        with self._replace_files(*(Path(folder, name) for name in RUN_FILES[:3])) as (report, summary, model):
            self.evaluation.save(report)
            summary.write_text(self.to_json(), encoding="utf-8")
            self.model.save(model)

    def _build_blocks(self) -> list[Block]:
        return [*self.evaluation._build_blocks(), "", self.evaluation._no_plan_note]

    def _build_frames(self) -> Frames:
        return self.evaluation._build_frames()

    def _get_chart_builders(self) -> ChartBuilders:
        return self.evaluation._get_chart_builders()
