"""The greedy solution along each unit's upper convex hull of gain against cost, rounded to satisfy every constraint."""

from dataclasses import dataclass

import numpy as np

from chainlift.decide.dual import compute_shadow_prices
from chainlift.decide.problem import Problem, Solution, compute_net_value

_MAX_FILL_ITERATIONS = 50


@dataclass(frozen=True)
class HullPath:
    """All units' hull steps by decreasing slope. A prefix solves the LP relaxation, except for one fractional step."""

    cheapest_arm: np.ndarray  # (units,); the other arrays are (steps,)
    unit: np.ndarray
    arm: np.ndarray
    slope: np.ndarray  # incremental gain per unit of spend
    cumulative_spend: np.ndarray

    def solve(self, budget: float) -> tuple[np.ndarray, float]:
        """Return each unit's arm after the steps that fit `budget`, and the budget's shadow price."""
        step_count = int(self.cumulative_spend.searchsorted(budget, side="right"))
        arm = self.cheapest_arm.copy()
        arm[self.unit[:step_count]] = self.arm[:step_count]  # a unit's last step overwrites its earlier ones
        # The slope of the first omitted step, rounded up so that the price also rejects that step.
        return arm, float(self.slope[step_count]) * (1 + 1e-15) if step_count < len(self.slope) else 0.0


def build_hull_path(gain: np.ndarray, cost: np.ndarray, weight: np.ndarray) -> HullPath:
    """Find all units' hulls by gift wrapping, one vertex per iteration. `gain` and `cost` are (arms, units)."""
    min_cost = np.where(gain > -np.inf, cost, np.inf).min(axis=0)
    cheapest_arm = arm = np.where(cost == min_cost, gain, -np.inf).argmax(axis=0)
    unit, slope = np.arange(len(arm)), np.full(len(arm), np.inf)
    steps = []
    for _ in range(len(gain) - 1):
        columns = np.arange(len(unit))
        gain_change, cost_change = gain - gain[arm, columns], cost - cost[arm, columns]
        slopes = np.maximum(gain_change, 0.0) / np.where(cost_change > 0, cost_change, np.inf)
        max_slope = slopes.max(axis=0)
        active = np.flatnonzero(max_slope)
        arm = slopes.take(active, axis=1).argmax(axis=0)
        # Rounding error must not sort a unit's later step before its earlier one.
        unit, slope = unit[active], np.minimum(max_slope[active], slope[active])
        steps.append((unit, arm, slope, cost_change[arm, active] * weight[unit]))
        if not len(active):
            break
        gain, cost = gain.take(active, axis=1), cost.take(active, axis=1)
    unit, arm, slope, spend = map(np.concatenate, zip(*steps, strict=True))
    order = np.argsort(-slope)
    sorted_slope = slope[order]
    if (sorted_slope[1:] == sorted_slope[:-1]).any():  # ties need a stable sort, which is three times slower
        order = np.argsort(-slope, kind="stable")
    cumulative_spend = (min_cost * weight).sum() + spend[order].cumsum()
    return HullPath(cheapest_arm, unit[order], arm[order], sorted_slope, cumulative_spend)


def solve_greedily(problem: Problem) -> Solution:
    """Solve a problem that is small enough to hold all its options in memory, with the dual bound."""
    gain, cost = problem.build_options()
    weight = problem.get_weights()
    if problem.has_caps and len(problem):
        budget_price, cap_prices = compute_shadow_prices(problem, gain, cost)
        arm = _round_to_caps(problem, compute_net_value(gain, cost, 0.0, cap_prices), cost, budget_price)
    else:
        arm, budget_price = build_hull_path(gain, cost, weight).solve(problem.budget)
        cap_prices = np.zeros(len(problem.caps))
    _fill_slack(problem, arm, gain, cost, -compute_net_value(np.zeros_like(cost), cost, budget_price, cap_prices))
    max_net_value = compute_net_value(gain, cost, budget_price, cap_prices).max(axis=0)
    prices, limits = np.append(budget_price, cap_prices), np.append(problem.budget, problem.caps)
    bound = (max_net_value * weight).sum() + prices[prices > 0] @ limits[prices > 0]
    return Solution(arm, *problem.compute_totals(arm), float(bound), budget_price, cap_prices)


def _round_to_caps(problem: Problem, gain: np.ndarray, cost: np.ndarray, budget_price: float) -> np.ndarray:
    """Solve for the budget. An arm over its cap is restricted to its units of highest regret, so it overflows once."""
    weight = problem.get_weights()
    while True:
        arm, _ = build_hull_path(gain, cost, weight).solve(problem.budget)
        overflowing_arms = np.flatnonzero(problem.count_arms(arm) > problem.caps) + 1
        if not len(overflowing_arms):
            return arm
        for capped_arm in overflowing_arms:
            members = np.flatnonzero(arm == capped_arm)
            net_value = gain[:, members] - budget_price * cost[:, members]
            regret = net_value[capped_arm] - np.delete(net_value, capped_arm, axis=0).max(axis=0)
            members = members[np.argsort(-regret, kind="stable")]
            retained = members[weight[members].cumsum() <= problem.caps[capped_arm - 1]]
            is_excluded = np.ones(len(arm), bool)
            is_excluded[retained[: len(members) - 1]] = False
            gain[capped_arm, is_excluded] = -np.inf


def _fill_slack(problem: Problem, arm: np.ndarray, gain: np.ndarray, cost: np.ndarray, shadow_cost: np.ndarray) -> None:
    """Spend the slack from rounding, updating `arm`, on the moves with the lowest `shadow_cost` per unit of gain."""
    weight, columns = problem.get_weights(), np.arange(len(arm))
    for _ in range(_MAX_FILL_ITERATIONS):
        budget_slack = problem.budget - (cost[arm, columns] * weight).sum()
        cap_slack = np.append(np.inf, problem.caps - problem.count_arms(arm))
        gain_change, cost_change = gain - gain[arm, columns], (cost - cost[arm, columns]) * weight
        new_arm, unit = np.nonzero((gain_change > 0) & (cost_change <= budget_slack) & (weight <= cap_slack[:, None]))
        if not len(unit):
            return
        improvement = gain_change[new_arm, unit]
        order = np.lexsort((-improvement, (shadow_cost[new_arm, unit] - shadow_cost[arm[unit], unit]) / improvement))
        order = order[np.sort(np.unique(unit[order], return_index=True)[1])]  # each unit's best move
        new_arm, unit = new_arm[order], unit[order]
        fits = np.ones(len(unit), bool)
        for capped_arm in np.flatnonzero(np.isfinite(cap_slack)):
            fits[new_arm == capped_arm] = weight[unit[new_arm == capped_arm]].cumsum() <= cap_slack[capped_arm]
        new_arm, unit = new_arm[fits], unit[fits]
        fits = np.logical_and.accumulate(cost_change[new_arm, unit].cumsum() <= budget_slack)
        arm[unit[fits]] = new_arm[fits]
