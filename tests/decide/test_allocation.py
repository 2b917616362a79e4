import itertools

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.sparse import eye, kron, vstack

from chainlift.decide import solver
from chainlift.decide.allocation import allocate
from chainlift.errors import DataError


def select_amounts(amounts, arm):
    table = np.pad(np.broadcast_to(amounts, (len(arm), np.shape(amounts)[-1])), ((0, 0), (1, 0)))
    return table[np.arange(len(arm)), arm]


def draw_problem(seed, rows, arms):
    """Return a random mix of constraints, signs and scales. A third of the problems have many ties."""
    rng = np.random.default_rng(seed)
    gain = rng.normal(0.4, 1, (rows, arms))
    cost = rng.normal(1, rng.choice([0.2, 1.0]), (rows, arms) if rng.random() < 0.6 else arms)
    if rng.random() < 0.33:
        gain, cost = gain.round(), cost.round()
    gain_scale, cost_scale = 10.0 ** rng.integers(-3, 4, 2)
    limits = {
        "budget": rng.uniform(-0.1, 0.8) * rows * cost_scale,
        "caps": np.where(rng.random(arms) < 0.7, rng.integers(0, rows // arms + 2, arms), np.inf),
        "eligible": rng.random((rows, arms)) < 0.8,
        "min_roi": rng.uniform(0.5, 3) * gain_scale / cost_scale,
        "fixed_spend": rng.uniform(0, 0.1) * rows * cost_scale,
    }
    is_included = rng.random(5) < [0.85, 0.5, 0.4, 0.35, 0.3]
    return gain * gain_scale, cost * cost_scale, dict(itertools.compress(limits.items(), is_included))


def assert_feasible(plan, gain, cost, budget=np.inf, caps=np.inf, eligible=None, min_roi=None, fixed_spend=0.0):
    spend = select_amounts(cost, plan.arm).sum() + fixed_spend
    assert plan.gain == pytest.approx(select_amounts(gain, plan.arm).sum(), rel=1e-9, abs=1e-9)
    assert plan.spend == pytest.approx(spend, rel=1e-9, abs=1e-9)
    assert spend <= budget + 1e-9 * abs(budget)
    assert (np.bincount(plan.arm, minlength=gain.shape[1] + 1)[1:] <= caps).all()
    assert eligible is None or not select_amounts(~eligible, plan.arm).any()
    assert min_roi is None or plan.gain >= min_roi * (spend - fixed_spend) - 1e-9 * abs(plan.gain)
    assert not ((plan.arm > 0) & (select_amounts(gain, plan.arm) <= 0) & (select_amounts(cost, plan.arm) >= 0)).any()


def solve_by_enumeration(gain, cost, budget=np.inf, caps=np.inf, eligible=None, min_roi=None, fixed_spend=0.0):
    rows, arms = gain.shape
    plans = np.array(list(itertools.product(range(arms + 1), repeat=rows)))[:, :, None] == np.arange(1, arms + 1)
    gains, spends = (plans * gain).sum(axis=(1, 2)), (plans * cost).sum(axis=(1, 2)) + fixed_spend
    is_feasible = (spends <= budget) & (plans.sum(axis=1) <= caps).all(axis=1)
    if eligible is not None:
        is_feasible &= ~(plans & ~eligible).any(axis=(1, 2))
    if min_roi is not None:
        is_feasible &= gains >= min_roi * (spends - fixed_spend)
    return gains[is_feasible].max() if is_feasible.any() else None


def solve_lp_relaxation(gain, cost, budget=np.inf, caps=np.inf, eligible=True, min_roi=None, fixed_spend=0.0):
    rows, arms = gain.shape
    cost = np.broadcast_to(cost, gain.shape)
    coefficients = [kron(eye(rows), np.ones((1, arms))), kron(np.ones((1, rows)), eye(arms))]
    upper_bounds = [np.ones(rows), np.minimum(np.broadcast_to(caps, arms), rows)]
    if budget < np.inf:
        coefficients, upper_bounds = [*coefficients, cost.reshape(1, -1)], [*upper_bounds, [budget - fixed_spend]]
    if min_roi is not None:
        coefficients, upper_bounds = [*coefficients, (min_roi * cost - gain).reshape(1, -1)], [*upper_bounds, [0.0]]
    bounds = np.column_stack([np.zeros(gain.size), np.broadcast_to(eligible, gain.shape).ravel()])
    result = linprog(-gain.ravel(), vstack(coefficients), np.concatenate(upper_bounds), bounds=bounds)
    return -result.fun if result.success else None


@pytest.mark.parametrize("seed", range(150))
def test_small_problems_equal_brute_force(seed, capfd):
    gain, cost, limits = draw_problem(seed, rows=6, arms=1 + seed % 3)
    optimum = solve_by_enumeration(gain, cost, **limits)
    if optimum is None:
        with pytest.raises(DataError, match="cannot be met"):
            allocate(gain, cost, **limits)
        return
    plan = allocate(gain, cost, **limits)
    assert_feasible(plan, gain, cost, **limits)
    assert plan.gain == pytest.approx(optimum, rel=1e-7, abs=1e-9)
    assert plan.bound == pytest.approx(optimum, rel=1e-7, abs=1e-6)
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("max_direct_units", [300, 10_000], ids=["sampled", "direct"])
@pytest.mark.parametrize("seed", range(25))
def test_gain_and_bound_bracket_the_lp_relaxation(seed, max_direct_units, monkeypatch):
    monkeypatch.setattr(solver, "MAX_UNSAMPLED_UNITS", max_direct_units)
    gain, cost, limits = draw_problem(seed, rows=2000, arms=1 + seed % 3)
    optimum = solve_lp_relaxation(gain, cost, **limits)
    if optimum is None:
        with pytest.raises(DataError, match="cannot be met"):
            allocate(gain, cost, exact=False, **limits)
        return
    plan = allocate(gain, cost, exact=False, **limits)
    assert_feasible(plan, gain, cost, **limits)
    assert optimum - 1e-7 * abs(optimum) <= plan.bound <= optimum + 0.1 * gain.max()
    assert plan.gain >= optimum - 3 * gain.max()  # the relaxation has only a few fractional rows


@pytest.mark.parametrize("seed", range(12))
def test_large_plans_are_feasible_and_near_the_bound(seed):
    gain, cost, limits = draw_problem(seed, rows=60_000, arms=4)
    limits.update(fixed_spend=0.0, budget=abs(limits.get("budget", np.inf)))
    plan = allocate(gain, cost, **limits)
    assert_feasible(plan, gain, cost, **limits)
    assert plan.bound - plan.gain <= 3 * gain.max()


def test_a_hard_knapsack_terminates_with_a_valid_bound():
    cost = np.random.default_rng(0).uniform(1, 100, (3000, 2))
    plan = allocate(cost + 10, cost, 20_000.0)
    assert_feasible(plan, cost + 10, cost, 20_000.0)
    assert plan.gain <= plan.bound <= plan.gain + 110


@pytest.mark.parametrize("rows", [30_000, 300_000])
def test_rounding_error_does_not_exclude_the_last_row(rows):
    plan = allocate(np.random.default_rng(0).random((rows, 2)), [0.1, 0.1], 2000)
    assert np.count_nonzero(plan.arm) == 20_000
    assert plan.spend <= 2000


@pytest.mark.parametrize("rows", [90, 700, 3000, 30_000])
def test_negative_costs_offset_positive_costs_exactly_under_a_zero_budget(rows):
    rng = np.random.default_rng(0)
    cost = rng.permutation(np.where(np.arange(rows) < rows // 3, -0.1, 0.1))[:, None]
    assert np.count_nonzero(allocate(rng.random((rows, 1)), cost, 0.0, exact=False).arm) == 2 * (rows // 3)


def test_shadow_prices_converge_with_heavy_tailed_gains():
    rng = np.random.default_rng(1)
    size = rng.lognormal(0, 3, (5000, 1))
    gain, cost = rng.normal(0.3, 1, (5000, 3)) * size, rng.lognormal(0, 0.5, (5000, 3)) * size
    limits = {"budget": 0.1 * size.sum(), "caps": [50, np.inf, 3]}
    plan = allocate(gain, cost, exact=False, **limits)
    assert_feasible(plan, gain, cost, **limits)
    assert plan.bound == pytest.approx(solve_lp_relaxation(gain, cost, **limits), rel=1e-5)


def test_without_limits_each_row_gets_its_best_arm():
    gain = np.random.default_rng(0).normal(size=(30_000, 3))
    gain[:100] = 0
    assert (allocate(gain).arm == np.pad(gain, ((0, 0), (1, 0))).argmax(axis=1)).all()


def test_a_negative_gain_is_selected_only_to_relax_the_budget():
    gain, cost = [[-1.0], [0.0], [5.0]], [[-2.0], [-1.0], [3.0]]
    assert allocate(gain, cost, 0.0).arm.tolist() == [1, 1, 1]
    assert allocate(gain, cost, 3.0).arm.tolist() == [0, 0, 1]


@pytest.mark.parametrize("rows", [1000, 40_000])
@pytest.mark.parametrize(
    ("budget", "caps", "fractions"),
    [(0.3, [np.inf, np.inf], [0, 0.3]), (np.inf, [0.2, 0.1], [0.2, 0.1]), (0.25, [0.2, 0.1], [0.15, 0.1])],
)
def test_ties_fill_limits_by_hash_of_the_key(rows, budget, caps, fractions):
    def assign_arms(keys, seed):
        gain = np.tile([1.0, 2.0], (rows, 1))
        return allocate(gain, [1, 1], budget * rows, caps=np.multiply(caps, rows), keys=keys, random_state=seed).arm

    keys, shuffle = np.arange(rows), np.random.default_rng(0).permutation(rows)
    arm = assign_arms(keys, 0)
    assert np.bincount(arm)[1:] == pytest.approx(np.multiply(fractions, rows))
    assert np.flatnonzero(arm).mean() == pytest.approx(rows / 2, rel=0.1)
    assert (assign_arms(shuffle, 0) != arm[shuffle]).sum() <= 4
    assert (assign_arms(keys, 1) != arm).mean() > 0.25


def test_a_group_is_one_unit():
    rng = np.random.default_rng(0)
    gain, groups = rng.normal(0.5, 1, (18, 2)), np.tile(list("abcdef"), 3)
    eligible = rng.random((18, 2)) < 0.9
    plan = allocate(gain, [1.0, 2.0], 13.0, caps=[2, 1], eligible=eligible, groups=groups)
    assert (plan.arm.reshape(3, 6) == plan.arm[:6]).all()
    summed, group_eligible = gain.reshape(3, 6, 2).sum(axis=0), eligible.reshape(3, 6, 2).all(axis=0)
    assert plan.gain == pytest.approx(solve_by_enumeration(summed, np.array([3.0, 6.0]), 13.0, [2, 1], group_eligible))


@pytest.mark.parametrize("rows", [500, 20_000])
def test_a_weight_equals_repeated_rows(rows):
    rng = np.random.default_rng(0)
    gain, weight = rng.random((rows, 2)), rng.integers(1, 4, rows)
    limits = {"cost": [1.0, 1.5], "budget": rows, "caps": [0.3 * rows, np.inf], "exact": False}
    weighted = allocate(gain, weight=weight, **limits)
    assert weighted.gain == pytest.approx(allocate(gain.repeat(weight, axis=0), **limits).gain, abs=3)
    assert weight[weighted.arm == 1].sum() <= 0.3 * rows
    assert weight @ select_amounts(limits["cost"], weighted.arm) <= rows


@pytest.mark.parametrize("limits", [{}, {"budget": 1.0, "caps": [1, 1], "min_roi": 1.0, "explore": 0.1}])
def test_no_rows_make_an_empty_plan(limits):
    plan = allocate(np.empty((0, 2)), [1, 1], **limits)
    assert (len(plan.arm), plan.gain, plan.spend, plan.bound) == (0, 0, 0, 0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"gain": [[1, np.nan], [1, 1]]}, r"gain must be finite, but 1 .* nan at \[0, 1\]"),
        ({"gain": [1, 2]}, "gain must have shape"),
        ({"gain": [["a", "b"]]}, "gain must be an array of numbers"),
        ({"cost": [1, 2, 3]}, r"cost must have shape \(2,\) or \(2, 2\)"),
        ({"cost": [1, np.inf]}, "cost must be finite"),
        ({"budget": np.nan}, "budget must be a number"),
        ({"caps": [-1, 1]}, "caps must be 0 or more"),
        ({"eligible": [[1, np.nan], [0, 1]]}, "eligible must be True or False"),
        ({"groups": ["a", None]}, "groups must be present"),
        ({"groups": [1.0, np.nan]}, "groups must be present"),
        ({"keys": ["a", "b"]}, "keys must be integers"),
        ({"weight": [1, 0]}, "weight must be above 0"),
        ({"min_roi": -1}, "`min_roi` must be 0 or more"),
        ({"holdout": 0.6, "explore": 0.6}, "sum to at most 1"),
        ({"budget": 3, "fixed_spend": 5}, "budget of 3 cannot be met: the cheapest plan spends 5"),
        ({"cost": [-1, 1], "budget": -2, "caps": [1, 1]}, "within the caps spends -1"),
        ({"min_roi": 20, "explore": 1.0}, "ROI of 20 cannot be met"),
    ],
)
def test_invalid_input_and_infeasible_constraints_raise(overrides, message):
    with pytest.raises(DataError, match=message):
        allocate(**{"gain": np.ones((2, 2)), "cost": [1, 1], **overrides})
