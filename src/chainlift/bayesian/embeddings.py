"""The Metropolis-Hastings update of the scalar embeddings of category levels and of missing values."""

import numpy as np

from chainlift.bayesian.basis import COLUMN, SECOND_COLUMN, compute_bins, list_factors
from chainlift.bayesian.basis_kernels import accumulate_functions
from chainlift.bayesian.likelihood import Derivatives, approximate_log_ratios, update_gradient
from chainlift.bayesian.state import ChainState
from chainlift.bayesian.training_data import EmbeddedColumn

_STEP_SIZES = np.array([0.05, 0.15, 0.4, 1.0])  # a frequent level accepts only small steps, and a rare one needs large

_PROPOSAL_COUNT = 2


def update_embedding(state: ChainState, column: EmbeddedColumn) -> None:
    """Propose a value for every level at once, and accept or reject each on the likelihood of its own rows.

    The proposal is preconditioned Crank-Nicolson, which leaves the standard normal prior invariant.
    """
    factors, function_index = list_factors(state.functions)
    uses_column = (factors[:, [COLUMN, SECOND_COLUMN]] == column.index).any(axis=1)
    if not len(functions := state.functions[np.unique(function_index[uses_column])]):
        return
    components = np.unique(functions["component"])
    bins, derivatives, loadings = state.bins, state.derivatives, state.loadings.tensor[components]
    component_blocks = [state.component_blocks[component] for component in components]
    is_subset = len(column.row_indexes) < bins.shape[1]
    rows = column.row_indexes if is_subset else slice(None)
    if is_subset:
        bins, gradient, hessian = (array.take(column.row_indexes, axis=1) for array in (bins, *derivatives[:2]))
        derivatives = Derivatives(gradient, hessian, _restrict_blocks(derivatives.blocks, column.row_indexes))
        component_blocks = [_restrict_blocks(blocks, column.row_indexes) for blocks in component_blocks]
    groups = [functions[functions["component"] == component] for component in components]

    def compute_outputs() -> np.ndarray:
        outputs = np.zeros((len(components), bins.shape[1]), np.float32)
        for output, group, blocks in zip(outputs, groups, component_blocks, strict=True):
            accumulate_functions(output, bins, group, blocks)
        return outputs

    current_outputs, embedding = compute_outputs(), state.embeddings[column.index]
    for _ in range(1 if is_subset else _PROPOSAL_COUNT):
        step_size = _STEP_SIZES[state.rng.integers(len(_STEP_SIZES), size=column.level_count)]
        proposal = embedding * np.sqrt(1 - step_size**2) + step_size * state.rng.normal(size=column.level_count)
        bins[column.index] = compute_bins(proposal).take(column.codes)
        changes = compute_outputs()
        changes -= current_outputs
        log_ratios = approximate_log_ratios(derivatives, changes, loadings)
        is_accepted = np.bincount(column.codes, log_ratios, len(proposal)) > -state.rng.exponential(size=len(proposal))
        embedding[is_accepted] = proposal[is_accepted]
        changes *= is_accepted.astype(np.float32).take(column.codes)
        current_outputs += changes
        for component, change, component_loadings in zip(components, changes, loadings, strict=True):
            state.outputs[component, rows] += change
            update_gradient(derivatives, change, component_loadings)
    if is_subset:
        state.derivatives.gradient[:, rows] = derivatives.gradient
    column.write_bins(state.bins, embedding)


def _restrict_blocks(blocks: np.ndarray, row_indexes: np.ndarray) -> np.ndarray:
    """Return `blocks` with their bounds as indexes into the sorted `row_indexes`."""
    blocks = blocks.copy()
    blocks["start"], blocks["stop"] = np.searchsorted(row_indexes, [blocks["start"], blocks["stop"]])
    return blocks
