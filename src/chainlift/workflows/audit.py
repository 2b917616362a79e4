"""The audit of an experiment: its features, each arm's outcomes and effects, and the findings about its design."""

import numpy as np

from chainlift.causal.effects import estimate_effects
from chainlift.results.audit import ArmSummary, Audit
from chainlift.stats.potential_outcomes import Outcomes
from chainlift.workflows.preparation import Analysis


def build_audit(analysis: Analysis, scores: Outcomes | None = None) -> Audit:
    """`scores` replaces those of `analysis`."""
    experiment, dataset, design = analysis.experiment, analysis.experiment.dataset, analysis.experiment.design
    record, dtypes = design.record, {feature.name: feature.kind for feature in experiment.encoder.features}

    def average_by_arm(column: np.ndarray) -> list[float]:
        totals = np.bincount(dataset.arm, dataset.weight)
        return (np.bincount(dataset.arm, dataset.weight * column) / np.where(totals, totals, np.nan)).tolist()

    by_stage = dict(zip(experiment.stages, map(average_by_arm, dataset.reached.T), strict=True))
    rates = [{stage: means[arm] for stage, means in by_stage.items()} for arm in range(dataset.arm_count)]
    values = [None] * dataset.arm_count if dataset.value is None else average_by_arm(dataset.value)
    return Audit(
        rows=len(experiment),
        roles=experiment.roles,
        features={name: dtypes[name] for name in experiment.features if name in dtypes},
        excluded_features=[name for name in experiment.features if name not in dtypes],
        arms=dict(zip(experiment.arms, map(ArmSummary, np.bincount(dataset.arm).tolist(), rates, values), strict=True)),
        assignment=design.propensity_method,
        balance_p_value=design.balance_p_value,
        effects=record.unresolved_effects or estimate_effects(analysis, analysis.scores if scores is None else scores),
        findings=[*record.findings, *analysis.findings],
        design=record.statements,
        assumptions=record.assumptions,
        checks=record.describe_checks(),
    )
