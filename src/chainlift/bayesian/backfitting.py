"""Bayesian backfitting of one component, with birth, death, grow, prune and change moves on its basis functions."""

import numpy as np

from chainlift.bayesian import priors
from chainlift.bayesian.basis import FORM, FORM_COUNT, MAX_DEGREE, PROJECTION_SIZE, SIGMOID, SIGMOID_COUNT
from chainlift.bayesian.basis_kernels import evaluate_function, make_workspace, multiply_by_factor
from chainlift.bayesian.histograms import build_histograms, count_shards
from chainlift.bayesian.jit import claim_threads, inline_kernel, kernel
from chainlift.bayesian.likelihood import compute_component_derivatives, update_gradient
from chainlift.bayesian.marginal_likelihood import (
    compute_candidate_statistics,
    sample_candidate,
    sample_coefficient,
)
from chainlift.bayesian.priors import DEGREE_PRIOR, Prior, sample_categorical
from chainlift.bayesian.proposals import propose_projections
from chainlift.bayesian.state import ChainState

_BIRTHS_PER_SWEEP = 4
_GROW_PROBABILITY = 0.25  # of proposing an additional factor, rather than a change of one
_CHANGE_PROBABILITY = np.where(np.arange(MAX_DEGREE + 1) < MAX_DEGREE, 1 - _GROW_PROBABILITY, 1)  # by degree
_COMPLEXITY_PENALTY = 1.3  # the prior mean of a component's function count is its pseudo-count / (this - 1)


def backfit_component(state: ChainState, component: int, prior: Prior) -> None:
    """Update the basis functions of `component`, as a weighted regression on the summed gradient and Hessian."""
    pseudo_count, active = state.pseudo_counts[component], state.find_active_slots(component)
    birth_count = _BIRTHS_PER_SWEEP if pseudo_count > 0.8 or len(active) > 1 else 1
    slots = np.concatenate([active, state.allocate_slots(birth_count, component)])
    loadings, blocks = state.loadings.tensor[component], state.component_blocks[component]
    row_count = blocks["stop"][-1]  # the rows at risk at a late stage come first
    derivatives = compute_component_derivatives(state.derivatives, loadings, row_count)
    output_change, offset_change = _backfit_functions(
        state.functions,
        slots,
        len(active),
        pseudo_count,
        state.bins,
        derivatives,
        blocks,
        prior,
        state.rng,
        claim_threads(count_shards(len(blocks))),
    )
    state.outputs[component, :row_count] += output_change
    state.centering_offsets[component] += offset_change
    update_gradient(state.derivatives, output_change, loadings)


@kernel
def _backfit_functions(
    functions: np.ndarray,
    slots: np.ndarray,  # indexes into `functions`: `active_count` existing ones, then a free slot per birth proposal
    active_count: int,
    pseudo_count: float,
    bins: np.ndarray,  # (columns, rows)
    derivatives: np.ndarray,  # (2, rows): the gradient and Hessian in the component's output
    blocks: np.ndarray,
    prior: Prior,
    rng: np.random.Generator,
    thread_count: int | None,
) -> tuple[np.ndarray, float]:
    """For each slot, remove its function from the fit, then sample a last factor, no last factor or no function.

    Return the change in the component's output, (rows,), and in its centering offset.
    """
    birth_count, offset_change = len(slots) - active_count, 0.0
    products, output_change = make_workspace(derivatives.shape[1]), np.zeros(derivatives.shape[1], np.float32)
    gradient_sum, hessian_sum = 0.0, 1e-9  # both are invariant under centered changes
    for row in range(derivatives.shape[1]):
        gradient_sum, hessian_sum = gradient_sum + derivatives[0, row], hessian_sum + derivatives[1, row]
    for slot in slots:
        function = functions[slot]
        factors, is_active = function.factors, function.degree > 0
        is_grow = is_active and function.degree < MAX_DEGREE and rng.random() < _GROW_PROBABILITY
        is_change = is_active and not is_grow
        if is_change:  # swap a random factor to the end, to be dropped
            dropped, last = factors[int(rng.random() * function.degree)], factors[function.degree - 1]
            for entry in range(len(dropped)):
                dropped[entry], last[entry] = last[entry], dropped[entry]
        elif not is_active:  # birth: all factors but the last come from the prior
            function.degree = sample_categorical(DEGREE_PRIOR, rng) - 1
            function.scale = sample_categorical(prior.scales[function.component], rng)
            for index in range(function.degree):
                priors.sample_factor(factors[index], prior, bins, rng)
        values = evaluate_function(products, bins, function, blocks)
        if is_active:
            offset_change += _add_centered_values(values, -function.coefficient, derivatives, output_change, blocks)
            active_count -= 1
        function.degree -= is_change
        degree, variance = function.degree, priors.COEFFICIENT_VARIANCES[function.scale]

        projections, shape_priors = propose_projections(factors[degree], is_change, prior, rng)
        histograms = build_histograms(bins, projections, products[degree], derivatives, blocks, thread_count)
        candidates = compute_candidate_statistics(histograms, gradient_sum, hessian_sum, shape_priors)
        # The weights of pruning and of death include the proposal ratios of grow to prune, and of birth to death.
        prior_ratio = is_active * DEGREE_PRIOR[degree] / DEGREE_PRIOR[degree + 1]
        candidates[2, -1] = prior_ratio * _GROW_PROBABILITY / _CHANGE_PROBABILITY[degree + 1]
        death_weight = (not is_grow) * birth_count * _COMPLEXITY_PENALTY / _CHANGE_PROBABILITY[degree + 1]
        candidate = sample_candidate(candidates, variance, death_weight / (active_count + pseudo_count), rng.random())
        if candidate < 0:
            function.degree = 0
            continue
        projection, factor = candidate // (FORM_COUNT * SIGMOID_COUNT), factors[degree]
        if projection < len(projections):
            for entry in range(PROJECTION_SIZE):
                factor[entry] = projections[projection, entry]
            factor[FORM], factor[SIGMOID] = candidate // SIGMOID_COUNT % FORM_COUNT, candidate % SIGMOID_COUNT
            function.degree += 1
            multiply_by_factor(products[degree + 1], products[degree], bins, factor, blocks)
        function.coefficient = sample_coefficient(candidates[0, candidate], candidates[1, candidate], variance, rng)
        values = products[function.degree]
        offset_change += _add_centered_values(values, function.coefficient, derivatives, output_change, blocks)
        active_count += 1
    return output_change, offset_change


@inline_kernel
def _add_centered_values(
    values: np.ndarray, coefficient: float, derivatives: np.ndarray, output: np.ndarray, blocks: np.ndarray
) -> float:
    """Add `coefficient` times the centered `values` to `output`, update the gradient, and return the offset added."""
    weighted_sum, hessian_sum = np.float32(0), np.float32(1e-9)
    for block in blocks:
        value, hessian = values[block.start : block.stop], derivatives[1][block.start :]
        for row in range(len(value)):
            weighted_sum, hessian_sum = weighted_sum + hessian[row] * value[row], hessian_sum + hessian[row]
    mean, multiplier = weighted_sum / hessian_sum, np.float32(coefficient)
    for block in blocks:
        rows = slice(block.start, block.stop)
        value, gradient, hessian, total = values[rows], derivatives[0][rows], derivatives[1][rows], output[rows]
        for row in range(len(value)):
            change = multiplier * (value[row] - mean)
            gradient[row] -= hessian[row] * change
            total[row] += change
    return float(-coefficient * mean)
