"""Evaluating a policy on held-out rows, from one array of doubly robust scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chainlift.causal.effects import list_outcome_names
from chainlift.data.bins import Bins
from chainlift.policy.constraint_text import describe_constraints
from chainlift.policy.constraints import Constraints
from chainlift.policy.evaluator import PolicyEvaluator
from chainlift.policy.gain_curve import compute_gain_curve
from chainlift.policy.policy_value import evaluate_policy
from chainlift.progress import logger
from chainlift.results.evaluation import Evaluation, Violation
from chainlift.stats.effects import Effect, decompose_by_stage, estimate_arm_effects
from chainlift.stats.estimates import WeightedSample
from chainlift.stats.potential_outcomes import Outcomes
from chainlift.workflows.audit import build_audit
from chainlift.workflows.cross_validation import OutOfFoldPredictions
from chainlift.workflows.heterogeneity import find_responders
from chainlift.workflows.plan_selection import Selection
from chainlift.workflows.preparation import Analysis
from chainlift.workflows.segments import estimate_segments
from chainlift.workflows.uplift_quality import measure_uplift_quality

_SALT = np.uint64(0x5DEECE66D)


def build_evaluator(
    analysis: Analysis, held_out: OutOfFoldPredictions, constraints: Constraints, customer_count: int
) -> PolicyEvaluator:
    """`customer_count` is the send list's `Constraints.count_customers`."""
    dataset = analysis.dataset
    rows = held_out.rows if len(held_out.rows) < len(dataset) else slice(None)
    value = None if dataset.value is None else dataset.value[rows, None]
    # If this data came from a plan with the same seed, unsalted keys would repeat the draws that assigned its arms.
    constraints, sample = replace(constraints, keys=constraints.keys ^ _SALT)[rows], analysis.sample[rows]
    return PolicyEvaluator(
        constraints=constraints,
        expected=constraints.compute_payoffs(held_out.outcomes),
        scores=analysis.extend_scores(analysis.scores, rows),
        observed=Outcomes(dataset.reached[rows, None], value),
        arm=dataset.arm[rows],
        propensity=dataset.propensity[rows],
        sample=sample,
        folds=held_out.folds,
        customers=customer_count / _compute_mean_exposure(constraints, sample),
    )


def _compute_mean_exposure(constraints: Constraints, sample: WeightedSample) -> float:
    exposure = constraints.cost_model.exposure[:, 0]
    return float(sample.normalized_weight @ exposure) if len(exposure) > 1 else 1.0


def estimate_arm_gains(analysis: Analysis, constraints: Constraints) -> list[Effect]:
    """Return each arm's effect on the objective. It needs no model, and so uses all rows."""
    sample, support = analysis.sample, analysis.support & constraints.allowed
    gain = constraints.cost_model.compute_payoffs(analysis.scores).gain / _compute_mean_exposure(constraints, sample)
    return estimate_arm_effects(constraints.objective, gain, constraints.arms, support, sample)


def build_evaluation(
    analysis: Analysis, constraints: Constraints, evaluator: PolicyEvaluator, policy: np.ndarray, method: str
) -> Evaluation:
    """Estimate the arms' effects and the value of `policy`, and test it against the budget and the minimum ROI."""
    arms, stages, support, sample = constraints.arms, analysis.experiment.stages, analysis.support, analysis.sample
    plan = evaluate_policy(evaluator, policy, list_outcome_names(analysis.experiment))
    violations, budget, min_roi = [], constraints.budget, constraints.limits.min_roi
    if budget is not None and plan.spend.low > budget * (1 + 1e-6):
        violations.append(Violation("budget", budget, plan.spend))
    if min_roi is not None and plan.roi and plan.roi.high < min_roi:
        violations.append(Violation("min_roi", min_roi, plan.roi))
    return Evaluation(
        subject="plan",
        objective=constraints.objective,
        in_money=constraints.cost_model.in_money,
        constraints=describe_constraints(constraints),
        customers=round(evaluator.customers * _compute_mean_exposure(evaluator.constraints, evaluator.sample)),
        evaluation_row_count=len(policy),
        method=method,
        audit=build_audit(analysis),
        arm_gains=estimate_arm_gains(analysis, constraints),
        stage_parts=decompose_by_stage(analysis.scores.funnel, arms, stages, support, sample) if stages[1:] else [],
        plan=plan,
        has_fallback=bool(constraints.fallback.any()),
        violations=violations,
    )


def evaluate_selection(
    analysis: Analysis,
    held_out: OutOfFoldPredictions,
    constraints: Constraints,
    selection: Selection,
    segments: Sequence[Bins] = (),
) -> Evaluation:
    """Evaluate the held-out counterpart of a send list."""
    logger.info("Evaluating the plan")
    match = selection.match
    evaluator, policy, target = match.evaluator, match.policy, match.target
    evaluation = build_evaluation(analysis, constraints, evaluator, policy, held_out.method)
    scores = analysis.scores[held_out.rows] if len(held_out.rows) < len(analysis.scores) else analysis.scores
    is_spend_measured = constraints.cost_model.has_redemption_costs and evaluator.prediction_scale is None
    exposure = _compute_mean_exposure(evaluator.constraints, evaluator.sample)
    return replace(
        evaluation,
        customers=round(match.frontier.evaluator.customers * exposure),
        plan=replace(evaluation.plan, treats_anyone=target.treats_anyone),
        curve=compute_gain_curve(match, selection.unbudgeted_outlay),
        quality=measure_uplift_quality(analysis, scores, held_out),
        responders=find_responders(analysis, held_out.rows, scores, evaluator, policy),
        segments=estimate_segments(analysis, segments, held_out.rows, evaluator, policy),
        withheld=selection.withheld,
        matched_fraction=match.fraction,
        predicted_spend=target.control_spend + target.outlay if is_spend_measured and match.fraction > 0 else None,
    )
