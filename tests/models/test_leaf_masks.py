"""Bitmask evaluation against LightGBM's tree traversal."""

import lightgbm as lgb
import numpy as np
import pytest

from chainlift.predictors.booster_text import BoosterText
from chainlift.predictors.leaf_masks import LeafMasks
from chainlift.predictors.trees import TreePredictor

ARM_COUNT = 3
PARAMETERS = {"min_data_in_leaf": 3, "min_data_per_group": 5, "cat_smooth": 1, "verbosity": -1, "num_threads": 1}


def train_booster(leaf_count, objective="binary", categories=(3,), target=None):
    """Feature 0 has missing values, 1 is mostly zero, 2 is missing or constant, 3 is categorical and 4 is the arm."""
    rng = np.random.default_rng(leaf_count)
    rows = np.column_stack([rng.normal(size=(3_000, 3)), rng.integers([70, ARM_COUNT], size=(3_000, 2))]).astype(
        np.float32
    )
    rows[::4, 0], rows[rng.random(3_000) < 0.6, 1], rows[:, 2] = np.nan, 0, rng.choice([np.nan, 1], 3_000)
    target = rng.random(3_000) < 0.3 + 0.1 * rows[:, 4] * np.isnan(rows[:, 2]) if target is None else target
    data = lgb.Dataset(rows, target, categorical_feature=list(categories))
    return lgb.train({"objective": objective, "num_leaves": leaf_count, **PARAMETERS}, data, 12), rows[:, :4]


def predict_with_lightgbm(booster, rows):
    return np.column_stack([booster.predict(np.insert(rows, 4, arm, axis=1)) for arm in range(ARM_COUNT)])


@pytest.mark.parametrize("categories", [(), (3,), (3, 4)])
@pytest.mark.parametrize(
    ("leaf_count", "objective"), [(2, "binary"), (8, "regression"), (17, "poisson"), (64, "binary")]
)
def test_masks_match_lightgbm_at_thresholds_and_on_unseen_values(leaf_count, objective, categories):
    booster, rows = train_booster(leaf_count, objective, categories)
    text, rng = BoosterText.read(booster.model_to_string()), np.random.default_rng(0)
    thresholds = np.array([value for tree in text.trees for value in tree.threshold if abs(value) < 9], np.float32)
    special_values = [np.nan, 0, -0.0, 1e30, -1e30] * 20
    edge_cases = np.concatenate([thresholds, np.nextafter(thresholds, 9), np.nextafter(thresholds, -9), special_values])
    edge_cases = edge_cases[~(np.abs(edge_cases) < 2e-35) | (edge_cases == 0)]  # LightGBM treats smaller ones as zero
    rows = np.vstack([rows, np.column_stack([rng.choice(edge_cases, (9_000, 3)), rng.integers(200, size=9_000)])])
    rows = rows.astype(np.float32)
    expected = predict_with_lightgbm(booster, rows)
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(LeafMasks.from_booster(text, ARM_COUNT).predict(rows), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize(("leaf_count", "target"), [(8, None), (65, None), (8, np.ones(3_000))])
def test_tree_predictor_is_independent_of_batch_size(leaf_count, target):
    booster, rows = train_booster(leaf_count, "regression", target=target)
    predictor, large_batch = TreePredictor(booster, ARM_COUNT), np.tile(rows, (7, 1))
    np.testing.assert_allclose(
        predictor.predict(large_batch), predict_with_lightgbm(booster, large_batch), atol=1e-12, rtol=0
    )
    np.testing.assert_allclose(predictor.predict(large_batch)[:9], predictor.predict(rows[:9]), atol=1e-12, rtol=0)
