"""Gradient-boosted trees as the base learner of a meta-learner whose outcome is continuous."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from chainlift.data.dataset import Dataset
from chainlift.models.trees.base_learner import ARM_GAIN_FACTOR, MAX_TRAINING_ROWS, TreeBaseLearner
from chainlift.predictors.base import Predictor, predict_rows
from chainlift.predictors.boosting import fit_arm_means, fit_booster
from chainlift.predictors.composites import Concatenation, ConstantPredictor, WeightedSum
from chainlift.predictors.trees import TreePredictor
from chainlift.stats.potential_outcomes import select_arm

# An amount carries far more information per row than a rare event, so its trees are regularized less.
_PARAMS = {"objective": "regression", "lambda_l2": 5, "min_data_in_leaf": 10, "min_sum_hessian_in_leaf": 1}
_PER_ARM_LEAVES = 6


def is_mostly_continuous(dataset: Dataset) -> bool:
    """Return whether the outcome is continuous and mostly nonzero. Trees fit the size of a rare order poorly."""
    return dataset.is_continuous and bool(dataset.weight @ dataset.reached[:, -1] > dataset.weight.sum() / 2)


def select_amount_rows(dataset: Dataset, seed: int) -> Dataset:
    converted = dataset[dataset.reached[:, -1] & (dataset.weight > 0)]
    return converted.sample_for_training(MAX_TRAINING_ROWS, np.random.default_rng(seed))


@dataclass(frozen=True)
class AmountTreeLearner(TreeBaseLearner):
    """Fits `dataset.value`, and predicts (rows, arms, 1)."""

    effect_params: ClassVar = _PARAMS | {"lambda_l2": 50, "feature_fraction": 0.7}

    def fit_pooled(self, dataset: Dataset, seed: int) -> Predictor:
        gains = [1] * dataset.store.shape[1] + [ARM_GAIN_FACTOR]
        return self._fit_shared(dataset, dataset.arm_count, np.random.default_rng(seed), feature_contri=gains)

    def fit_per_arm(self, dataset: Dataset, seed: int) -> Predictor:
        rng = np.random.default_rng(seed)
        shared = self._fit_shared(dataset, 1, rng)
        residuals = dataset.value - select_arm(predict_rows(shared, dataset.store, dataset.rows), dataset.arm)[:, 0]
        masks = (dataset.arm == arm for arm in range(dataset.arm_count))
        per_arm = [
            self._fit_trees(dataset[mask], residuals[mask], 1, rng, num_leaves=_PER_ARM_LEAVES) for mask in masks
        ]
        return WeightedSum((shared, Concatenation(tuple(per_arm), axis=1)), (1.0, 1.0))

    def _fit_shared(self, dataset: Dataset, arm_count: int, rng: np.random.Generator, **overrides: Any) -> Predictor:
        """Boost from each arm's mean. With an `arm_count` of 1 the trees ignore the arm."""
        dataset, amounts = replace(dataset, weight=dataset.compute_balanced_weight()), np.asarray(dataset.value)
        means = fit_arm_means(dataset, amounts)
        trees = self._fit_trees(dataset, amounts - means.values[dataset.arm], arm_count, rng, **overrides)
        return WeightedSum((means, trees), (1.0, 1.0))

    def _fit_trees(
        self, dataset: Dataset, residuals: np.ndarray, arm_count: int, rng: np.random.Generator, **overrides: Any
    ) -> Predictor:
        arm, params = dataset.arm * (arm_count > 1), self._get_params(_PARAMS | overrides)
        booster = fit_booster(dataset, arm, residuals, rng, max_trees=self.max_trees, is_arm_categorical=True, **params)
        return TreePredictor(booster, arm_count) if booster else ConstantPredictor(np.zeros(arm_count))
