"""How much to spend: held-out gain at every budget."""

import math
from dataclasses import dataclass

import numpy as np

from chainlift.policy.spend_matching import MatchedPolicy
from chainlift.stats.estimates import Estimate

_POINT_COUNT, _CAPPED_POINT_COUNT = 21, 11  # with caps, each point is solved separately
_MARGINAL_FRACTION = 0.2  # the final fraction of the plan's spend over which the marginal gain is estimated


@dataclass(frozen=True)
class GainPoint:
    spend: float
    gain: Estimate


@dataclass(frozen=True)
class GainCurve:
    """Gain against spend, within the caps and with any holdout and exploration."""

    axis: str  # "spend"; or "treated" where arms are free, and points count the units that get one
    points: list[GainPoint]  # `plan` and `most_profitable` are among them
    plan: GainPoint
    single_arms: dict[str, GainPoint]  # each arm given to all who may get it
    most_profitable: GainPoint | None  # at the spend of the send list that no budget limits
    marginal_gain: Estimate | None  # per unit of spend, over the last fifth of the plan's


def compute_gain_curve(match: MatchedPolicy, unbudgeted_outlay: float | None) -> GainCurve:
    """`unbudgeted_outlay` is that of the send list without its budget; None if the budget does not bind."""
    evaluator, frontier = match.evaluator, match.frontier
    constraints, cost_model = evaluator.constraints, evaluator.constraints.cost_model

    def evaluate_point(policy: np.ndarray) -> GainPoint:
        return GainPoint(evaluator.compute_spend(policy), evaluator.estimate_total(evaluator.compute_gains(policy)))

    plan = best = evaluate_point(match.policy)
    if unbudgeted_outlay is not None:
        best = evaluate_point(frontier.match(unbudgeted_outlay * (match.fraction or 1)))
    # The curve continues past the peak of profit, to where no arm is predicted to earn more before costs.
    highest_earning = np.where(constraints.allowed, evaluator.expected.benefit, -np.inf).argmax(axis=1)
    start, end = frontier.min_outlay, evaluator.predict_outlay(highest_earning) * (match.fraction or 1)
    point_count = _CAPPED_POINT_COUNT if np.isfinite(constraints.caps).any() else _POINT_COUNT
    reduced_outlays = start + (match.outlay - start) * np.array([1 - _MARGINAL_FRACTION, 0.6, 0.4, 0.2])
    outlays = np.r_[reduced_outlays, np.linspace(start, max(end, match.outlay), point_count)]
    policies = frontier.sweep(outlays)
    reduced_policy = next(policies)
    swept = [evaluate_point(reduced_policy), *map(evaluate_point, policies)]
    others = [point for point in swept if not any(math.isclose(point.spend, exact.spend) for exact in (plan, best))]
    step = plan.spend - swept[0].spend if cost_model.has_costs else 0
    marginal_gains = evaluator.compute_gains(match.policy) - evaluator.compute_gains(reduced_policy)
    return GainCurve(
        axis="spend" if cost_model.has_costs else "treated",
        points=sorted({point.spend: point for point in (*others, best, plan)}.values(), key=lambda point: point.spend),
        plan=plan,
        single_arms={
            constraints.arms[arm]: evaluate_point(arm * constraints.allowed[:, arm])
            for arm in range(1, len(constraints.arms))
        },
        most_profitable=best if cost_model.in_money and cost_model.has_costs else None,
        marginal_gain=evaluator.estimate_total(marginal_gains) * (1 / step) if step > 0 else None,
    )
