import numpy as np
import pytest

import chainlift


@pytest.mark.parametrize(("arms", "stages"), [(2, 1), (3, 2), (5, 6)])
def test_observed_means_match_the_ground_truth(arms, stages):
    simulation = chainlift.simulate(60_000, arms=arms, stages=stages, targeting=0.7)
    table = simulation.table.to_pandas()
    arm = np.array([simulation.arms.index(label) for label in table.offer])
    rows = np.arange(len(table))
    assert simulation.funnel.shape == (60_000, arms, stages) and (np.diff(simulation.funnel) <= 0).all()
    assert table[list(simulation.stages)].mean().to_numpy() == pytest.approx(
        simulation.funnel[rows, arm].mean(axis=0), abs=0.007
    )
    assert table.spend.mean() == pytest.approx(simulation.value[rows, arm].mean(), rel=0.05)
    assert np.bincount(arm, 1 / simulation.propensity[rows, arm]) == pytest.approx(60_000, rel=0.04)


def test_zero_effect_gives_no_uplift_and_zero_variety_gives_constant_uplift():
    assert np.ptp(chainlift.simulate(500, effect=0).funnel, axis=1).max() == 0
    uplift = np.diff(chainlift.simulate(500, variety=0).funnel, axis=1)
    assert uplift.min() > 0 and np.ptp(uplift, axis=0).max() < 1e-12
