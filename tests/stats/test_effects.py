import numpy as np
import pytest
from scipy import stats

from chainlift.stats.calibration import Calibration, compute_shrinkage
from chainlift.stats.effects import decompose_by_stage
from chainlift.stats.estimates import UNKNOWN, Estimate, WeightedSample


def test_an_unweighted_mean_has_the_student_t_interval():
    values = np.random.default_rng(0).normal(size=30)
    actual = WeightedSample(np.ones(30)).mean(values)
    assert (actual.low, actual.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_copies_of_a_row_in_one_cluster_count_once_and_weights_are_relative():
    values = np.random.default_rng(0).normal(size=30)
    copied = WeightedSample(np.full(90, 7.0), np.repeat(np.arange(30), 3)).mean(np.repeat(values, 3))
    assert vars(copied) == pytest.approx(vars(WeightedSample(np.ones(30)).mean(values)))


def test_stage_contributions_replace_conditional_rates_in_order():
    conditional_rates = np.array([[0.2, 0.5, 0.3], [0.4, 0.5, 0.2]])
    noise = np.random.default_rng(0).normal(size=(400, 2, 3))
    scores = conditional_rates.cumprod(axis=1) + noise - noise.mean(axis=0)
    contributions = decompose_by_stage(
        scores, ["none", "a"], "xyz", np.ones((400, 2), bool), WeightedSample(np.ones(400))
    )
    assert [contribution.estimate.value for contribution in contributions] == pytest.approx(
        [0.2 * 0.5 * 0.3, 0, 0.4 * 0.5 * -0.1]
    )


@pytest.mark.parametrize(("value", "error"), [(0.2, 0.05), (1.0, 0.9), (-0.3, 0.4), (1.4, 0.3), (0.9, 0.1)])
def test_shrinkage_matches_the_simulated_posterior_mean(value, error):
    rng = np.random.default_rng(0)
    true_slope = np.where(rng.random(1_000_000) < 2 / 3, 1, rng.uniform(0.02, 1, 1_000_000))
    is_matching = abs(rng.normal(true_slope, error) - value) < 0.1 * error
    actual = compute_shrinkage(Estimate(value, error, value - 2 * error, value + 2 * error))
    assert actual == pytest.approx(true_slope[is_matching].mean(), abs=0.02)


def test_shrinkage_is_positive_and_exceeds_one_only_if_significant():
    assert compute_shrinkage(Estimate(2, 0.1, 1.8, 2.2)) == 2
    assert 0 < compute_shrinkage(Estimate(-5, 0.01, -5.02, -4.98)) < 0.05
    assert 0.8 < compute_shrinkage(UNKNOWN) < 0.9


@pytest.mark.parametrize("seed", range(5))
def test_calibrated_probabilities_are_in_range_and_monotone(seed):
    rng = np.random.default_rng(seed)
    calibration = Calibration(rng.uniform(0.3, 3, 4), rng.normal(0, 0.3, (2, 4)), rng.uniform(0, 3, (2, 4)))
    funnel = calibration.apply(rng.random((200, 3, 4)).cumprod(axis=2))
    assert funnel.min() > 0 and funnel.max() <= 1 and (np.diff(funnel) <= 0).all()
