"""The result of `tune`: a hyperparameter search, and its best settings against the defaults."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from chainlift.files import StrPath
from chainlift.models.base import FunnelModel
from chainlift.registry import MODELS
from chainlift.reporting.charts import IntervalPlot, create_rows
from chainlift.reporting.formatting import Block, TextTable, format_estimate, format_number
from chainlift.results.base import TUNE_FILES, ChartBuilders, Frames, Result
from chainlift.results.model_ranking import SQUARED_POINTS
from chainlift.results.schema import build_frame
from chainlift.stats.estimates import Estimate

ROBUST_LOSS, LOG_LOSS, AUUC = "doubly robust loss", "log loss", "AUUC"
_UNITS = {
    ROBUST_LOSS: (SQUARED_POINTS, "in squared points; lower is better"),
    LOG_LOSS: (1, "summed over the stages; lower is better"),
    AUUC: (1000, "per 1,000 customers; higher is better"),
}
_MAX_LISTED_TRIALS = 10


@dataclass(frozen=True)
class Trial:
    settings: dict[str, Any]  # those that it changed
    outcome: str  # "finished", "pruned", "failed", or "repeat" of an earlier one
    value: float | None  # on the validation rows, so the best is optimistically biased


@dataclass(frozen=True, repr=False)
class Tuning(Result):
    """`tuned`, `default` and `lead` come from the test rows alone. A lead above 0 favours the tuned settings."""

    objective: str
    trials: list[Trial]  # the first has the default settings
    best: int
    settings: dict[str, Any]  # the best trial's, and those that were fixed
    test_row_count: int
    tuned: Estimate
    default: Estimate
    lead: Estimate
    model: FunnelModel  # with those settings, fitted on all rows
    value: str | None = None  # the value column, if uplift was evaluated on it and not on the last stage

    @property
    def model_name(self) -> str:
        return MODELS.get_name(self.model)

    @property
    def answer(self) -> list[str]:
        """The summary sentences of the terminal and summary.json."""
        (factor, unit), lead, outcomes = self._get_units(), self.lead, Counter(trial.outcome for trial in self.trials)
        trials = f"Trials: {', '.join(f'{count} {outcome}' for outcome, count in outcomes.items())}."
        score = (
            f"On {self.test_row_count:,} rows that no trial touched, their {self.objective} is "
            f"{format_estimate(self.tuned, factor, labeled=True)}, {unit}."
        )
        if not self.best:
            return ["No trial beat the default settings.", score, trials]
        verdict = "are shown to beat" if lead.low > 0 else "do worse than" if lead.high < 0 else "are not shown to beat"
        default, gain = format_estimate(self.default, factor), format_estimate(lead, factor, sign=True)
        return [
            f"The tuned settings {verdict} the defaults.",
            *["The saved model has the tuned ones. Fit one with the defaults instead."] * (lead.high < 0),
            score,
            f"The defaults score {default}, so tuning gains {gain}.",
            trials,
            f"Settings: {_format_settings(self.settings, prefix='--set ')}",
        ]

    def save(self, folder: StrPath) -> None:
        """Write the summary and the model to `folder` atomically, as in `tuning.save("search")`."""
        with self._replace_files(*(Path(folder, name) for name in TUNE_FILES)) as (summary, model):
            summary.write_text(self.to_json(), encoding="utf-8")
            self.model.save(model)

    def _get_units(self) -> tuple[float, str]:
        if self.value and self.objective == ROBUST_LOSS:
            return 1, f"in squared units of {self.value}; lower is better"
        return _UNITS[self.objective]

    def _build_blocks(self) -> list[Block]:
        factor, rows = self._get_units()[0], []
        values = {
            number: trial.value
            for number, trial in enumerate(self.trials, 1)
            if trial.outcome == "finished" and trial.value is not None
        }
        for number in sorted(values, key=values.__getitem__, reverse=self.objective == AUUC)[:_MAX_LISTED_TRIALS]:
            settings, value = _format_settings(self.trials[number - 1].settings), values[number] * factor
            rows.append([str(number), settings or "the defaults", format_number(value, abs(value) / 10)])
        title = "The best trials, on the rows that chose among them, which flatters the first"
        return [*self.answer, TextTable(title, ["Trial", "Settings", self.objective], rows, 2)]

    def _build_frames(self) -> Frames:
        rows = (
            {"trial": number, "outcome": trial.outcome, "value": trial.value, **trial.settings}
            for number, trial in enumerate(self.trials, 1)
        )
        return {"trials": build_frame(rows)}

    def _get_chart_builders(self) -> ChartBuilders:
        rows = create_rows({"Tuned": self.tuned, "The defaults": self.default})
        return {"tuning": lambda: IntervalPlot(rows, self.objective)}


def _format_settings(settings: dict[str, Any], prefix: str = "") -> str:
    return " ".join(
        f"{prefix}{name}={','.join(map(str, value)) + ',' if isinstance(value, tuple) else value}"
        for name, value in settings.items()
    )
