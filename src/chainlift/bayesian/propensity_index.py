"""Additive scores of the propensity, which the sampler reads as extra columns, as a Bayesian causal forest does.

Where many features each steer the assignment a little, a sparse prior drops them, and credits their effect on the
outcome to the arm. With the score as a column, one basis function adjusts for them all.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from chainlift.bayesian.basis import BIN_CENTERS
from chainlift.causal.balance import build_basis
from chainlift.data.dataset import Dataset
from chainlift.errors import require_valid
from chainlift.predictors.base import gather_from_table

_MAX_SCORES = 3
_MAX_ROWS, _MAX_VALUES = 50_000, 3_000_000
_MIN_DEVIATION = 0.1  # of the log-odds of an arm; below it, assignment is practically random
_L2_PENALTY = 10  # applied through the weights, because scikit-learn 1.10 renamed the parameter
_RESOLUTION = 2**-10  # sums of its multiples are exact, so that every runtime puts a score in the same bin


@dataclass(frozen=True)
class PropensityIndex:
    """Each score is the sum over the features of one entry of `table`: at the feature's offset plus its code."""

    offsets: np.ndarray  # (features,)
    table: np.ndarray  # (scores, codes of all features)

    @classmethod
    def fit(cls, dataset: Dataset, rng: np.random.Generator) -> Self | None:
        """Take the principal components of a logistic regression's log-odds. Return None for a randomized trial."""
        by_arm = np.zeros(dataset.arm_count)
        by_arm[dataset.arm] = dataset.propensity
        if np.allclose(by_arm[dataset.arm], dataset.propensity):
            return None
        dataset = dataset[rng.permutation(len(dataset))[: min(_MAX_ROWS, _MAX_VALUES // dataset.store.shape[1])]]
        if len(np.unique(dataset.arm)) < 2:
            return None
        from sklearn.linear_model import LogisticRegression  # slow to load, and seldom needed

        # Row `code` of the grid holds that code of every feature, so that one basis serves the fit and the table.
        numeric_count, levels = dataset.numeric_count, np.array(dataset.cardinalities)
        grid = np.empty((len(BIN_CENTERS) + 1, dataset.store.shape[1]), np.float32)
        grid[:, :numeric_count] = np.append(BIN_CENTERS, np.nan)[:, None]
        grid[:, numeric_count:] = np.arange(len(grid))[:, None]
        basis, feature_indexes = build_basis(np.vstack([grid, dataset.load_features()]), dataset.cardinalities)
        grid_basis, basis = basis[: len(grid)], basis[len(grid) :]
        regression = LogisticRegression(max_iter=100, tol=1e-3)
        regression.fit(basis, dataset.arm, sample_weight=dataset.weight / dataset.weight.mean() / _L2_PENALTY)
        mean = basis.mean(axis=0)
        log_odds = basis @ regression.coef_.T - mean @ regression.coef_.T
        _, singular_values, directions = np.linalg.svd(log_odds / len(basis) ** 0.5, full_matrices=False)
        count = min(_MAX_SCORES, (singular_values > max(_MIN_DEVIATION, singular_values[0] / 4)).sum())
        if not count:
            return None
        # A warm start needs the same sign in every fit.
        directions *= np.where(directions @ np.arange(1, len(regression.coef_) + 1) < 0, -1, 1)[:, None]
        coefficients = directions[:count] @ regression.coef_ / singular_values[:count, None]
        tables = []
        for feature, code_count in enumerate([len(grid)] * numeric_count + levels.tolist()):
            columns, codes = feature_indexes == feature, np.arange(code_count)
            rows = np.where(codes < len(grid), codes, 0)
            tables.append(coefficients[:, columns] @ (grid_basis[rows][:, columns] - mean[columns]).T)
        offsets = np.cumsum([0, *(table.shape[1] for table in tables[:-1])])
        return cls(offsets, ((np.hstack(tables) / _RESOLUTION).round() * _RESOLUTION).astype(np.float32))

    def list_terms(self, codes: np.ndarray) -> list[np.ndarray]:
        """Return the terms of each score, (features, rows), from `codes`, (features, rows)."""
        return [gather_from_table(codes, self.offsets[:, None], table) for table in self.table]

    def compute_scores(self, codes: np.ndarray) -> np.ndarray:
        """Return (scores, rows), each with mean 0 and unit variance on the training rows."""
        ones = np.ones((len(codes), 1), np.float32)
        return np.concatenate([(terms.T @ ones).T for terms in self.list_terms(codes)])

    def validate(self, code_counts: np.ndarray) -> None:
        """Raise ValueError unless `table` has an entry for each of the `code_counts` codes of each feature."""
        require_valid(
            np.array_equal(self.offsets, code_counts.cumsum() - code_counts)
            and self.table.shape in [(count + 1, code_counts.sum()) for count in range(_MAX_SCORES)]
            and np.isfinite(self.table).all(),
            "the propensity index",
        )
