"""The base of the results that are measured on held-out rows, and saved as an HTML report."""

from dataclasses import dataclass
from typing import ClassVar, get_args

from chainlift.causal.findings import POST_TREATMENT_CAVEAT, MinorKind
from chainlift.files import StrPath
from chainlift.results import model_ranking, plan_summary
from chainlift.results.audit import Audit
from chainlift.results.base import Result

_ROW_DESCRIPTIONS = {
    "sequential folds": "{:,} rows, each predicted by a model that never saw it",
    "holdout": "{:,} rows held out from the model",
    "latest rows": "the latest {:,} rows, which the model never saw",
    "given rows": "{:,} rows",
}


@dataclass(frozen=True, repr=False)
class Report(Result):
    _template: ClassVar[str]
    audit: Audit
    evaluation_row_count: int
    method: str  # how those rows were held out from the model

    def _describe_rows(self) -> str:
        return _ROW_DESCRIPTIONS[self.method].format(self.evaluation_row_count)

    def save(self, path: StrPath) -> None:
        """Write the report to `path` as one HTML page that opens offline, as in `result.save("report.html")`."""
        page = self._render_page()
        with self._replace_files(path) as (temporary_path,):
            temporary_path.write_text(page, encoding="utf-8")

    def _render_page(self, **context: object) -> str:
        from chainlift.reporting.page import render_page  # matplotlib and jinja take a second to import

        warnings = [finding for finding in self.audit._merge_findings() if finding.kind not in get_args(MinorKind)]
        context |= {"result": self, "audit": self.audit, "roles": self.audit.roles, "warnings": warnings}
        context |= {"plan_summary": plan_summary, "model_ranking": model_ranking}
        return render_page("chainlift.results", self._template, post_treatment_caveat=POST_TREATMENT_CAVEAT, **context)
