"""Corrections of a sampled fit that need no holdout: for confounding by the design, and for spurious heterogeneity."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit

from chainlift.bayesian.draws import PosteriorDraw, predict_draws
from chainlift.bayesian.posterior import FitResult
from chainlift.data.dataset import Dataset
from chainlift.predictors.base import Predictor, predict_rows
from chainlift.stats.calibration import Calibration, compute_arm_means, estimate_slopes, fit_calibration
from chainlift.stats.estimates import WeightedSample
from chainlift.stats.multiple_testing import is_significant
from chainlift.stats.potential_outcomes import compute_aipw_scores

_OPTIMISM_ROW_COUNT = 1_000
_HOMOGENEITY_PRIOR_ODDS = 0.5  # that an arm's uplift is the same for every row
_MAX_CALIBRATION_VALUES = 4_000_000


def has_residual_propensity_correlation(result: FitResult, dataset: Dataset) -> bool:
    """Test whether, within any arm, the residuals are correlated with the inverse propensity."""
    inverse_propensity = dataset.compute_balanced_weight() / dataset.weight
    for arm in np.unique(dataset.arm):
        subset, regressor = dataset[dataset.arm == arm], inverse_propensity[dataset.arm == arm]
        sample = WeightedSample(subset.weight, subset.unit)
        regressor -= sample.normalized_weight @ regressor
        funnel = predict_rows(result.funnel, subset.store, subset.rows)[:, arm]
        columns = list((subset.reached - funnel[:, : dataset.stage_count]).T)
        if result.value:
            columns.append(subset.value - funnel[:, -1] * predict_rows(result.value, subset.store, subset.rows)[:, arm])
        for residuals in columns:
            covariance = sample.mean(residuals * regressor)
            if is_significant(covariance * np.sign(covariance.value), dataset.arm_count * len(columns)):
                return True
    return False


def calibrate_uplift(
    funnel: Predictor, draws: Sequence[PosteriorDraw], dataset: Dataset, rng: np.random.Generator
) -> Calibration:
    """Shrink uplift towards its mean by the calibration slope.

    An effect that is constant in log-odds varies in probability, and only this step can remove that variation. It needs
    no holdout: the optimism of the in-sample slope is the posterior variance of uplift over the variance of its mean.
    """
    dataset = dataset.sample(_MAX_CALIBRATION_VALUES // (dataset.arm_count * dataset.stage_count), rng)
    predictions = predict_rows(funnel, dataset.store, dataset.rows)
    sample = WeightedSample(dataset.weight, dataset.unit)
    scores = compute_aipw_scores(dataset.reached, dataset.arm, dataset.propensity, predictions)

    features = dataset[rng.choice(len(dataset), _OPTIMISM_ROW_COUNT, p=sample.normalized_weight)].load_features()
    mean, mean_square = np.zeros((2, len(features), dataset.arm_count - 1, dataset.stage_count))
    for linear in predict_draws(draws, features).swapaxes(0, 1):
        probabilities = expit(linear[:, :, : dataset.stage_count], dtype=np.float64).cumprod(axis=2)
        uplift = probabilities[:, 1:] - probabilities[:, :1]
        uplift -= uplift.mean(axis=0)
        mean, mean_square = mean + uplift / len(draws), mean_square + uplift**2 / len(draws)
    optimisms = (mean_square - mean**2).mean(axis=0) / (mean**2).mean(axis=0).clip(1e-18)

    support = np.ones(predictions.shape[:2], bool)
    slopes = estimate_slopes(predictions, scores, support, sample, np.zeros(len(dataset), int))
    for (arm, stage), optimism in np.ndenumerate(optimisms):
        slopes[arm][stage] = replace(slopes[arm][stage], value=slopes[arm][stage].value - optimism)
    means = compute_arm_means(predictions, support, dataset.weight)
    return fit_calibration(means, means, slopes, _HOMOGENEITY_PRIOR_ODDS)
