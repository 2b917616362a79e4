"""The result of `plan`: each customer's arm."""

from dataclasses import dataclass, field

import pyarrow as pa

from chainlift.causal.findings import Finding
from chainlift.files import StrPath
from chainlift.io.writing import get_output_extension, write_table
from chainlift.policy.plan_file import PlanFile
from chainlift.quoting import quote_label
from chainlift.reporting.charts import IntervalPlot, create_rows
from chainlift.reporting.formatting import Block, format_number, join_words
from chainlift.results.base import ChartBuilders, Frames, Result
from chainlift.results.plan_summary import format_constraints, format_spend
from chainlift.results.schema import build_frame, format_json


@dataclass(frozen=True, repr=False)
class SendList(Result):
    """Totals are sums of predictions. An `Evaluation` measures the gain of such a plan."""

    table: pa.Table  # the id, arm, expected_gain, expected_cost and propensity of each row, in input order
    objective: str
    constraints: list[str]
    rows: dict[str, int]  # by arm
    customers: dict[str, int]  # the same, with the rows of a repeated id counted once where they are averaged
    expected_gain: float  # NaN if `in_sample`
    expected_spend: float
    realised_spend: tuple[float, float]  # an approximate 95% prediction interval
    prices: PlanFile
    findings: list[Finding] = field(default_factory=list)  # drift of the customers from the model's training rows
    in_sample: bool = False  # whether it lists the model's training rows, whose predicted gains are omitted

    def save(self, path: StrPath, prices: StrPath | None = None) -> None:
        """Write the send list, as in `send_list.save("plan.csv", prices="plan.json")`.

        Args:
            path: The file for the list, in the format of its extension.
            prices: A JSON file for the shadow prices, which decide one customer at a time.
        """
        get_output_extension(path)
        with self._replace_files(path, *filter(None, [prices])) as temporary_paths:
            write_table(self.table, temporary_paths[0])
            if prices:
                temporary_paths[1].write_text(format_json(self.prices), encoding="utf-8")

    def _describe_allocation(self) -> str:
        (control, control_count), *treated = self.customers.items()
        offers = join_words([f"{quote_label(arm)} to {count:,}" for arm, count in treated if count])
        clauses = [f"gives {offers}"] * bool(offers)
        clauses += [f"leaves {control_count:,} on {quote_label(control)}"] * bool(control_count)
        clauses += [f"spends {format_spend(self.expected_spend, self.realised_spend)}"] * bool(self.expected_spend)
        sentence = f"The send list maximises {self.objective}: it {join_words(clauses, ', and ')}."
        if repeat_count := sum(self.rows.values()) - sum(self.customers.values()):
            return f"{sentence} Send once to each id: {repeat_count:,} rows repeat an id, and share its arm and cost."
        return sentence

    def _build_blocks(self) -> list[Block]:
        prediction = (
            f"The prediction is {format_number(self.expected_gain)} {self.objective}. That is a sum of predictions; "
            "`chainlift run` and `chainlift evaluate` measure what a plan earns, with an interval."
        )
        return [
            format_constraints(self.constraints),
            self._describe_allocation(),
            *([] if self.in_sample else [prediction]),
        ]

    def _build_frames(self) -> Frames:
        return {"send_list": self.table, "drift": build_frame(self.findings, Finding)}

    def _get_chart_builders(self) -> ChartBuilders:
        return {"arms": lambda: IntervalPlot(create_rows(self.rows, as_bars=True), "customers", sign=False)}
