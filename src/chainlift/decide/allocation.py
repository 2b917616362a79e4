"""The multiple-choice knapsack: assign arms to maximize total gain subject to a budget, caps and a minimum ROI."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from chainlift.decide.branch_and_bound import refine_solution
from chainlift.decide.hashed_random import PLAN, TIE_TOLERANCE, compute_propensity, draw_groups
from chainlift.decide.prices import Prices
from chainlift.decide.problem import Problem, Solution, aggregate_groups, build_problem, compute_budget_slack
from chainlift.decide.solver import MAX_UNSAMPLED_UNITS, solve_problem
from chainlift.errors import DataError

_MAX_BUDGET_REDUCTIONS = 20


class InfeasibleError(DataError):
    """No plan was found that satisfies the constraints."""


@dataclass(frozen=True)
class Plan:
    """The result of `allocate`. Arrays have shape (rows,)."""

    arm: np.ndarray  # 0 is control
    gain: float
    spend: float  # includes the fixed spend
    bound: float  # upper bound on the gain of any feasible plan with the same holdout and exploration
    prices: Prices
    group: np.ndarray  # indices into draws.GROUPS
    propensity: np.ndarray  # probability of the assigned arm


def allocate(
    gain: ArrayLike,
    cost: ArrayLike | None = None,
    budget: float | None = None,
    *,
    caps: ArrayLike | None = None,
    eligible: ArrayLike | None = None,
    min_roi: float | None = None,
    groups: ArrayLike | None = None,
    fixed_spend: float = 0.0,
    holdout: float = 0.0,
    explore: float = 0.0,
    keys: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    exact: bool = True,
    random_state: int = 0,
    arms: Sequence[object] | None = None,
) -> Plan:
    """Assign each row at most one treated arm, maximizing total gain subject to the constraints.

    Args:
        gain: (rows, treated arms), relative to control. For profit, pass gain minus cost.
        cost: (treated arms,) or (rows, treated arms), relative to control. It may be negative.
        budget: The maximum spend, including `fixed_spend`.
        caps: (treated arms,) maximum unit counts; inf for no cap.
        eligible: (rows, treated arms); False excludes the row from the arm.
        min_roi: The minimum ratio of total gain to spend, excluding `fixed_spend`.
        groups: (rows,) labels. A group is one unit: it gets one arm, its gains and costs are summed, it is eligible
            where all its rows are, and its key is their minimum.
        fixed_spend: The cost of assigning every row to control.
        holdout: Each unit's probability of being held out in control.
        explore: Each unit's probability of a uniform draw from control and its eligible arms.
        keys: (rows,) 64-bit integers, which determine random draws and break ties. Row indices by default.
        weight: (rows,) the number of customers that each row represents in gain, spend and caps.
        exact: Whether to refine a small, unweighted problem by branch and bound.
        random_state: The seed of the random draws and of tie-breaking.
        arms: The treated arms' labels, for error messages.

    Raises:
        DataError: An argument is invalid, or the constraints are infeasible.

    >>> allocate([[3.0, 4.0], [1.0, 5.0], [-1.0, 0.5]], [1.0, 2.0], budget=3.0).arm
    array([1, 2, 0])
    """
    check_limits(min_roi, holdout, explore)
    rows = build_problem(gain, cost, caps=caps, eligible=eligible, keys=keys, weight=weight, seed=random_state)
    units, unit_index = aggregate_groups(rows, groups)
    limits = _Limits(budget, min_roi, exact and weight is None, fixed_spend, 0.0, fixed_spend)
    prices = Prices(0.0, (), tuple((rows.caps > 0).tolist()), TIE_TOLERANCE, units.seed, float(holdout), float(explore))

    if not (holdout or explore):
        solution, prices = limits.solve(units, prices)
        arm = solution.arm[unit_index]
        group, propensity = np.broadcast_to(np.int8(PLAN), len(rows)), np.broadcast_to(1.0, len(rows))
    else:
        eligible = prices.get_eligibility(units)
        group, arm = draw_groups(units.get_keys(), eligible, units.seed, holdout, explore)
        planned, drawn = np.flatnonzero(group == PLAN), np.flatnonzero(group != PLAN)
        drawn_gain, drawn_spend = units.compute_totals(arm)
        limits = replace(limits, committed_gain=drawn_gain, committed_spend=fixed_spend + drawn_spend)
        solution, prices = limits.solve(replace(units.take(planned), caps=_compute_cap_slack(units, arm, arms)), prices)
        arm[planned] = solution.arm
        policy_arm = arm.copy()
        policy_arm[drawn] = prices.select_best_arms(units.take(drawn))
        propensity = compute_propensity(arm, policy_arm, eligible, holdout, explore)[unit_index]
        arm, group = arm[unit_index], group[unit_index]
    return Plan(arm, solution.gain, solution.spend, solution.bound, prices, group, propensity)


def check_limits(min_roi: float | None, holdout: float, explore: float) -> None:
    if not (holdout >= 0 and explore >= 0 and holdout + explore <= 1):
        raise DataError(
            f"--holdout and --explore must be fractions that sum to at most 1, not {holdout:g} and {explore:g}. "
            "For 10%, pass 0.1."
        )
    if min_roi is not None and not 0 <= min_roi < np.inf:
        raise DataError(f"--min-roi must be 0 or more, not {min_roi:g}. Omit it for no minimum.")


def _compute_cap_slack(units: Problem, drawn_arm: np.ndarray, arms: Sequence[object] | None) -> np.ndarray:
    counts = units.count_arms(drawn_arm)
    if (counts > units.caps).any():
        index = int((counts > units.caps).argmax())
        raise InfeasibleError(
            f"The cap of {units.caps[index]:,.0f} on arm {index + 1 if arms is None else arms[index]!r} cannot be met: "
            f"exploration alone assigns {counts[index]:,.0f} to it. Raise the cap or explore less."
        )
    return units.caps - counts


@dataclass(frozen=True)
class _Limits:
    """The constraints on a whole plan, and the gain and spend that are committed before optimization."""

    budget: float | None
    min_roi: float | None
    exact: bool
    fixed_spend: float
    committed_gain: float
    committed_spend: float  # includes `fixed_spend`

    def solve(self, units: Problem, prices: Prices) -> tuple[Solution, Prices]:
        """Return the solution, with the committed amounts in its totals, and `prices` with its shadow prices."""
        slack = float(compute_budget_slack(units, np.inf if self.budget is None else self.budget, self.committed_spend))
        binding = problem = roi_problem = replace(units, budget=slack)
        drawn_spend = self.committed_spend - self.fixed_spend
        if self.min_roi is None:
            solution = solve_problem(problem)
        else:
            # The minimum ROI is a second budget, on the shortfall `min_roi * cost - gain`.
            roi = self.min_roi * (1 - 1e-12)  # an offer that returns exactly the minimum must be feasible
            shortfall = roi * problem.cost - problem.gain
            roi_problem = replace(problem, cost=shortfall, budget=self.committed_gain - roi * drawn_spend)
            solution, binding = _solve_with_roi(problem, roi_problem, self.min_roi)
        if self.exact and len(units) <= MAX_UNSAMPLED_UNITS and solution.bound < np.inf:
            nonbinding = [constraint for constraint in (problem, roi_problem) if constraint is not binding]
            solution = refine_solution([binding, *nonbinding], solution)

        is_roi_binding = binding is not problem
        spend = problem.compute_totals(solution.arm)[1] if is_roi_binding else solution.spend
        remedy = " or explore less" if prices.explore > 0 else ""
        is_roi_infeasible = is_roi_binding and solution.spend > roi_problem.budget
        if spend > problem.budget and not is_roi_infeasible:
            raise InfeasibleError(
                f"The budget of {self.budget:,.10g} cannot be met: the cheapest plan"
                f"{' within the caps' * units.has_caps} spends {self.committed_spend + spend:,.10g}. Raise it{remedy}."
            )
        if is_roi_infeasible or (self.min_roi is not None and not roi_problem.is_within_budget(solution.arm)):
            raise InfeasibleError(
                f"The minimum ROI of {self.min_roi:g} cannot be met: no plan was found that reaches it within the "
                f"other constraints, with {drawn_spend:,.7g} spent on exploration. Lower --min-roi{remedy}."
            )

        price, scale = solution.budget_price, 1.0
        if self.min_roi is not None and is_roi_binding:
            # gain - p * (min_roi * cost - gain) is (1 + p) times a rule with a shadow price on spend alone.
            price, scale = price * self.min_roi, 1 + price
        cap_prices = tuple((solution.cap_prices / scale).tolist())
        prices = replace(prices, spend=float(price / scale), caps=cap_prices, tie=float(TIE_TOLERANCE / scale))
        gain, spend = self.committed_gain + solution.gain, self.committed_spend + spend
        spend = spend if self.budget is None else min(spend, self.budget)  # any excess is rounding error in the sum
        bound = max(gain, self.committed_gain + solution.bound)
        return replace(solution, gain=gain, spend=float(spend), bound=bound), prices


def _solve_with_roi(problem: Problem, roi_problem: Problem, min_roi: float) -> tuple[Solution, Problem]:
    """Return a solution that is feasible for both problems, if one is found, and the problem that its prices refer to.

    Both constraints select a point on the same frontier of gain against spend, so the one with less spend is binding.
    """
    solution = solve_problem(problem)
    if solution.spend > problem.budget or roi_problem.is_within_budget(solution.arm):
        return solution, problem
    roi_solution = solve_problem(roi_problem)
    if roi_solution.spend > roi_problem.budget or problem.is_within_budget(roi_solution.arm):
        return roi_solution, roi_problem
    # Both bind within about one unit of each other: reduce the budget to the spend that the current gain permits.
    reduced = solution
    for _ in range(_MAX_BUDGET_REDUCTIONS):
        max_spend = (reduced.gain + roi_problem.budget) / min_roi if min_roi else -np.inf
        reduced = solve_problem(replace(problem, budget=min(max_spend, problem.budget)))
        if reduced.spend > max_spend:
            break
        if roi_problem.is_within_budget(reduced.arm):
            return replace(solution, arm=reduced.arm, gain=reduced.gain, spend=reduced.spend), problem
    all_control = replace(solution, arm=np.zeros(len(problem), np.intp), gain=0.0, spend=0.0)
    return (all_control if problem.budget >= 0 else solution), problem
