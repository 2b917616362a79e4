"""Closing the optimality gap of a small problem's rounded solution by branch and bound."""

from dataclasses import replace

import highspy
import numpy as np

from chainlift.decide.hashed_random import TIE_TOLERANCE
from chainlift.decide.problem import Problem, Solution, compute_net_value

# Work is limited by counts, never by time, so that the solution does not depend on the machine's load.
_MAX_MOVES = 200
_HIGHS_OPTIONS = {
    "mip_max_nodes": 1000,
    "mip_rel_gap": 0.0,
    "mip_abs_gap": 1e-9,
    "mip_feasibility_tolerance": 1e-9,
    "output_flag": False,
}


def refine_solution(problems: list[Problem], incumbent: Solution) -> Solution:
    """Return the best solution that is feasible for all `problems`, which differ only in cost and budget.

    `incumbent` has the shadow prices of the first. A move reassigns one unit. One whose reduced cost exceeds the
    optimality gap is in no better solution (reduced-cost fixing), which leaves few to search.
    """
    problem, is_feasible = problems[0], _is_feasible(problems, incumbent.arm)
    optimality_gap = incumbent.bound - incumbent.gain if is_feasible else np.inf
    if optimality_gap <= 4 * TIE_TOLERANCE * abs(incumbent.gain):
        return replace(incumbent, bound=incumbent.gain)
    net_value = compute_net_value(*problem.build_options(), incumbent.budget_price, incumbent.cap_prices)
    reduced_cost = net_value.max(axis=0) - net_value
    is_candidate = (reduced_cost <= optimality_gap) & (reduced_cost < np.inf)
    has_saving = np.any([np.broadcast_to(other.cost < 0, other.gain.shape) for other in problems], axis=0)
    is_candidate[1:] &= ((problem.gain > 0) | has_saving).T
    is_candidate[incumbent.arm, np.arange(len(problem))] = False
    new_arm, unit = np.nonzero(is_candidate)
    if not len(unit):
        return replace(incumbent, bound=incumbent.gain) if is_feasible else incumbent
    order = np.argsort(move_cost := reduced_cost[new_arm, unit], kind="stable")
    # An upper bound for any solution with a move that the search omits.
    omitted_bound = incumbent.bound - move_cost[order[_MAX_MOVES]] if len(order) > _MAX_MOVES else -np.inf
    arm, max_improvement = _solve_mip(problems, incumbent.arm, unit[order[:_MAX_MOVES]], new_arm[order[:_MAX_MOVES]])
    gain, spend = problem.compute_totals(arm)
    bound = min(incumbent.bound, max(omitted_bound, incumbent.gain + max_improvement))
    if _is_feasible(problems, arm) and (not is_feasible or gain > incumbent.gain + 1e-12 * abs(incumbent.gain)):
        return replace(incumbent, arm=arm, gain=gain, spend=spend, bound=bound)
    return replace(incumbent, bound=bound)


def _is_feasible(problems: list[Problem], arm: np.ndarray) -> bool:
    return all(
        problem.is_within_budget(arm) and (problem.count_arms(arm) <= problem.caps).all() for problem in problems
    )


def _solve_mip(
    problems: list[Problem], arm: np.ndarray, unit: np.ndarray, new_arm: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return `arm` after the best subset of the moves that HiGHS finds, and an upper bound on any subset's gain."""
    problem, moves = problems[0], np.arange(len(unit), dtype=np.int32)
    solver = highspy.Highs()  # SciPy's copy of HiGHS prints debug output that no option disables
    for name, value in _HIGHS_OPTIONS.items():
        solver.setOptionValue(name, value)

    def compute_changes(amounts: np.ndarray) -> tuple[np.ndarray, float]:
        """Return each move's change divided by the largest, since HiGHS's tolerances are absolute, and that scale."""
        by_arm = np.pad(np.broadcast_to(amounts, problem.gain.shape)[unit], ((0, 0), (1, 0)))
        change = by_arm[moves, new_arm] - by_arm[moves, arm[unit]]
        scale = np.abs(change).max() or 1.0
        return change / scale, scale

    def add_constraint(usage: np.ndarray, limit: float) -> None:
        solver.addRow(-np.inf, limit, int(np.count_nonzero(usage)), moves[usage != 0], usage[usage != 0].astype(float))

    gain_change, gain_scale = compute_changes(problem.gain)
    solver.addBinaries(len(moves), obj=(-gain_change).tolist())
    for index in np.unique(unit):
        add_constraint(unit == index, 1)
    for treated_arm, slack in enumerate(problem.caps - problem.count_arms(arm), start=1):
        add_constraint(1.0 * (new_arm == treated_arm) - (arm[unit] == treated_arm), slack)
    for budgeted in problems:
        cost_change, cost_scale = compute_changes(budgeted.cost)
        add_constraint(cost_change, (budgeted.budget - budgeted.compute_totals(arm)[1]) / cost_scale)
    solver.run()
    if not solver.getSolution().value_valid:
        return arm, np.inf
    arm, is_selected = arm.copy(), np.array(solver.getSolution().col_value) > 0.5
    arm[unit[is_selected]] = new_arm[is_selected]
    return arm, -solver.getInfo().mip_dual_bound * gain_scale
