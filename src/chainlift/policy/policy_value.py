"""Off-policy evaluation: a policy's value on held-out rows, compared with baseline policies."""

from dataclasses import dataclass, replace

import numpy as np

from chainlift.policy.baselines import BaselineComparison, Baselines
from chainlift.policy.evaluator import PolicyEvaluator, compute_change, to_probabilities
from chainlift.stats.estimates import Estimate
from chainlift.stats.multiple_testing import widen_interval
from chainlift.stats.potential_outcomes import select_arm

RANDOM = "random targeting"


@dataclass(frozen=True)
class PolicyValue:
    """Totals for the whole list of customers. Gains are over giving everyone control."""

    gain: Estimate
    predicted_gain: float  # the predicted gain
    has_costs: bool
    spend: Estimate  # in expectation, control's cost included
    realised_spend: tuple[float, float]  # a 95% prediction interval for one campaign
    roi: Estimate | None  # gain over `extra_spend`, where both are money
    rows: dict[str, float]  # given each arm
    outcomes: dict[str, Estimate]  # the change in each stage, the value and each guardrail
    single_arms: list[BaselineComparison]  # each arm alone, assigned at random
    best_single_arm: BaselineComparison  # its intervals are widened for the selection among the arms
    best_arm_treated_fraction: float  # the fraction of the customers that get it
    best_arm_eligible_fraction: float  # the fraction that is eligible for it
    random: BaselineComparison  # the plan's own mix of arms, assigned at random
    beats_baselines: bool  # whether it significantly beats treating nobody, every single arm and random targeting
    extra_spend: float  # over giving everyone control
    treats_anyone: bool


def evaluate_policy(evaluator: PolicyEvaluator, policy: np.ndarray, outcome_names: list[str]) -> PolicyValue:
    constraints, arms, cost_model = evaluator.constraints, evaluator.constraints.arms, evaluator.constraints.cost_model
    policy = to_probabilities(policy, len(arms))
    baselines = Baselines(evaluator, policy)
    single_arms, treated_fractions = [], []
    for arm in range(1, len(arms)):
        gains, fraction = baselines.assign_arm(arm)
        single_arms.append(baselines.compare(arms[arm], gains))
        treated_fractions.append(fraction)
    allowed = evaluator.sample.normalized_weight @ constraints.allowed[:, 1:]
    best = max(range(len(single_arms)), key=lambda index: (allowed[index] > 0, single_arms[index].gain.value))
    random = baselines.compare(RANDOM, baselines.shuffle_arms())
    gain, (spend, realised) = evaluator.estimate_total(baselines.gains), _estimate_spend(evaluator, policy)
    extra_spend, tolerance = spend.value - evaluator.get_control_spend(), 1e-9 * abs(gain.value)
    roi = None
    if cost_model.in_money and extra_spend > 1e-9 * spend.value:
        measured = evaluator.sample.ratio(baselines.gains, compute_change(evaluator.score_payoffs.cost, policy))
        roi = _replace_value(measured, gain.value / extra_spend)
    weight = evaluator.weight * cost_model.exposure[:, 0]
    counts = np.r_[0, weight @ policy[:, 1:]] + np.bincount(constraints.fallback, weight * policy[:, 0], len(arms))
    columns = map(constraints.substitute_fallback, evaluator.scores.list_columns())
    changes = (compute_change(column, policy) * cost_model.exposure[:, 0] for column in columns)
    leads = [gain, *(baseline.lead for baseline in (*single_arms, random))]
    return PolicyValue(
        gain=gain,
        predicted_gain=float(evaluator.weight @ compute_change(evaluator.expected.gain, policy)),
        has_costs=cost_model.has_costs,
        spend=spend,
        realised_spend=realised,
        roi=roi,
        rows=dict(zip(arms, counts.tolist(), strict=True)),
        outcomes=dict(zip(outcome_names, map(evaluator.estimate_total, changes), strict=True)),
        single_arms=single_arms,
        best_single_arm=_adjust_for_selection(single_arms[best], max(int(np.count_nonzero(allowed)), 1)),
        best_arm_treated_fraction=treated_fractions[best],
        best_arm_eligible_fraction=float(allowed[best]),
        random=random,
        beats_baselines=all(lead.low > tolerance for lead in leads),  # intersection-union: no multiplicity correction
        extra_spend=extra_spend,
        treats_anyone=bool(policy[:, 1:].any()),
    )


def _adjust_for_selection(best: BaselineComparison, arm_count: int) -> BaselineComparison:
    """The maximum of `arm_count` gains is biased upward, so widen the bounds that would overstate it."""
    gain = replace(best.gain, low=widen_interval(best.gain, arm_count).low)
    return BaselineComparison(best.name, gain, replace(best.lead, high=widen_interval(best.lead, arm_count).high))


def _replace_value(measured: Estimate, value: float) -> Estimate:
    """Report `value` with the interval of `measured`, extended to contain it."""
    return Estimate(value, measured.error, min(measured.low, value), max(measured.high, value))


def _estimate_spend(evaluator: PolicyEvaluator, policy: np.ndarray) -> tuple[Estimate, tuple[float, float]]:
    """Return the expected spend, and a prediction interval for the spend of one campaign."""
    constraints = evaluator.constraints
    spend = evaluator.compute_spend(policy) if constraints.cost_model.has_costs else 0.0
    if not constraints.cost_model.has_redemption_costs:
        return Estimate(spend, 0.0, spend, spend), (spend, spend)
    outlay = evaluator.measure_outlay(policy)
    measured = evaluator.get_control_spend() + outlay.value
    # Each row's cost under its logged arm, against the prediction, gives the variance of redemptions.
    column = np.where(evaluator.arm == constraints.fallback, 0, evaluator.arm)
    probability = select_arm(policy, column) * (constraints.resolve(column) == evaluator.arm)
    residual = select_arm(constraints.compute_payoffs(evaluator.observed).cost - evaluator.expected.cost, column)
    totals = evaluator.sample.sum_by_cluster(residual * np.sqrt(probability * evaluator.weight / evaluator.propensity))
    estimates = [spend, measured]
    if evaluator.folds.max() > 0:
        # The list comes from a refitted model. Its prediction has its own sampling error, about as large as the
        # measurement's and independent of it, so the interval is wider and spans both figures.
        estimates.append(evaluator.get_control_spend() + evaluator.predict_outlay(policy))
        outlay = outlay * np.sqrt(2)
    low, high = min(estimates), max(estimates)
    margin = 1.96 * float(np.sqrt(outlay.error**2 + totals @ totals))
    expected = Estimate(spend, outlay.error, low + outlay.low - outlay.value, high + outlay.high - outlay.value)
    return expected, (max(low - margin, 0.0), high + margin)
