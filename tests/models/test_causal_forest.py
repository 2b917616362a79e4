import numpy as np

from chainlift.data.dataset import Dataset
from chainlift.models.trees.causal_forest import CausalForest, estimate_leaf_values
from chainlift.predictors.boosting import fit_forest


def sample_dataset(row_count, rng, unit=None):
    features = rng.normal(size=(row_count, 3)).astype(np.float32)
    return Dataset(
        store=features if unit is None else features[unit],
        cardinalities=(),
        arm_count=1,
        rows=np.arange(row_count),
        arm=np.zeros(row_count, dtype=int),
        reached=np.zeros((row_count, 1), dtype=bool),
        weight=rng.uniform(0.5, 1.5, row_count),
        propensity=np.ones(row_count),
        unit=unit,
        stratum=np.zeros(row_count, dtype=int),
        time=None,
    )


def test_leaves_predict_the_shrunk_mean_of_the_estimation_sample():
    rng = np.random.default_rng(0)
    splitting, estimation, test = (sample_dataset(row_count, rng) for row_count in (1_000, 500, 20))
    booster = fit_forest(splitting, 100 * splitting.store[:, 0], 4, rng, objective="regression")
    target = rng.normal(size=500)
    estimate_leaf_values(booster, estimation, target)

    leaves, test_leaves = (
        booster.predict(dataset.load_features(arm=0), pred_leaf=True) for dataset in (estimation, test)
    )
    weight = estimation.weight / estimation.weight.mean()
    expected = [
        np.mean([w @ target / (w.sum() + 20) for w in weight * (leaves == row_leaves).T]) for row_leaves in test_leaves
    ]
    np.testing.assert_allclose(booster.predict(test.load_features(arm=0)), expected)


def test_splitting_and_estimation_use_disjoint_units():
    """On pure noise, leaves estimated on the splitting rows, or on duplicates of them, would be twice as extreme."""
    rng = np.random.default_rng(0)
    unit = np.arange(8_000) // 4
    dataset, noise = sample_dataset(8_000, rng, unit), rng.normal(size=2_000)[unit]
    forest = CausalForest(trees=6, leaves=8, min_leaf_rows=200).fit_regressor(dataset, noise, 0)
    variance = np.mean([np.mean(subforest.predict(dataset.store) ** 2) for subforest in forest.children])
    assert 0 < variance < 1.5 * 8 / 1_000  # the variance of means over 8 leaves of 1,000 units
