import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from chainlift.stats.classification import compute_auc
from chainlift.stats.estimates import WeightedSample
from chainlift.stats.multiple_testing import rank_candidates


def draw_predictions(rng, rows=400):
    probability = rng.random(rows).round(1)  # with ties
    return probability, rng.random(rows) < probability / 2


def test_auc_matches_scikit_learn_with_weights_and_ties():
    rng = np.random.default_rng(0)
    (probability, y), weight = draw_predictions(rng), rng.random(400)
    value, _ = compute_auc(probability, y, WeightedSample(weight, None), np.zeros(400, int))
    assert value == pytest.approx(roc_auc_score(y, probability, sample_weight=weight))


def test_auc_standard_error_matches_the_sampling_distribution():
    rng, sample = np.random.default_rng(0), WeightedSample(np.ones(400), None)
    estimates = [sample.estimate(*compute_auc(*draw_predictions(rng), sample, np.arange(400) % 2)) for _ in range(400)]
    assert np.mean([estimate.error for estimate in estimates]) == pytest.approx(
        np.std([estimate.value for estimate in estimates]), rel=0.1
    )


def test_familywise_error_rate_is_controlled_among_equal_candidates():
    rng, sample = np.random.default_rng(0), WeightedSample(np.ones(100), None)
    comparisons = [rank_candidates(dict(enumerate(rng.normal(size=(6, 100)))), sample).values() for _ in range(300)]
    assert np.mean([any(difference.is_significant for difference in differences) for differences in comparisons]) < 0.07
    assert (
        np.mean([any(difference.estimate.low > 0 for difference in differences) for differences in comparisons]) > 0.2
    )  # without the correction
