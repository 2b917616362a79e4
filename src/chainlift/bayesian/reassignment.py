"""The Gibbs update that reassigns basis functions among the prognostic and treatment components."""

from typing import Any

import numpy as np

from chainlift.bayesian.basis_kernels import evaluate_function, make_workspace
from chainlift.bayesian.jit import inline_kernel, kernel
from chainlift.bayesian.likelihood import Derivatives, compute_sufficient_statistics, update_gradient
from chainlift.bayesian.marginal_likelihood import sample_candidate, sample_coefficient
from chainlift.bayesian.priors import COEFFICIENT_VARIANCES, Prior
from chainlift.bayesian.state import ChainState


def reassign_components(state: ChainState, prior: Prior) -> None:
    """Resample the component, scale and coefficient of a random half of the basis functions."""
    active = np.flatnonzero(state.functions["degree"])
    counts = np.bincount(state.functions["component"][active], minlength=len(state.outputs)) + state.pseudo_counts
    slots, blocks = active[state.rng.random(len(active)) < 0.5], state.component_blocks[0]
    components = state.outputs, state.centering_offsets, state.loadings.tensor
    _reassign_functions(
        state.functions, slots, counts, components, state.bins, state.derivatives, blocks, prior, state.rng
    )


@kernel
def _reassign_functions(
    functions: np.ndarray,
    slots: np.ndarray,  # indexes into `functions`
    counts: np.ndarray,  # (components,): function counts plus pseudo-counts
    components: tuple[np.ndarray, np.ndarray, np.ndarray],
    bins: np.ndarray,  # (columns, rows)
    derivatives: Derivatives,
    blocks: np.ndarray,  # cover every row once
    prior: Prior,
    rng: np.random.Generator,
) -> None:
    outputs, centering_offsets, loadings = components  # shaped as in `ChainState`
    products, change = make_workspace(bins.shape[1]), np.empty(bins.shape[1], np.float32)
    candidates = np.empty((3, len(loadings) * len(COEFFICIENT_VARIANCES)))
    for slot in slots:
        function = functions[slot]
        counts[function.component] -= 1
        values = evaluate_function(products, bins, function, blocks)
        statistics = compute_sufficient_statistics(derivatives, values, loadings.shape[1], loadings.shape[2])
        means, gradients, hessians = _compute_target_statistics(function, statistics, loadings)
        for index in range(candidates.shape[1]):  # coefficients are in units of their prior standard deviation
            target, scale = divmod(index, len(COEFFICIENT_VARIANCES))
            candidates[0, index] = gradients[target] * np.sqrt(COEFFICIENT_VARIANCES[scale])
            candidates[1, index] = hessians[target] * COEFFICIENT_VARIANCES[scale]
            candidates[2, index] = prior.scales[target, scale] * counts[target]
        target, scale = divmod(max(sample_candidate(candidates, 1.0, 0.0, rng.random()), 0), len(COEFFICIENT_VARIANCES))
        coefficient = sample_coefficient(gradients[target], hessians[target], COEFFICIENT_VARIANCES[scale], rng)
        for is_origin in range(1 + (target != function.component)):
            component = function.component if is_origin else target
            difference = coefficient * (component == target) - function.coefficient * (component == function.component)
            multiplier, mean, output = np.float32(difference), np.float32(means[component]), outputs[component]
            for row in range(len(values)):
                change[row] = multiplier * (values[row] - mean)
                output[row] += change[row]
            update_gradient(derivatives, change, loadings[component])
            centering_offsets[component] -= difference * means[component]
        function.component, function.scale, function.coefficient = target, scale, coefficient
        counts[target] += 1


@inline_kernel
def _compute_target_statistics(function: Any, statistics: np.ndarray, loadings: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return, per target component, the mean of `function` and the gradient and Hessian in its coefficient there.

    The gradient is that of the fit without `function`. Sums are named as in `compute_sufficient_statistics`, and the
    `cross_` sums are weighted by the loadings of both the candidate and the current component.
    """
    means, gradients, hessians = np.empty(len(loadings)), np.empty(len(loadings)), np.empty(len(loadings))
    current = function.component
    for step in range(len(loadings)):
        component = (current + step) % len(loadings)  # the current one comes first, since the others need its mean
        g = gv = hv = hvv = cross_h = cross_hv = cross_hvv = 0.0
        h = 1e-9
        for arm in range(len(statistics)):
            for stage in range(statistics.shape[1]):
                loading, sums = loadings[component, arm, stage], statistics[arm, stage]
                square, cross = loading * loading, loading * loadings[current, arm, stage]
                g, gv = g + loading * sums[0], gv + loading * sums[1]
                h, hv = h + square * sums[2], hv + square * sums[3]
                cross_h, cross_hv = cross_h + cross * sums[2], cross_hv + cross * sums[3]
                hvv, cross_hvv = hvv + square * sums[4], cross_hvv + cross * sums[4]
        means[component] = mean = hv / h
        covariance = cross_hvv - (mean + means[current]) * cross_hv + mean * means[current] * cross_h
        gradients[component] = gv - mean * g + function.coefficient * covariance
        hessians[component] = max(hvv - mean * hv, 0.0)
    return means, gradients, hessians
