"""An honest causal forest, on LightGBM's histogram trees."""

import math
from typing import ClassVar

import lightgbm as lgb
import numpy as np

from chainlift.data.dataset import Dataset
from chainlift.models.base import FunnelModel
from chainlift.models.settings import Count, LeafCount, check_settings
from chainlift.models.trees.amount_learner import AmountTreeLearner, is_mostly_continuous, select_amount_rows
from chainlift.models.trees.base_learner import CATEGORICAL_PARAMS, TreeBaseLearner
from chainlift.models.trees.meta_learners import RLearner
from chainlift.models.trees.pseudo_outcomes import EffectLearner
from chainlift.parallel.context import ExecutionContext
from chainlift.parallel.threads import get_thread_count
from chainlift.predictors.base import Predictor
from chainlift.predictors.boosting import fit_forest
from chainlift.predictors.composites import ConstantPredictor, WeightedSum
from chainlift.predictors.trees import TreePredictor

_SAMPLE_SPLITS = 3
_LEAF_PSEUDO_COUNT = 20  # shrinks every leaf towards the average effect
_FOREST_PARAMS = {
    **CATEGORICAL_PARAMS,
    "objective": "regression",
    # At so low a rate every tree fits the same targets, as in a random forest. Leaf values are estimated afterwards.
    "learning_rate": 1e-9,
    "boost_from_average": False,
    "lambda_l2": 0,
    "bagging_fraction": 0.85,
    "bagging_freq": 1,
    "feature_fraction_bynode": 0.6,
}


class CausalForest(FunnelModel):
    """A forest for each arm and stage. Half of the units choose a tree's splits, and the others estimate its leaves.

    Attributes:
        trees: The number of trees in a forest, rounded up to a multiple of six.
        leaves: The maximum number of leaves in a tree.
        min_leaf_rows: The minimum number of rows in a leaf, among those that choose the splits.

    >>> CausalForest(control="none", min_leaf_rows=100).fit(X, y, treatment=arm).predict(X)  # (rows, arms - 1)
    """

    search_space: ClassVar = {"trees": (60, 120), "leaves": (32, 128, 512), "min_leaf_rows": (30, 100, 300, 1000)}

    trees: Count = 60
    leaves: LeafCount = 128
    min_leaf_rows: Count = 300

    def learn(self, dataset: Dataset, seed: int, context: ExecutionContext) -> Predictor:
        check_settings(self)
        return self._build_effect_learner(TreeBaseLearner(context=context)).fit_funnel(dataset, seed)

    def learn_value(self, dataset: Dataset, seed: int, context: ExecutionContext, is_final: bool) -> Predictor:
        if not is_mostly_continuous(dataset):
            return super().learn_value(dataset, seed, context, is_final)
        learner = self._build_effect_learner(AmountTreeLearner(context=context))
        return learner.fit_amount(select_amount_rows(dataset, seed), seed)

    def _build_effect_learner(self, outcome_learner: TreeBaseLearner) -> EffectLearner:
        return EffectLearner(outcome_learner, RLearner.compute_pseudo_outcomes, self.fit_regressor)

    def fit_regressor(self, dataset: Dataset, target: np.ndarray, seed: int) -> Predictor:
        """Fit an honest regression forest to a centred `target`."""
        rng, subforests, tree_count = np.random.default_rng(seed), [], math.ceil(self.trees / (2 * _SAMPLE_SPLITS))
        params = {**_FOREST_PARAMS, "num_leaves": self.leaves, "min_data_in_leaf": self.min_leaf_rows}
        for _ in range(_SAMPLE_SPLITS):
            first_fold = dataset.assign_folds(2, rng) == 0
            if min(first_fold.sum(), (~first_fold).sum()) < 2 * self.min_leaf_rows:
                return ConstantPredictor(np.zeros(1))
            for fold in (first_fold, ~first_fold):
                booster = fit_forest(dataset[fold], target[fold], tree_count, rng, **params)
                estimate_leaf_values(booster, dataset[~fold], target[~fold])
                subforests.append(TreePredictor(booster, 1))
        return WeightedSum(tuple(subforests), (1 / len(subforests),) * len(subforests))


def estimate_leaf_values(booster: lgb.Booster, dataset: Dataset, target: np.ndarray) -> None:
    """Make `booster` predict the mean, over its trees, of the shrunk mean of `target` in each leaf."""
    features = dataset.load_features(arm=0)
    leaf_indices = np.asarray(booster.predict(features, pred_leaf=True, num_threads=get_thread_count()))
    weight = dataset.weight / dataset.weight.mean()
    for tree, leaf_index in enumerate(leaf_indices.T):
        means = np.bincount(leaf_index, weight * target) / (np.bincount(leaf_index, weight) + _LEAF_PSEUDO_COUNT)
        for leaf, mean in enumerate(means):
            booster.set_leaf_output(tree, leaf, mean / leaf_indices.shape[1])
