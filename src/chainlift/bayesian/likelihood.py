"""Kernels for the weighted Bernoulli log-likelihood and its second-order Taylor approximation.

A component's output is the sum of its basis functions at each row. `outputs` are (components, rows) float32, and
`loadings`, (components, arms, stages), map them to log-odds. Arguments for one component lack the first axis.
"""

from typing import Any, NamedTuple

import numpy as np

from chainlift.bayesian.basis_kernels import MAX_BLOCK_ROWS
from chainlift.bayesian.jit import approximate_exp, inline_kernel, kernel

_ZERO, _ONE = np.float32(0), np.float32(1)


class Derivatives(NamedTuple):
    """Derivatives of the log-likelihood with respect to each row's log-odds."""

    gradient: np.ndarray  # (stages, rows) float32
    hessian: np.ndarray  # (stages, rows) float32; negated, so nonnegative, as everywhere in this package
    blocks: np.ndarray  # cover the rows at risk at each stage


@inline_kernel
def _compute_log_odds(
    buffer: np.ndarray, outputs: np.ndarray, loadings: np.ndarray, block: Any, intercept: float
) -> np.ndarray:
    """Return `intercept` plus the sum of `outputs` times `loadings` on the rows of `block`, as a view of `buffer`."""
    log_odds = buffer[: block.stop - block.start]
    for row in range(len(log_odds)):
        log_odds[row] = intercept
    for component in range(len(outputs)):
        loading, output = np.float32(loadings[component, block.arm, block.stage]), outputs[component][block.start :]
        for row in range(len(log_odds) if loading else 0):
            log_odds[row] += loading * output[row]
    return log_odds


@inline_kernel
def _slice_block(derivatives: Derivatives, block: Any) -> tuple[np.ndarray, np.ndarray]:
    rows = slice(block.start, block.stop)
    return derivatives.gradient[block.stage][rows], derivatives.hessian[block.stage][rows]


@kernel
def compute_derivatives(
    derivatives: Derivatives,  # overwritten
    outputs: np.ndarray,
    loadings: np.ndarray,
    intercepts: np.ndarray,  # (arms, stages)
    outcomes: np.ndarray,  # (stages, rows)
    weights: np.ndarray,  # (stages, rows)
) -> None:
    buffer = np.empty(MAX_BLOCK_ROWS, np.float32)
    for block in derivatives.blocks:
        log_odds = _compute_log_odds(buffer, outputs, loadings, block, intercepts[block.arm, block.stage])
        gradient, hessian = _slice_block(derivatives, block)
        outcome, weight = outcomes[block.stage][block.start :], weights[block.stage][block.start :]
        for row in range(len(log_odds)):
            mean = _ONE / (_ONE + approximate_exp(-log_odds[row]))
            gradient[row], hessian[row] = weight[row] * (outcome[row] - mean), weight[row] * mean * (_ONE - mean)


@kernel
def write_linear_predictors(
    out: np.ndarray, outputs: np.ndarray, loadings: np.ndarray, intercepts: np.ndarray, blocks: np.ndarray
) -> None:
    """Overwrite `out`, (stages, rows), within `blocks`."""
    for block in blocks:
        _compute_log_odds(out[block.stage][block.start :], outputs, loadings, block, intercepts[block.arm, block.stage])


@kernel
def update_gradient(derivatives: Derivatives, output_change: np.ndarray, loadings: np.ndarray) -> None:
    """Update the gradient to first order after a change in one component's output."""
    for block in derivatives.blocks:
        gradient, hessian = _slice_block(derivatives, block)
        loading, change = np.float32(loadings[block.arm, block.stage]), output_change[block.start :]
        for row in range(len(gradient) if loading else 0):
            gradient[row] -= hessian[row] * loading * change[row]


@kernel
def compute_component_derivatives(derivatives: Derivatives, loadings: np.ndarray, row_count: int) -> np.ndarray:
    """Return the gradient and Hessian with respect to one component's output, summed over stages: (2, rows)."""
    totals = np.zeros((2, row_count), np.float32)
    for block in derivatives.blocks:
        loading = np.float32(loadings[block.arm, block.stage])
        gradient, hessian = _slice_block(derivatives, block)
        total_gradient, total_hessian = totals[0][block.start :], totals[1][block.start :]
        for row in range(len(gradient) if loading else 0):
            total_gradient[row] += loading * gradient[row]
            total_hessian[row] += loading * loading * hessian[row]
    return totals


@kernel
def approximate_log_ratios(derivatives: Derivatives, changes: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Return the second-order change in each row's log-likelihood that `changes` in the outputs would cause."""
    ratios, buffer = np.zeros(changes.shape[1], np.float32), np.empty(MAX_BLOCK_ROWS, np.float32)
    for block in derivatives.blocks:
        change, ratio = _compute_log_odds(buffer, changes, loadings, block, 0.0), ratios[block.start :]
        gradient, hessian = _slice_block(derivatives, block)
        for row in range(len(change)):
            ratio[row] += change[row] * (gradient[row] - np.float32(0.5) * hessian[row] * change[row])
    return ratios


@inline_kernel
def compute_sufficient_statistics(derivatives: Derivatives, values: np.ndarray, arms: int, stages: int) -> np.ndarray:
    """Return the sums of g, gv, h, hv and hv², (arms, stages, 5), for gradient g, Hessian h and `values` v, (rows,)."""
    statistics = np.zeros((arms, stages, 5))
    for block in derivatives.blocks:
        (gradient, hessian), value = _slice_block(derivatives, block), values[block.start :]
        g, gv, h, hv, hvv = _ZERO, _ZERO, _ZERO, _ZERO, _ZERO
        for row in range(len(gradient)):
            g, gv = g + gradient[row], gv + gradient[row] * value[row]
            h, hv, hvv = h + hessian[row], hv + hessian[row] * value[row], hvv + hessian[row] * value[row] * value[row]
        for index, total in enumerate((g, gv, h, hv, hvv)):
            statistics[block.arm, block.stage, index] += total
    return statistics


@kernel
def compute_loading_derivatives(derivatives: Derivatives, outputs: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the Hessian, and below it the gradient, in the loadings and the intercept of each arm and stage.

    The shape is (arms, stages, components + 2, components + 1). `mask`, (components + 1, arms, stages), selects the
    parameters to differentiate by.
    """
    size, ones = len(outputs) + 1, np.ones(MAX_BLOCK_ROWS, np.float32)
    totals = np.zeros((mask.shape[1], mask.shape[2], size + 1, size))
    for block in derivatives.blocks:
        gradient, hessian = _slice_block(derivatives, block)
        for i in range(size + 1):
            if i < size and not mask[i, block.arm, block.stage]:
                continue
            first, weight = outputs[i][block.start :] if i < len(outputs) else ones, hessian if i < size else gradient
            for j in range(min(i + 1, size)):
                if mask[j, block.arm, block.stage]:
                    second, total = outputs[j][block.start :] if j < len(outputs) else ones, _ZERO
                    for row in range(len(weight)):
                        total += weight[row] * first[row] * second[row]
                    totals[block.arm, block.stage, i, j] += total
                    if j < i < size:
                        totals[block.arm, block.stage, j, i] += total
    return totals
