"""Posterior draws, as a chain produces them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from chainlift.bayesian.basis_kernels import evaluate_functions, make_blocks
from chainlift.bayesian.state import ChainState
from chainlift.bayesian.training_data import ColumnLayout, EmbeddedColumn


@dataclass(frozen=True)
class PosteriorDraw:
    """The linear predictors are `intercepts` plus the sum of each basis function's value times its `coefficients`.

    The stages are the funnel's, and then the amount's mean if there is one.
    """

    layout: ColumnLayout
    functions: np.ndarray  # (functions,)
    coefficients: np.ndarray  # (functions, arms, stages)
    intercepts: np.ndarray  # (arms, stages)
    embeddings: list[np.ndarray]  # per column; 0 for the missing value of a column that had none in training

    @classmethod
    def from_state(cls, state: ChainState) -> Self:
        stages = slice(len(state.data.outcomes) + bool(state.data.link))
        loadings, functions = state.loadings.tensor[:, :, stages], state.functions
        functions = functions[(functions["degree"] > 0) & loadings.any(axis=(1, 2))[functions["component"]]]
        coefficients = functions["coefficient"][:, None, None] * loadings[functions["component"]]
        intercepts = state.intercepts[:, stages] + np.tensordot(state.centering_offsets, loadings, 1)
        embeddings = [embedding.copy() for embedding in state.embeddings]
        return cls(state.data.layout, functions, coefficients.astype(np.float32), intercepts, embeddings)

    def evaluate_basis(self, bins: np.ndarray, embedded_columns: list[EmbeddedColumn]) -> np.ndarray:
        """Return the functions' values, (functions, rows), after writing this draw's embeddings to `bins`."""
        for column in embedded_columns:
            column.write_bins(bins, self.embeddings[column.index])
        return evaluate_functions(bins, self.functions, make_blocks(0, bins.shape[1]))

    def combine_basis(self, values: np.ndarray) -> np.ndarray:
        """Return the linear predictors, (rows, arms, stages), from the result of `evaluate_basis`."""
        return self.intercepts.astype(np.float32) + np.tensordot(values.T, self.coefficients, 1)


def predict_draws(draws: Sequence[PosteriorDraw], features: np.ndarray) -> np.ndarray:
    """Return the linear predictors, (rows, draws, arms, stages)."""
    binned = draws[0].layout.bin_features([features])
    return np.stack([draw.combine_basis(draw.evaluate_basis(*binned)) for draw in draws], axis=1)
