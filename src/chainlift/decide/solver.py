"""Core algorithm for large knapsacks: estimate shadow prices on a sample, fix most units, and solve the remainder."""

from dataclasses import dataclass, replace

import numpy as np

from chainlift.decide.greedy import solve_greedily
from chainlift.decide.hashed_random import TIE_TOLERANCE, ZERO_GAIN_PENALTY, break_ties
from chainlift.decide.problem import Problem, Solution, compute_net_value

MAX_UNSAMPLED_UNITS = 10_000
_CHUNK_OPTIONS = 32_768  # so that a pass fits in the CPU cache
_FREE = -1  # the arm of a unit that is not fixed


def solve_problem(problem: Problem) -> Solution:
    """Return a near-optimal solution, or the cheapest one if the budget is infeasible."""
    if problem.budget >= 0:
        arm, gain, spend = np.zeros(len(problem), np.intp), 0.0, 0.0
    else:
        savings = -np.broadcast_to(problem.cost, problem.gain.shape)
        arm = _solve_by_sampling(replace(problem, gain=savings, budget=np.inf)).arm
        gain, spend = problem.compute_totals(arm)
        if spend > problem.budget:
            return Solution(arm, gain, spend, np.inf, 0.0, np.zeros(len(problem.caps)))
    solution = _solve_by_sampling(problem)
    # Rounding to the caps can exclude a unit whose negative cost was needed for feasibility.
    return solution if solution.spend <= problem.budget else replace(solution, arm=arm, gain=gain, spend=spend)


def _solve_by_sampling(problem: Problem) -> Solution:
    if len(problem) <= MAX_UNSAMPLED_UNITS:
        return solve_greedily(problem)
    size = int(2 * len(problem) ** (2 / 3))
    # The sample only initializes the search, so it does not need the user's seed.
    sample = problem.take(np.sort(np.random.default_rng(0).integers(len(problem), size=size)))
    sample = replace(sample, budget=problem.budget * size / len(problem), caps=problem.caps * size / len(problem))
    estimate = _solve_by_sampling(sample)
    # A few standard errors of the fraction of units that each constraint admits.
    core_fraction = 6 * np.sqrt((1 + np.isfinite(problem.caps).sum() / 2) / size)
    while core_fraction < 0.7:
        if solution := _solve_core(problem, estimate, _estimate_price_radius(sample, estimate, core_fraction)):
            return solution
        core_fraction *= 3
    return solve_greedily(problem)


@dataclass(frozen=True)
class _PriceRadius:
    """The assumed maximum error of estimated shadow prices."""

    budget: float
    caps: float
    has_ties: bool  # most marginal units are tied, so only tie-breaking can fix them


def _estimate_price_radius(sample: Problem, estimate: Solution, core_fraction: float) -> _PriceRadius:
    """Return the change in prices that could change the best arm of `core_fraction` of the units."""
    gain, cost = sample.build_options()
    budget_scale = float(sample.budget < np.inf)
    cap_scale = (float(np.median(np.abs(cost[1:]))) or 1.0) if sample.has_caps else 0.0
    net_value = compute_net_value(gain, cost, estimate.budget_price, estimate.cap_prices)
    assigned = estimate.arm, np.arange(len(sample))
    margin = np.abs(net_value[assigned] - net_value)
    margin[assigned] = np.inf
    sensitivity = budget_scale * np.abs(cost)
    sensitivity[1:] += cap_scale
    sensitivity += sensitivity[assigned]
    distance = np.divide(margin, sensitivity, out=np.full_like(margin, np.inf), where=sensitivity > 0).min(axis=0)
    radius = float(np.quantile(distance[distance < np.inf], core_fraction)) if (distance < np.inf).any() else 0.0
    is_tied = margin.min(axis=0) <= 2 * TIE_TOLERANCE * np.abs(sample.gain).max(axis=1) + ZERO_GAIN_PENALTY
    return _PriceRadius(radius * budget_scale, radius * cap_scale, bool(is_tied.mean() > core_fraction / 2))


def _solve_core(problem: Problem, estimate: Solution, radius: _PriceRadius) -> Solution | None:
    """Solve assuming that the shadow prices are within `radius` of `estimate`. Return None if they are not."""
    arm, fixed = _fix_units(problem, estimate, radius)
    free = np.flatnonzero(arm == _FREE)
    overflowing_arms = np.flatnonzero(fixed.counts > problem.caps) + 1
    released = np.flatnonzero(np.isin(arm, overflowing_arms)) if len(overflowing_arms) else free[:0]
    while len(free) + len(released) < 0.8 * len(problem):
        if len(released):
            fixed.subtract(problem.take(released), arm[released])
            arm[released] = _FREE
            free = np.flatnonzero(arm == _FREE)
        core = replace(problem.take(free), budget=problem.budget - fixed.spend, caps=problem.caps - fixed.counts)
        solution = _solve_by_sampling(core)
        if solution.spend > core.budget:
            return None
        if problem.has_caps or abs(solution.budget_price - estimate.budget_price) > radius.budget:
            estimate = solution
            radius = _PriceRadius(0.0 if problem.has_caps else radius.budget / 8, 0.0, radius.has_ties)
            released = np.flatnonzero((_fix_units(problem, estimate, radius)[0] != arm) & (arm != _FREE))
            if len(released) > 2 * len(free):
                return None
            if len(released):
                continue
        # Every fixed unit has its best arm at the final prices, so the core's bound extends to the whole problem.
        arm[free] = solution.arm
        gain, spend = solution.gain + fixed.gain, solution.spend + fixed.spend
        bound = solution.bound + fixed.gain + TIE_TOLERANCE * fixed.absolute_gain
        return replace(solution, arm=arm, gain=gain, spend=spend, bound=bound)
    return None


@dataclass
class _FixedTotals:
    counts: np.ndarray
    gain: float = 0.0
    spend: float = 0.0
    absolute_gain: float = 0.0  # of units fixed with tie-breaking; it bounds the gain that tie-breaking loses

    def subtract(self, units: Problem, arm: np.ndarray) -> None:
        gain, spend = units.compute_totals(arm)
        self.gain -= gain
        self.spend -= spend
        self.counts -= units.count_arms(arm)


def _fix_units(problem: Problem, estimate: Solution, radius: _PriceRadius) -> tuple[np.ndarray, _FixedTotals]:
    """Return each unit's arm, or _FREE unless that arm is optimal at all prices within `radius` of `estimate`.

    Hashing would dominate the run time, so unless ties are common, units that tie-breaking could affect are left free.
    """
    arm_count, has_ties, has_caps = len(problem.caps), radius.has_ties, problem.has_caps
    arm, fixed = np.empty(len(problem), np.intp), _FixedTotals(np.zeros(arm_count))
    keys = problem.get_keys() if has_ties else np.empty(0)
    dtype = np.min_scalar_type(-arm_count - 2)
    arm_codes = np.arange(1, arm_count + 1, dtype=dtype)[:, None]
    tolerance = 0.0 if has_ties else 4 * TIE_TOLERANCE
    chunk_size = max(_CHUNK_OPTIONS // arm_count, 2048)
    for start in range(0, len(problem), chunk_size):
        chunk = slice(start, start + chunk_size)
        gain = np.ascontiguousarray(problem.gain[chunk].T)
        cost = problem.cost[:, None] if problem.cost.ndim == 1 else np.ascontiguousarray(problem.cost[chunk].T)
        shadow_cost = estimate.budget_price * cost
        max_error = (radius.budget + tolerance * estimate.budget_price) * np.abs(cost)
        if has_caps:
            shadow_cost += estimate.cap_prices[:, None]
            max_error += radius.caps + tolerance * estimate.cap_prices[:, None]
        net_value = (break_ties(gain, keys[chunk], problem.seed) if has_ties else gain) - shadow_cost
        if problem.eligible is not None:
            net_value[~problem.eligible[chunk].T] = -np.inf
        lower_bound = (net_value - max_error).max(axis=0, initial=0.0) * (1 - tolerance)
        net_value += max_error
        is_candidate = net_value >= lower_bound
        is_fixed = is_candidate.view(np.int8).sum(axis=0, dtype=dtype) + (lower_bound <= 0) == 1
        is_candidate &= is_fixed
        arm[chunk] = (is_candidate.view(np.int8) * arm_codes).sum(axis=0, dtype=dtype) - ~is_fixed
        weight = is_candidate.astype(float) if problem.weight is None else is_candidate * problem.weight[chunk]
        counts = weight.sum(axis=1)
        fixed.counts += counts
        fixed.gain += float(np.einsum("ij,ij->", weight, gain))
        fixed.spend += float(counts @ problem.cost if problem.cost.ndim == 1 else np.einsum("ij,ij->", weight, cost))
        if has_ties:
            fixed.absolute_gain += float(np.einsum("ij,ij->", weight, np.abs(gain)))
    return arm, fixed
