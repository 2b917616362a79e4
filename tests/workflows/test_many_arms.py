"""Claims about the best of many arms allow for its selection."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import chainlift
from chainlift.stats.estimates import UNKNOWN, Estimate
from chainlift.stats.multiple_testing import widen_interval


def evaluate_equal_arms(seed, effect=0.0, arm_count=30):
    rng = np.random.default_rng(seed)
    arm = rng.permutation(np.arange(150 * arm_count) % arm_count)
    log = pd.DataFrame({"arm": arm, "order": rng.random(len(arm)) < 0.4 + effect * (arm == 7), "rule": 1})
    return chainlift.evaluate(None, log, treatment="arm", control=0, funnel="order", policy="rule")


def test_the_best_of_equal_arms_is_rarely_significant():
    evaluations = [evaluate_equal_arms(seed) for seed in range(25)]
    assert sum(any(arm_gain.effect.low > 0 for arm_gain in evaluation.arm_gains) for evaluation in evaluations) >= 4
    assert sum("no arm is shown" not in evaluation.answer[0] for evaluation in evaluations) <= 1
    assert sum(evaluation.plan.best_single_arm.gain.low > 0 for evaluation in evaluations) <= 1
    assert "“7” raises “order” on average" in evaluate_equal_arms(0, effect=0.3).answer[0]


@pytest.mark.parametrize("degrees", [2, 5, 40, 100_000])
def test_an_interval_is_widened_with_its_own_degrees_of_freedom(degrees):
    margin = 2 * stats.t.ppf(0.975, degrees)
    widened = widen_interval(Estimate(10, 2, 10 - margin, 10 + margin), 20)
    assert (widened.low, widened.high) == pytest.approx(stats.t.interval(1 - 0.05 / 20, degrees, 10, 2), rel=0.01)
    assert np.isnan(widen_interval(UNKNOWN, 20).low)
