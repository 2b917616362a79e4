"""The quasi-likelihood of the amount, which assumes only a mean and a variance, so that the mean is unbiased.

Two stages follow the funnel's: the mean's linear predictor η, and the log variance. The log variance also has a slope
on η, which is 0 for additive noise, the link's curvature for counts, and twice that for multiplicative noise.
"""

from typing import NamedTuple

import numpy as np

from chainlift.bayesian.links import AmountLink

_MIN_VARIANCE = 1e-4  # as a fraction of the amount's; keeps the Hessian finite where the amount is deterministic
_MAX_LOG_VARIANCE = 12.0
_GAUSSIAN_DISPERSION = 2.0  # the variance of a squared standard normal residual
_MAX_SLOPE_STEP = 0.2


class AmountDerivatives(NamedTuple):
    gradient: np.ndarray  # (2, rows): in η and in the log variance
    hessian: np.ndarray
    loss: float  # Cauchy's, since it only detects divergence, which a heavy tail must not resemble


def compute_amount_derivatives(
    linear: np.ndarray, log_variance: np.ndarray, amounts: np.ndarray, weights: np.ndarray, link: AmountLink
) -> AmountDerivatives:
    """All arrays are (rows,), and `amounts` are standardized."""
    mean, log_variance = (
        link.compute_standardized_mean(linear),
        log_variance.clip(-_MAX_LOG_VARIANCE, _MAX_LOG_VARIANCE),
    )
    residual, mean_slope, precision = amounts - mean, 1 + link.curvature * mean, np.exp(-log_variance)
    gradient, information = weights * precision * mean_slope * residual, weights * precision * mean_slope**2
    # Halfway between the expected and the observed information, a Newton step in an exponent cannot overshoot far.
    hessian = np.maximum(information + link.curvature / 2 * gradient, information / 4)
    # The squared residual has a gamma quasi-likelihood. Heavy tails raise its dispersion, and so weaken its evidence.
    ratio = (residual**2 + _MIN_VARIANCE) * precision
    total = weights.sum()
    dispersion = max(weights @ ratio**2 * total / (weights @ ratio) ** 2 - 1, _GAUSSIAN_DISPERSION)
    variance_weights = weights / dispersion
    return AmountDerivatives(
        np.array([gradient, variance_weights * (ratio - 1)]),
        np.array([hessian, variance_weights * (ratio + 1) / 2]),
        float(weights @ np.log1p(residual**2)),
    )


def sample_variance_slope(
    slope: float,
    linear: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
    link: AmountLink,
    rng: np.random.Generator,
) -> float:
    """Sample the slope of the log variance on η, from the derivatives in the log variance, each (rows,)."""
    prior_mean, prior_precision = 1.5 * link.curvature, 1 / (0.3 + link.curvature) ** 2
    precision = hessian @ linear**2 + prior_precision
    step = (gradient @ linear + prior_precision * (prior_mean - slope)) / precision + rng.normal() / precision**0.5
    return slope + float(np.clip(step, -_MAX_SLOPE_STEP, _MAX_SLOPE_STEP))
