"""An experiment's design, and the record of how the design step determined it."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from chainlift.causal.findings import Finding, FindingKind
from chainlift.causal.support import Support
from chainlift.stats.effects import Effect

PropensityMethod = Literal["given", "shares", "strata", "model"]  # "shares" is the overall arm fractions


@dataclass
class DesignRecord:
    """Each check appends to this as it runs."""

    statements: list[str] = field(default_factory=list)  # the design that is applied
    assumptions: list[str] = field(default_factory=list)  # untestable ones, which the headline states
    findings: list[Finding] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)  # noun phrases, for the checks that could run on this data
    unresolved_effects: list[Effect] | None = None  # if unresolved: intervals that span its interpretations

    def add_finding(self, kind: FindingKind, message: str, *columns: str, correction: str | None = None) -> None:
        """Record a problem, and a statement of any `correction` that the design makes for it."""
        self.findings.append(Finding(kind, message, columns))
        self.statements += filter(None, [correction])

    def list_findings(self, kind: FindingKind) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind == kind]

    def describe_checks(self) -> str:
        return f"Checked: {'; '.join(dict.fromkeys(self.checks))}."


@dataclass(frozen=True)
class Design:
    """The assignment mechanism. All but `given_propensity` are placeholders until `determine_design` sets them."""

    given_propensity: np.ndarray | None = None  # (rows,) for the arm received, or (rows, arms)
    propensity_method: PropensityMethod = "shares"
    min_propensity: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # a lower bound, (rows, arms)
    balance_p_value: float | None = None  # None where propensities were given
    support: Support | None = None  # the arms that a plan may give to any customer; None if there is no restriction
    record: DesignRecord = field(default_factory=DesignRecord)
