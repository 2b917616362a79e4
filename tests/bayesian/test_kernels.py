"""The Numba kernels against NumPy reference implementations."""

from types import SimpleNamespace

import numba
import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm

from chainlift.bayesian import basis, likelihood
from chainlift.bayesian.basis import FORM_COUNT, SIGMOID_COUNT
from chainlift.bayesian.basis_kernels import BLOCK, accumulate_functions, make_blocks
from chainlift.bayesian.histograms import build_histograms
from chainlift.bayesian.jit import approximate_exp, kernel
from chainlift.bayesian.marginal_likelihood import (
    compute_candidate_statistics,
    sample_candidate,
)
from chainlift.bayesian.reassignment import _compute_target_statistics

PROJECTIONS = [(1, 1, 64, 0), (0, 2, 55, -33)]
ARM = np.repeat([0, 1, 0], [50, 30, 20])
# A record array, so that interpreted kernels can read its fields as attributes.
BLOCKS = np.rec.array([(0, 0, 0, 50), (0, 1, 0, 50), (1, 0, 50, 80), (1, 1, 50, 80), (0, 0, 80, 100)], BLOCK)
AT_RISK = np.array([np.ones(100), np.arange(100) < 80], np.float32)


def evaluate_factor(bins, column, second_column, weight, second_weight, form, sigmoid):
    projected = ((bins[column] - 128.0) * weight + (bins[second_column] - 128.0) * second_weight) / 64
    centers = basis.BIN_CENTERS[np.floor(projected + 128.5).clip(0, 255).astype(int)]
    values = np.tanh(basis.INVERSE_BANDWIDTH[sigmoid] * (centers - basis.THRESHOLD[sigmoid]))
    return basis.FORM_OFFSET[form] + basis.FORM_SLOPE[form] * values


@pytest.fixture
def inputs():
    """The derivatives of 100 rows, and the outputs and loadings of three components."""
    rng = np.random.default_rng(0)
    gradient, hessian = (rng.random((2, 2, 100), np.float32) - np.float32([[[0.5]], [[0]]])) * AT_RISK
    derivatives = likelihood.Derivatives(gradient, hessian, BLOCKS)
    return derivatives, rng.standard_normal((3, 100), np.float32), rng.normal(size=(3, 2, 2))


@pytest.mark.parametrize("seed", range(5))
def test_basis_function_is_the_product_of_its_factors(seed):
    rng = np.random.default_rng(seed)
    bins, total = rng.integers(256, size=(3, 2_500), dtype=np.uint8), np.ones(2_500, np.float32)
    factors = [(*PROJECTIONS[i % 2], rng.integers(FORM_COUNT), rng.integers(200, SIGMOID_COUNT)) for i in range(3)]
    functions = np.array([(0, 0, 0.5, 3, factors)], basis.BASIS_FUNCTION)
    accumulate_functions(total, bins, functions, make_blocks(100, 2_500))
    expected = np.prod([evaluate_factor(bins, *factor) for factor in factors], axis=0) * (np.arange(2_500) >= 100)
    np.testing.assert_allclose(total, 1 + 0.5 * expected, atol=3e-4)


def test_candidate_statistics_are_the_centered_gradient_and_hessian():
    rng = np.random.default_rng(0)
    bins = rng.integers(90, 170, size=(3, 1_400), dtype=np.uint8)
    parent, gradient, hessian = rng.random((3, 1_400), np.float32) - np.float32([[0.3], [0.5], [0]])
    derivatives, priors = np.array([gradient, hessian]), np.ones((2, basis.BANDWIDTH_COUNT, FORM_COUNT))
    blocks = np.concatenate([make_blocks(start, start + 20) for start in range(0, 1_400, 20)])  # three shards
    histograms = numba.njit(build_histograms)(bins, np.array(PROJECTIONS), parent, derivatives, blocks, None)
    scores = compute_candidate_statistics(histograms.astype(float), gradient.sum(), hessian.sum(), priors)
    factors = [(*projection, *shape) for projection in PROJECTIONS for shape in np.ndindex(FORM_COUNT, SIGMOID_COUNT)]
    values = np.array([*(parent * evaluate_factor(bins, *factor) for factor in factors), parent])
    values -= np.average(values, axis=1, weights=hessian)[:, None]
    is_scored = np.append(scores[2, :-1] > 0, True)
    assert is_scored.sum() > 2 * FORM_COUNT * 150
    expected = [values[is_scored] @ gradient, values[is_scored] ** 2 @ hessian]
    np.testing.assert_allclose(scores[:2, is_scored], expected, atol=1e-3)


def test_candidates_are_sampled_by_prior_times_marginal_likelihood():
    gradient, hessian, prior = scores = np.array([[4.0, -9, 0, 50], [10, 30, 5, 1], [1, 0.5, 2, 0]])
    coefficients = np.linspace(-6, 6, 4001)[:, None]
    integrand = np.exp(gradient * coefficients - hessian * coefficients**2 / 2) * norm.pdf(coefficients, scale=0.4**0.5)
    expected = np.append(0.7, prior * np.trapezoid(integrand, coefficients, axis=0))
    samples = [sample_candidate(scores, 0.4, 0.7, uniform) + 1 for uniform in (np.arange(2000) + 0.5) / 2000]
    np.testing.assert_allclose(np.bincount(samples, minlength=5) / 2000, expected / expected.sum(), atol=2e-3)


def test_approximate_exp_is_accurate():
    grid = np.linspace(-30, 30, 121, dtype=np.float32)
    np.testing.assert_allclose([approximate_exp(x) for x in grid], np.exp(grid), rtol=2e-5)


def test_likelihood_kernels_match_logistic_regression(inputs):
    derivatives, outputs, loadings = inputs
    gradient, hessian, _ = derivatives
    log_odds, outcomes = np.einsum("kr,krs->sr", outputs, loadings[:, ARM]), np.float32(gradient > 0)
    expected = log_odds * (gradient - hessian * log_odds / 2)
    log_ratios = likelihood.approximate_log_ratios(derivatives, outputs, loadings)
    np.testing.assert_allclose(log_ratios, expected.sum(axis=0), atol=1e-4)
    likelihood.compute_derivatives(derivatives, outputs, loadings, np.full((2, 2), -3.0), outcomes, AT_RISK)
    mean = expit(log_odds - 3)
    np.testing.assert_allclose([gradient, hessian], AT_RISK * [outcomes - mean, mean * (1 - mean)], atol=1e-5)


def test_loading_derivatives_sum_over_the_rows_of_each_arm(inputs):
    derivatives, outputs, _ = inputs
    actual = likelihood.compute_loading_derivatives(derivatives, outputs, np.ones((4, 2, 2), bool))
    for arm, stage in np.ndindex(2, 2):
        design = np.vstack([outputs, AT_RISK[0]]) * (arm == ARM)
        expected = np.vstack([design * derivatives.hessian[stage] @ design.T, design @ derivatives.gradient[stage]])
        np.testing.assert_allclose(actual[arm, stage], expected, atol=1e-4)


def test_components_are_scored_with_the_function_removed_from_the_fit(inputs):
    derivatives, (values, *_), loadings = inputs
    (gradient, hessian, _), row_loadings = derivatives, loadings[:, ARM].mT
    weights = row_loadings**2 * hessian
    mean = (weights * values).sum(axis=(1, 2)) / weights.sum(axis=(1, 2))
    design = row_loadings * (values - mean[:, None, None])
    partial_gradient = gradient + 0.7 * hessian * design[1]
    expected = mean, (design * partial_gradient).sum(axis=(1, 2)), (design**2 * hessian).sum(axis=(1, 2))
    statistics = likelihood.compute_sufficient_statistics(derivatives, values, 2, 2)
    actual = _compute_target_statistics(SimpleNamespace(component=1, coefficient=0.7), statistics, loadings)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_kernels_compile_without_a_writable_cache_directory(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    assert kernel(lambda x: x + 1)(1) == 2
