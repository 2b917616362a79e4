import numpy as np
import pytest

from chainlift.decide.allocation import allocate
from chainlift.decide.frontier import sweep


def sum_amounts(amounts, arm, weight=1):
    return (np.pad(amounts, ((0, 0), (1, 0)))[np.arange(len(arm)), arm] * weight).sum()


@pytest.mark.parametrize("constraint", ["none", "caps", "eligible", "groups", "weight"])
def test_each_plan_is_feasible_and_within_one_step_of_the_bound(constraint):
    rng = np.random.default_rng(0)
    gain, cost = rng.normal(0.5, 1, (800, 3)), rng.normal(1, 0.6, (800, 3))
    limits = {
        "none": {},
        "caps": {"caps": [40, np.inf, 90]},
        "eligible": {"eligible": rng.random((800, 3)) < 0.7},
        "groups": {"groups": np.arange(800) // 2},
        "weight": {"weight": rng.uniform(0.5, 2, 800)},
    }[constraint]
    budgets, weight = [50, 100, 300, 5000], limits.get("weight", 1)
    for budget, arm in zip(budgets, sweep(gain, cost, budgets, fixed_spend=50, **limits), strict=True):
        plan = allocate(gain, cost, budget, fixed_spend=50, exact=False, **limits)
        assert sum_amounts(cost, arm, weight) + 50 <= budget
        assert plan.bound - 2 * gain.max() <= sum_amounts(gain, arm, weight) <= plan.bound + 1e-9
        assert (arm != plan.arm).sum() <= 6


def test_one_offer_at_one_cost_takes_the_top_of_the_ranking():
    gain = np.random.default_rng(0).normal(size=(500, 1))
    rank = np.argsort(np.argsort(-gain[:, 0]))
    for treated_count, arm in zip([0, 30, 100, 500], sweep(gain, [0.1], [0, 3, 10, 50]), strict=True):
        assert (arm == ((rank < treated_count) & (gain[:, 0] > 0))).all()


def test_tie_breaking_matches_allocate():
    gain = np.ones((300, 1))
    (arm,) = sweep(gain, [1], [100], random_state=3)
    assert (arm == allocate(gain, [1], 100, random_state=3).arm).all()


@pytest.mark.parametrize(("caps", "cheapest"), [(None, [1, 1, 0]), ([1, 3], [0, 1, 0])])
def test_an_infeasible_budget_gives_the_cheapest_plan(caps, cheapest):
    (arm,) = sweep(np.ones((3, 2)), [[-1, 1], [-2, 1], [1, 1]], [-10], caps=caps)
    assert arm.tolist() == cheapest
