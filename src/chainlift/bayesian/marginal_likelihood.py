"""Kernels that evaluate every candidate factor along a few projections, and sample one by its marginal likelihood.

A candidate's value is the `parent`, which is the product of the function's other factors, times the new factor. Sums
over rows are named by their terms: g is the gradient, h the Hessian, p the parent and s a sigmoid, so hpp is Σhp².
"""

import numpy as np

from chainlift.bayesian import basis
from chainlift.bayesian.basis import BIN_COUNT, FORM_COUNT, SIGMOID_COUNT
from chainlift.bayesian.jit import approximate_exp, inline_kernel

_ZERO = np.float32(0)
_MAX_COEFFICIENT = 4.0  # in log-odds; the normal approximation to the likelihood is unreliable beyond it


@inline_kernel
def compute_candidate_statistics(
    histograms: np.ndarray, gradient_sum: float, hessian_sum: float, priors: np.ndarray
) -> np.ndarray:
    """Return the gradient and Hessian in each candidate's coefficient, and its prior weight: (3, candidates).

    Candidates are indexed by (projection, form, sigmoid), and the last one is the parent alone. Their values are
    centered, since the intercept is free. `priors` is (projections, bandwidths, forms). The prior of a hard split's
    threshold is proportional to hpp in the bin just below it.
    """
    candidates = np.empty((3, len(histograms) * FORM_COUNT * SIGMOID_COUNT + 1))
    gps, hps, hpps = np.empty(SIGMOID_COUNT), np.empty(SIGMOID_COUNT), np.empty(SIGMOID_COUNT)
    hppss, threshold_prior, newton_step = np.empty(SIGMOID_COUNT), np.empty(SIGMOID_COUNT), gradient_sum / hessian_sum
    for projection in range(len(histograms)):
        bin_gp, bin_hp, bin_hpp = histograms[projection, 0], histograms[projection, 1], histograms[projection, 2]
        gp = hp = hpp = 0.0
        for i in range(BIN_COUNT):
            gp, hp, hpp = gp + bin_gp[i], hp + bin_hp[i], hpp + bin_hpp[i]
        hard_gps, hard_hps, hard_hpps = gp, hp, hpp
        for i in range(BIN_COUNT):  # sigmoid i is a hard split: -1 up to bin i, and 1 above it
            hard_gps -= 2 * bin_gp[i]
            hard_hps -= 2 * bin_hp[i]
            hard_hpps -= 2 * bin_hpp[i]
            gps[i], hps[i], hpps[i], hppss[i] = hard_gps, hard_hps, hard_hpps, hpp
            threshold_prior[i] = bin_hpp[i] / (hpp + 1e-9) * (hard_hpps > -0.9998 * hpp)
        for sigmoid in range(BIN_COUNT, SIGMOID_COUNT):
            soft_gps, soft_hps, soft_hpps, soft_hppss, s = _ZERO, _ZERO, _ZERO, _ZERO, basis.SIGMOID_TABLE[sigmoid]
            for i in range(BIN_COUNT):
                soft_gps += bin_gp[i] * s[i]
                soft_hps += bin_hp[i] * s[i]
                soft_hpps += bin_hpp[i] * s[i]
                soft_hppss += bin_hpp[i] * s[i] * s[i]
            gps[sigmoid], hps[sigmoid], hpps[sigmoid], hppss[sigmoid] = soft_gps, soft_hps, soft_hpps, soft_hppss
            threshold_prior[sigmoid] = basis.THRESHOLD_PRIOR[sigmoid]
        for form in range(FORM_COUNT):
            offset, slope = basis.FORM_OFFSET[form], basis.FORM_SLOPE[form]
            start = (projection * FORM_COUNT + form) * SIGMOID_COUNT
            gradient, hessian, prior = candidates[0][start:], candidates[1][start:], candidates[2][start:]
            for sigmoid in range(SIGMOID_COUNT):
                first_moment = offset * hp + slope * hps[sigmoid]
                second_moment = offset * offset * hpp + slope * (2 * offset * hpps[sigmoid] + slope * hppss[sigmoid])
                gradient[sigmoid] = offset * gp + slope * gps[sigmoid] - first_moment * newton_step
                hessian[sigmoid] = max(second_moment - first_moment * first_moment / hessian_sum, 0.0)
            for sigmoid in range(SIGMOID_COUNT):
                prior[sigmoid] = threshold_prior[sigmoid] * priors[projection, basis.BANDWIDTH_INDEX[sigmoid], form]
        candidates[0, -1], candidates[1, -1] = gp - hp * newton_step, max(hpp - hp * hp / hessian_sum, 0.0)
        candidates[2, -1] = 0.0
    return candidates


@inline_kernel
def sample_candidate(candidates: np.ndarray, variance: float, null_weight: float, uniform: float) -> int:
    """Sample an index into `candidates`, (3, candidates), by prior times marginal likelihood, or -1 by `null_weight`.

    With the coefficient's prior N(0, v = `variance`) integrated out, the marginal likelihood for gradient g and Hessian
    h is exp(v g² / (2 (1 + v h))) / sqrt(1 + v h). `uniform` is a draw from [0, 1).
    """
    gradient, hessian, prior = candidates[0], candidates[1], candidates[2]
    exponent, posterior = np.empty(len(prior), np.float32), np.empty(len(prior), np.float32)
    for index in range(len(prior)):
        g, shrinkage = gradient[index], np.float32(1) / np.float32(1 + hessian[index] * variance)
        exponent[index] = np.float32(0.5 * variance * g * g * (prior[index] > 0)) * shrinkage
        posterior[index] = np.float32(prior[index]) * np.sqrt(shrinkage)
    max_exponent, total = _ZERO, 0.0
    for index in range(len(prior)):
        max_exponent = max(max_exponent, exponent[index])
    for index in range(len(prior)):
        posterior[index] *= approximate_exp(exponent[index] - max_exponent)
        total += posterior[index]
    remainder = uniform * (total + null_weight * np.exp(-max_exponent))
    for index in range(len(prior) if remainder < total else 0):
        remainder -= posterior[index]
        if remainder < 0:
            return index
    return -1


@inline_kernel
def sample_coefficient(gradient: float, hessian: float, variance: float, rng: np.random.Generator) -> float:
    """Sample from the normal conditional posterior under the prior N(0, `variance`), and clip."""
    precision = hessian + 1 / variance
    coefficient = gradient / precision + rng.standard_normal() / np.sqrt(precision)
    return min(max(coefficient, -_MAX_COEFFICIENT), _MAX_COEFFICIENT)
