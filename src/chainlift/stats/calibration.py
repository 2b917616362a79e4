"""Measuring and correcting the calibration of predicted uplift."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from chainlift.stats.estimates import UNKNOWN, Estimate, WeightedSample
from chainlift.stats.potential_outcomes import Outcomes, project_funnel

_MIN_SLOPE = 0.02  # positive, so that calibration preserves the ranking
_PRIOR_CALIBRATED = 2 / 3  # the prior probability that the slope is exactly 1
_GRID_SIZE = 500
_MIN_OFFSET_Z_SQUARED = 2


@dataclass(frozen=True)
class Calibration:
    """Multiplies control's probability by `level`, and maps uplift to `offset + slope * uplift`."""

    level: np.ndarray  # (stages,)
    offset: np.ndarray  # (arms - 1, stages)
    slope: np.ndarray  # (arms - 1, stages), positive

    def apply(self, funnel: np.ndarray) -> np.ndarray:
        calibrated = np.empty_like(funnel)
        calibrated[:, :1] = np.minimum(funnel[:, :1] * self.level, 1)
        calibrated[:, 1:] = calibrated[:, :1] + self.offset + self.slope * (funnel[:, 1:] - funnel[:, :1])
        return project_funnel(calibrated)


def estimate_slope(predicted: np.ndarray, effect: np.ndarray, sample: WeightedSample, folds: np.ndarray) -> Estimate:
    """Regress the observed `effect` on the `predicted` uplift within folds. A calibrated model has a slope of 1."""
    if not sample.weight.any():
        return UNKNOWN
    weight = np.maximum(np.bincount(folds, sample.weight), 1e-12)
    x, y = (values - (np.bincount(folds, sample.weight * values) / weight)[folds] for values in (predicted, effect))
    if sample.normalized_weight @ x**2 < 1e-14:  # constant predictions, up to rounding error
        return UNKNOWN
    return sample.ratio(x * y, x * x)


def estimate_slopes(
    funnel: np.ndarray, scores: np.ndarray, support: np.ndarray, sample: WeightedSample, folds: np.ndarray
) -> list[list[Estimate]]:
    """Return the calibration slope of each treated arm at each stage, from the out-of-sample predictions `funnel`."""
    slopes = []
    for arm in range(1, funnel.shape[1]):
        stages = zip((funnel[:, arm] - funnel[:, 0]).T, (scores[:, arm] - scores[:, 0]).T, strict=True)
        supported = sample.restrict(support[:, arm])
        slopes.append([estimate_slope(predicted, effect, supported, folds) for predicted, effect in stages])
    return slopes


def compute_shrinkage(slope: Estimate, null_prior: float = 0.0, can_scale_up: bool = True) -> float:
    """Return the factor by which to scale uplift: the posterior mean of the calibration slope.

    In the prior, the slope is 1 with probability `_PRIOR_CALIBRATED`, and otherwise uniform up to 1.
    `null_prior` adds prior mass on a slope near 0: the same effect for every row.
    With `can_scale_up`, a slope whose whole interval exceeds 1 is returned unchanged.
    """
    if can_scale_up and slope.low > 1:
        return slope.value
    if not slope.error >= 0:
        return _PRIOR_CALIBRATED + (1 - _PRIOR_CALIBRATED) / 2
    grid, prior = np.linspace(_MIN_SLOPE, 1, _GRID_SIZE), np.full(_GRID_SIZE, (1 - _PRIOR_CALIBRATED) / _GRID_SIZE)
    prior[[0, -1]] += null_prior, _PRIOR_CALIBRATED
    return float(softmax(np.log(prior) - ((grid - slope.value) / max(slope.error, 1e-3)) ** 2 / 2) @ grid)


def compute_arm_means(funnel: np.ndarray, support: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return (arms, stages): control's mean, then each treated arm's mean uplift over the rows in its support."""
    means = [weight @ funnel[:, 0] / weight.sum()]
    for arm in range(1, funnel.shape[1]):
        supported_weight = weight * support[:, arm]
        means.append(supported_weight @ (funnel[:, arm] - funnel[:, 0]) / (supported_weight.sum() or 1))
    return np.array(means)


def fit_calibration(
    predicted: np.ndarray,
    observed: np.ndarray,
    slopes: list[list[Estimate]],
    null_prior: float = 0.0,
    can_scale_up: bool = False,
) -> Calibration:
    """Scale uplift about its mean by the shrunk `slopes`, and shift the `predicted` arm means to the `observed`."""
    factors = [compute_shrinkage(slope, null_prior, can_scale_up) for by_stage in slopes for slope in by_stage]
    scale, level = np.reshape(factors, predicted[1:].shape), observed[0] / np.maximum(predicted[0], 1e-12)
    return Calibration(level.clip(0.25, 4), observed[1:] - scale * predicted[1:], scale)


def compute_amount_scores(scores: Outcomes, amount: np.ndarray) -> np.ndarray:
    """Return the scores, (rows, arms - 1), of the uplift in value that comes from an arm's effect on `amount`.

    `amount`, (rows, arms), is the predicted value given the last stage. The rest of the uplift in value is the last
    stage's uplift times control's amount, which the funnel's calibration covers.
    """
    assert scores.value is not None
    residual = scores.value - scores.funnel[:, :, -1] * amount[:, :1]
    return residual[:, 1:] - residual[:, :1]


def shrink_offset(offset: Estimate) -> float:
    """Shrink toward 0 by the positive-part James-Stein rule, since order values are noisy."""
    if not (offset.error >= 0 and offset.value):
        return 0.0
    return offset.value * max(1 - _MIN_OFFSET_Z_SQUARED * (offset.error / offset.value) ** 2, 0)


def compute_calibration_error(
    probability: np.ndarray, scores: np.ndarray, support: np.ndarray, sample: WeightedSample
) -> float:
    """Return the RMS relative error of last-stage probabilities (rows, arms), with the sampling variance subtracted.

    Rows are binned by tertiles of an arm's probability and of its uplift, as a plan might select them.
    """
    squared_error = total_events = 0.0
    for arm in range(probability.shape[1]):
        variables = (probability[:, arm], probability[:, arm] - probability[:, 0])
        level_bin, uplift_bin = (np.searchsorted(np.quantile(values, [1 / 3, 2 / 3]), values) for values in variables)
        for bin_index in range(9):
            rows = np.flatnonzero((3 * level_bin + uplift_bin == bin_index) & support[:, arm])
            ratio = sample[rows].ratio(scores[rows, arm], probability[rows, arm])
            if np.isfinite(ratio.error):
                expected_events = float(sample.weight[rows] @ probability[rows, arm])
                squared_error += expected_events * ((ratio.value - 1) ** 2 - ratio.error**2)
                total_events += expected_events
    return float(np.sqrt(max(squared_error, 0) / (total_events or 1)))
