"""Gradient-boosted trees as the base learner of a meta-learner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from scipy.special import logit

from chainlift.data.dataset import Dataset
from chainlift.parallel.context import LOCAL_CONTEXT, ExecutionContext
from chainlift.predictors.base import Predictor, predict_rows
from chainlift.predictors.boosting import fit_arm_means, fit_booster, fit_forest
from chainlift.predictors.composites import Concatenation, ConstantPredictor, OddsProduct, WeightedSum
from chainlift.predictors.trees import TreePredictor
from chainlift.stats.potential_outcomes import select_arm

MAX_TRAINING_ROWS = 1_000_000
# One-vs-rest categorical splits. Sorting the levels into two groups fits noise as large as an uplift.
CATEGORICAL_PARAMS = {"max_cat_to_onehot": 1024}
ARM_GAIN_FACTOR = 10  # on a split on the arm, whose benefit appears only in the splits below it
_ROWS_PER_EVENT = 3
_MIN_SUBSAMPLE_ROWS = 50_000
_SECOND_MOMENT_ROWS = 3_000
_OUTCOME_PARAMS = {"objective": "binary", "lambda_l2": 50}
_PER_ARM_PARAMS = {"num_leaves": 6, "lambda_l2": 100}


@dataclass(frozen=True)
class TreeBaseLearner:
    effect_params: ClassVar[dict[str, Any]] = {"objective": "regression", "lambda_l2": 1500, "feature_fraction": 0.7}

    learning_rate: float = 0.25
    max_leaves: int = 16
    max_trees: int = 200
    context: ExecutionContext = LOCAL_CONTEXT

    def map_fits(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        return self.context.map(function, items)

    def fit_pooled(self, dataset: Dataset, seed: int) -> Predictor:
        """Boost trees that may split on the arm, starting from each arm's base rate."""
        rng = np.random.default_rng(seed)
        dataset = _subsample(dataset, rng)
        rates = fit_arm_means(dataset, dataset.reached[:, 0])
        gains = [1] * dataset.store.shape[1] + [ARM_GAIN_FACTOR]
        trees = self._fit_classifier(dataset, rates.values[dataset.arm], dataset.arm_count, rng, feature_contri=gains)
        return OddsProduct((rates, trees))

    def fit_per_arm(self, dataset: Dataset, seed: int) -> Predictor:
        """Boost trees for each arm, starting from shared trees that cannot split on the arm."""
        rng = np.random.default_rng(seed)
        dataset = _subsample(dataset, rng)
        rates = fit_arm_means(dataset, dataset.reached[:, 0])
        shared = OddsProduct((rates, self._fit_classifier(dataset, rates.values[dataset.arm], 1, rng)))
        initial = select_arm(predict_rows(shared, dataset.store, dataset.rows), dataset.arm)[:, 0]
        masks = (dataset.arm == arm for arm in range(dataset.arm_count))
        per_arm = tuple(self._fit_classifier(dataset[mask], initial[mask], 1, rng, **_PER_ARM_PARAMS) for mask in masks)
        return OddsProduct((shared, Concatenation(per_arm, axis=1)))

    def fit_regressor(self, dataset: Dataset, target: np.ndarray, seed: int) -> Predictor:
        """Fit a centred `target` that is mostly noise, so that its validation loss cannot guide early stopping.

        Two folds each grow a fixed number of trees. Their mean is shrunk by its out-of-fold calibration slope.
        """
        rng = np.random.default_rng(seed)
        first_fold = dataset.assign_folds(2, rng) == 0
        if first_fold.all() or not first_fold.any():
            return ConstantPredictor(np.zeros(1))
        models, out_of_fold, params = [], np.empty(len(dataset)), self._get_params(self.effect_params)
        for fold in (first_fold, ~first_fold):
            models.append(TreePredictor(fit_forest(dataset[fold], target[fold], self.max_trees, rng, **params), 1))
            out_of_fold[~fold] = predict_rows(models[-1], dataset.store, dataset.rows[~fold])[:, 0]
        sample = dataset[rng.permutation(len(dataset))[:_SECOND_MOMENT_ROWS]]
        predictions = WeightedSum(tuple(models), (0.5, 0.5)).predict(sample.load_features()).ravel()
        second_moment = np.average(predictions**2, weights=sample.weight)
        slope = float(np.clip(np.average(out_of_fold * target, weights=dataset.weight) / (second_moment or 1), 0, 1))
        return WeightedSum(tuple(models), (slope / 2, slope / 2))

    def _fit_classifier(
        self, dataset: Dataset, initial: np.ndarray, arm_count: int, rng: np.random.Generator, **overrides: Any
    ) -> Predictor:
        """Fit a factor on the odds of the `initial` probabilities. With an `arm_count` of 1 it ignores the arm."""
        arm, labels = dataset.arm * (arm_count > 1), dataset.reached[:, 0].astype(np.float32)
        params = self._get_params(_OUTCOME_PARAMS | overrides)
        booster = fit_booster(
            dataset, arm, labels, rng, logit(initial), max_trees=self.max_trees, is_arm_categorical=True, **params
        )
        return TreePredictor(booster, arm_count) if booster else ConstantPredictor(np.full(arm_count, 0.5))

    def _get_params(self, overrides: dict[str, Any]) -> dict[str, Any]:
        return {**CATEGORICAL_PARAMS, "learning_rate": self.learning_rate, "num_leaves": self.max_leaves, **overrides}


def _subsample(dataset: Dataset, rng: np.random.Generator) -> Dataset:
    """Downsample the negatives, which add little beyond a few per event, and weight the rows to balance the arms."""
    row_count = max(_ROWS_PER_EVENT * int(dataset.reached.sum()), _MIN_SUBSAMPLE_ROWS)
    dataset = dataset.sample_for_training(min(row_count, MAX_TRAINING_ROWS), rng)
    return replace(dataset, weight=dataset.compute_balanced_weight())
