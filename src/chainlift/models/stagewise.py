"""A funnel model from any single-outcome learner: one model for each stage, fitted on its at-risk rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chainlift.data.dataset import Dataset
from chainlift.predictors.base import Predictor, predict_rows
from chainlift.predictors.composites import ConstantPredictor, StageProduct
from chainlift.stats.potential_outcomes import select_arm

_MIN_CLASS_ROWS = 5  # with fewer positive or negative rows, a stage gets a constant rate
_MIN_RATE = 1e-3


def fit_stagewise(dataset: Dataset, seed: int, learn_stage: Callable[[Dataset, int], Predictor]) -> Predictor:
    """Multiply the conditional probabilities of the stages, each from `learn_stage`, which predicts (rows, arms, 1).

    `learn_stage` receives one stage with both classes present, and only positive weights. An arm may have no rows.
    The propensities are conditional on reaching the stage before.
    """
    stages: list[Predictor] = []
    dataset = dataset[dataset.weight > 0]
    for stage in range(dataset.stage_count):
        passed = dataset.reached[:, stage]
        if min(passed.sum(), (~passed).sum()) < _MIN_CLASS_ROWS:
            rate = np.average(passed, weights=dataset.weight) if len(dataset) else 0.0
            smoothed_rate = (rate * len(dataset) + 0.5) / (len(dataset) + 1)
            predictor: Predictor = ConstantPredictor(np.full((dataset.arm_count, 1), smoothed_rate))
        else:
            predictor = learn_stage(replace(dataset, reached=passed[:, None]), seed + stage)
        stages.append(predictor)
        if stage < dataset.stage_count - 1:
            dataset = select_at_risk_rows(dataset, passed, predictor)
    return StageProduct(tuple(stages))


def select_at_risk_rows(dataset: Dataset, passed: np.ndarray, pass_rate: Predictor) -> Dataset:
    """Return the rows that `passed`, with their propensities conditional on passing.

    An arm that raises a row's pass rate is over-represented among similar at-risk rows, even in a randomised trial,
    by a factor that Bayes' rule gives. A dataset has only the propensity of the arm received, so the other arms divide
    the remainder by their overall fractions. That is exact for two arms, and for constant propensities.
    """
    at_risk = dataset[passed]
    if dataset.arm_count == 1 or not len(at_risk):
        return at_risk
    arm_weights = np.bincount(dataset.arm, dataset.weight, dataset.arm_count) + 1e-12
    other_fractions = arm_weights * (1 - np.eye(dataset.arm_count))
    other_fractions /= other_fractions.sum(axis=1, keepdims=True)  # for each arm, the relative sizes of the other arms
    rates = predict_rows(pass_rate, at_risk.store, at_risk.rows)[:, :, 0].clip(_MIN_RATE)
    factual = at_risk.propensity * select_arm(rates, at_risk.arm)
    counterfactual = (1 - at_risk.propensity) * select_arm(rates @ other_fractions.T, at_risk.arm)
    return replace(at_risk, propensity=factual / (factual + counterfactual))
