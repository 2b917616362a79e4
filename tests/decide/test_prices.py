import json
from dataclasses import asdict

import numpy as np
import pytest

from chainlift.decide.allocation import allocate
from chainlift.decide.prices import Prices
from chainlift.errors import DataError


@pytest.mark.parametrize("rows", [2000, 30_000])
@pytest.mark.parametrize("tied", [False, True], ids=["varied", "tied"])
@pytest.mark.parametrize("constraint", ["none", "caps", "min_roi", "explore"])
def test_stored_prices_reproduce_the_plan(rows, tied, constraint):
    rng = np.random.default_rng(0)
    gain = np.tile([1.5, 2.0, 2.2], (rows, 1)) + (0 if tied else rng.normal(size=(rows, 3)))
    cost, eligible, keys = [1.0, 2.0, 3.0], rng.random((rows, 3)) < 0.9, rng.integers(2**64, size=rows, dtype=np.uint64)
    limits = {
        "none": {},
        "caps": {"caps": [0.2 * rows, 0, 0.5 * rows]},
        "min_roi": {"min_roi": 1.4 if tied else 1.9, "caps": [np.inf, 0.3 * rows, np.inf]},
        "explore": {"holdout": 0.1, "explore": 0.1, "caps": [0.3 * rows, np.inf, 0]},
    }[constraint]
    plan = allocate(gain, cost, 1.3 * rows, eligible=eligible, keys=keys, random_state=7, **limits)
    prices = Prices(**json.loads(json.dumps(asdict(plan.prices), allow_nan=False)))
    assert prices == plan.prices

    decisions = prices.decide(gain, cost, eligible=eligible, keys=keys)
    assert (decisions.arm != plan.arm).sum() <= 8
    assert (decisions.group == plan.group).all()
    assert (decisions.propensity != plan.propensity).sum() <= 8
    for row in range(20):
        single_decision = prices.decide(gain[[row]], cost, eligible=eligible[[row]], keys=keys[[row]])
        assert single_decision == tuple(column[row] for column in decisions)


def test_shadow_prices_are_the_derivatives_of_the_bound():
    gain = np.random.default_rng(0).normal(1, 1, (5000, 2))

    def solve(budget=2000, cap=500):
        return allocate(gain, [1, 2], budget, caps=[cap, np.inf], exact=False)

    assert solve().prices.spend == pytest.approx((solve(budget=2010).bound - solve().bound) / 10, rel=0.02)
    assert solve().prices.caps == pytest.approx(((solve(cap=504).bound - solve().bound) / 4, 0), rel=0.02)


def test_prices_reject_a_different_arm_count():
    with pytest.raises(DataError, match="each of 2 treated arms, not 3"):
        allocate(np.ones((4, 2))).prices.decide(np.ones((1, 3)))
