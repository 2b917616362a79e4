from dataclasses import dataclass, replace

import numpy as np
import pytest

from chainlift.data.dataset import Dataset
from chainlift.models.stagewise import fit_stagewise, select_at_risk_rows
from chainlift.predictors.base import Predictor
from chainlift.predictors.composites import ConstantPredictor

# The probability of a click, by a 0/1 feature and by arm.
CLICK_PROBABILITY = np.array([[0.2, 0.2, 0.2], [0.1, 0.4, 0.8]])
ARM_FRACTIONS = np.array([0.5, 0.3, 0.2])


@dataclass
class TrueClicks:
    def predict(self, features):
        return CLICK_PROBABILITY[features[:, 0].astype(int), :, None]


def simulate_trial(row_count=60_000):
    rng = np.random.default_rng(0)
    x, arm = rng.integers(2, size=row_count), rng.choice(3, row_count, p=ARM_FRACTIONS)
    click = rng.random(row_count) < CLICK_PROBABILITY[x, arm]
    return Dataset(
        store=x[:, None].astype(np.float32),
        cardinalities=(),
        arm_count=3,
        rows=np.arange(row_count),
        arm=arm,
        reached=np.column_stack([click, click & (rng.random(row_count) < 0.3)]),
        weight=np.ones(row_count),
        propensity=ARM_FRACTIONS[arm],
        unit=None,
        stratum=np.zeros(row_count, dtype=int),
        time=None,
    )


def fit_arm_rates(dataset, seed) -> Predictor:
    passed, rows = (np.bincount(dataset.arm, weight, dataset.arm_count) for weight in (dataset.reached[:, 0], None))
    return ConstantPredictor((passed / rows.clip(1))[:, None])


def test_conditional_rates_multiply_to_the_fraction_that_reached_each_stage():
    dataset = simulate_trial()
    funnel = fit_stagewise(dataset, 0, fit_arm_rates).predict(dataset.store[:1])[0]
    np.testing.assert_allclose(funnel, [dataset.reached[dataset.arm == arm].mean(axis=0) for arm in range(3)])


def test_at_risk_propensities_are_the_arm_fractions_among_similar_at_risk_rows():
    dataset = simulate_trial()
    at_risk = select_at_risk_rows(dataset, dataset.reached[:, 0], TrueClicks())
    x = at_risk.load_features()[:, 0]
    for level, arm in np.ndindex(2, 3):
        in_arm = at_risk.arm[x == level] == arm
        np.testing.assert_allclose(at_risk.propensity[x == level][in_arm], in_arm.mean(), atol=0.015)
    assert abs(at_risk.propensity - ARM_FRACTIONS[at_risk.arm]).max() > 0.2


@pytest.mark.parametrize("stage_mask", [(False, False), (True, False)], ids=["no at-risk rows", "no events"])
def test_a_stage_without_events_gets_a_probability_near_zero(stage_mask):
    dataset = simulate_trial(2_000)
    funnel = fit_stagewise(replace(dataset, reached=dataset.reached & stage_mask), 0, fit_arm_rates).predict(
        dataset.store[:1]
    )
    assert (funnel[:, :, 1] > 0).all()
    assert (funnel[:, :, 1] < 0.001).all()


def test_an_arm_without_at_risk_rows_does_not_affect_the_others():
    dataset = simulate_trial(2_000)
    dataset = replace(dataset, reached=dataset.reached & (dataset.arm != 1)[:, None])
    funnel = fit_stagewise(dataset, 0, fit_arm_rates).predict(dataset.store[:1])[0]
    np.testing.assert_allclose(funnel, [dataset.reached[dataset.arm == arm].mean(axis=0) for arm in range(3)])
