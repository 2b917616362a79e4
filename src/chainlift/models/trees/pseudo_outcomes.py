"""Two-step estimation of conditional treatment effects: cross-fit the outcome model, then regress pseudo-outcomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, product
from typing import Any, Protocol

import numpy as np

from chainlift.data.dataset import Dataset
from chainlift.models.stagewise import fit_stagewise
from chainlift.models.trees.base_learner import MAX_TRAINING_ROWS
from chainlift.predictors.base import Predictor, predict_rows
from chainlift.predictors.composites import (
    Concatenation,
    ConstantPredictor,
    ShiftedFunnel,
    SingleStage,
    ValueEffects,
    WeightedSum,
)

_MIN_REGRESSION_ROWS = 200  # with fewer, an arm's effect is a constant


class BaseLearner(Protocol):
    def fit_pooled(self, dataset: Dataset, seed: int) -> Predictor:
        """Fit one stage's conditional probability with one model for all arms."""

    def fit_per_arm(self, dataset: Dataset, seed: int) -> Predictor:
        """Fit one stage's conditional probability with a model for each arm."""

    def fit_regressor(self, dataset: Dataset, target: np.ndarray, seed: int) -> Predictor:
        """Fit the conditional mean of a real-valued `target`, on a dataset with one arm."""

    def map_fits(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Run independent fits, in parallel if possible. `function` may run in another process."""


@dataclass(frozen=True)
class Contrast:
    """The outcomes and nuisance estimates of one stage, on the rows of one treated arm and of control."""

    outcome: np.ndarray
    is_treated: np.ndarray
    propensity: float  # the weighted fraction of these rows that is treated
    control_mean: np.ndarray  # the out-of-fold mean of the outcome under control
    treated_mean: np.ndarray

    @property
    def factual_propensity(self) -> np.ndarray:
        return np.where(self.is_treated, self.propensity, 1 - self.propensity)


@dataclass(frozen=True)
class EffectLearner:
    """Fits the outcome by a T-learner on `outcome_learner`, and then each arm's effect on it.

    `compute_pseudo_outcomes` also returns a factor on each row's weight, and `fit_regressor` gets them centred.
    Propensities enter through the balanced weights, under which the rows are a trial with constant propensities.
    """

    outcome_learner: BaseLearner
    compute_pseudo_outcomes: Callable[[Contrast], tuple[np.ndarray, np.ndarray]]
    fit_regressor: Callable[[Dataset, np.ndarray, int], Predictor]

    def fit_funnel(self, dataset: Dataset, seed: int) -> Predictor:
        """Fit control's funnel, plus each arm's effect on reaching each stage."""
        if dataset.arm_count == 1:
            return fit_stagewise(dataset, seed, self.outcome_learner.fit_pooled)
        rng = np.random.default_rng([seed, 4])
        dataset = dataset[dataset.weight > 0].sample_for_training(MAX_TRAINING_ROWS, rng)
        fit_outcomes = partial(fit_stagewise, seed=seed, learn_stage=self.outcome_learner.fit_per_arm)
        funnel, effects = self._fit_effects(dataset, dataset.reached, fit_outcomes, seed, rng)
        return ShiftedFunnel(funnel, Concatenation(effects, axis=1))

    def fit_amount(self, converted: Dataset, seed: int) -> Predictor:
        """Fit the value of rows that all have one, (rows, arms)."""
        if converted.arm_count == 1 or len(converted) < _MIN_REGRESSION_ROWS:
            return SingleStage(self.outcome_learner.fit_pooled(converted, seed))
        fit_outcomes, rng = partial(self.outcome_learner.fit_per_arm, seed=seed), np.random.default_rng([seed, 4])
        value, effects = self._fit_effects(converted, np.asarray(converted.value)[:, None], fit_outcomes, seed, rng)
        return ValueEffects(SingleStage(value), effects)

    def _fit_effects(
        self,
        dataset: Dataset,
        outcomes: np.ndarray,
        fit_outcomes: Callable[[Dataset], Predictor],
        seed: int,
        rng: np.random.Generator,
    ) -> tuple[Predictor, tuple[Predictor, ...]]:
        """Return a predictor of `outcomes`, (rows, stages), and one of each treated arm's effects on them."""
        predictor, out_of_fold = _cross_fit(dataset, outcomes.shape[1], fit_outcomes, self.outcome_learner, rng)
        weight = dataset.compute_balanced_weight()

        def fit_effect(arm: int, stage: int) -> Predictor:
            rows = np.flatnonzero((dataset.arm == 0) | (dataset.arm == arm))
            is_treated = dataset.arm[rows] == arm
            if is_treated.all() or not is_treated.any():  # subsampling can drop a tiny arm
                return ConstantPredictor(np.zeros(1))
            propensity, means = (
                float(np.average(is_treated, weights=weight[rows])),
                out_of_fold[rows, :, stage].T[[0, arm]],
            )
            target, factor = self.compute_pseudo_outcomes(
                Contrast(outcomes[rows, stage], is_treated, propensity, *means)
            )
            pooled = replace(pool_arms(dataset[rows]), weight=weight[rows] * factor)
            mean = np.average(target, weights=pooled.weight, keepdims=True)
            if len(rows) < _MIN_REGRESSION_ROWS or np.ptp(target) == 0:
                return ConstantPredictor(mean)
            return WeightedSum(
                (ConstantPredictor(mean), self.fit_regressor(pooled, target - mean, seed + stage)), (1, 1)
            )

        arm_stage_pairs = list(product(range(1, dataset.arm_count), range(outcomes.shape[1])))
        effects = self.outcome_learner.map_fits(lambda pair: fit_effect(*pair), arm_stage_pairs)
        arm_effects = tuple(
            Concatenation(stage_effects, axis=2) for stage_effects in batched(effects, outcomes.shape[1])
        )
        return predictor, arm_effects


def pool_arms(dataset: Dataset) -> Dataset:
    return replace(dataset, arm_count=1, arm=np.zeros_like(dataset.arm), propensity=np.ones(len(dataset)))


def _cross_fit(
    dataset: Dataset,
    stage_count: int,
    fit_outcomes: Callable[[Dataset], Predictor],
    learner: BaseLearner,
    rng: np.random.Generator,
) -> tuple[Predictor, np.ndarray]:
    """Return the mean of two folds' models, and the out-of-fold predictions (rows, arms, stages)."""

    def fit_fold(holdout: np.ndarray) -> tuple[Predictor, np.ndarray | float]:
        predictor = fit_outcomes(dataset if holdout.all() else dataset[~holdout])
        return predictor, predict_rows(predictor, dataset.store, dataset.rows[holdout]) if holdout.any() else 0.0

    fold = dataset.assign_folds(2, rng) == 0
    out_of_fold = np.empty((len(dataset), dataset.arm_count, stage_count))
    (first, out_of_fold[fold]), (second, out_of_fold[~fold]) = learner.map_fits(fit_fold, [fold, ~fold])
    return WeightedSum((first, second), (0.5, 0.5)), out_of_fold
