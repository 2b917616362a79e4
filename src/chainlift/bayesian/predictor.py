"""The fitted default model, which predicts with NumPy alone."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from chainlift.bayesian.basis import BIN_COUNT, compute_codes, compute_float_bins
from chainlift.bayesian.links import AmountLink
from chainlift.bayesian.propensity_index import PropensityIndex
from chainlift.data.encoder import Encoder
from chainlift.errors import require_valid
from chainlift.predictors.base import Predictor, gather_from_table, predict_in_chunks


@dataclass(frozen=True)
class BasisExpansion(Predictor):
    """Linear predictors that are sums of basis functions, each a product of factors tanh(a * x + b * y + c) + d.

    The inputs x and y are entries of `lookup_table`, at the input's offset plus a code: a categorical feature's own
    code, the bin of a numeric feature or of a propensity score, or `BIN_COUNT` for a missing number.

    It predicts a funnel, from the log-odds of each stage given the previous one. With a `link` it predicts the amount
    instead, (rows, arms), from the last stage.
    """

    numeric_count: int  # the numeric features come first
    input_features: np.ndarray  # (inputs,); the propensity scores are numbered after the features
    table_offsets: np.ndarray  # (inputs,)
    lookup_table: np.ndarray
    factor_inputs: np.ndarray  # (2, factors): the indexes of x and y
    factor_parameters: np.ndarray  # (4, factors): a, b, c and d
    function_factors: np.ndarray  # (3, functions): the indexes of each basis function's factors
    coefficients: np.ndarray  # (functions, arms, stages); the last function is the constant 1
    propensity_index: PropensityIndex | None = None
    link: AmountLink | None = None

    @property
    def width(self) -> int:
        """The size of the largest array that evaluating one row allocates."""
        return max(len(self.input_features), self.factor_inputs.size, len(self.coefficients))

    def predict(self, features: np.ndarray) -> np.ndarray:
        return predict_in_chunks(self._predict_chunk, features, max(features.shape[1], self.width))

    def _predict_chunk(self, features: np.ndarray) -> np.ndarray:
        linear = self.evaluate_basis(features).T @ self.coefficients.reshape(len(self.coefficients), -1)
        return self.apply_link(linear.reshape(-1, *self.coefficients.shape[1:]))

    def apply_link(self, linear: np.ndarray) -> np.ndarray:
        """Return the prediction from the linear predictors, (rows, arms, stages)."""
        if self.link:
            return self.link.compute_mean(np.add(linear[:, :, -1], 0, dtype=np.float64))
        return expit(linear, dtype=np.float64).cumprod(axis=2)

    # From here on rows are the last axis, so that indexing inputs, factors and functions copies contiguous memory.

    def compute_inputs(self, codes: np.ndarray) -> np.ndarray:
        """Return (inputs, rows), from the result of `compute_codes`."""
        if self.propensity_index:
            codes = np.concatenate([codes, compute_float_bins(self.propensity_index.compute_scores(codes))])
        return gather_from_table(codes[self.input_features], self.table_offsets[:, None], self.lookup_table)

    def compute_factors(self, inputs: np.ndarray) -> np.ndarray:
        (a, b, c, d), (factors, second_inputs) = self.factor_parameters[:, :, None], inputs[self.factor_inputs]
        factors *= a
        second_inputs *= b
        factors += second_inputs
        factors += c
        np.tanh(factors, out=factors)
        factors += d
        return factors

    def evaluate_basis(self, features: np.ndarray) -> np.ndarray:
        """Return (functions, rows)."""
        factors = self.compute_factors(self.compute_inputs(compute_codes(features, self.numeric_count)))
        functions = factors[self.function_factors[0]]
        for indexes in self.function_factors[1:]:
            functions *= factors[indexes]
        return functions

    def validate(self, encoder: Encoder, arm_count: int, stage_count: int) -> None:
        """Indexes that do not depend on the row are not checked here, since the loader's trial prediction fails."""
        (inputs,), (_, factors) = self.input_features.shape, self.factor_inputs.shape
        functions, arms, stages = self.coefficients.shape
        arrays = self.table_offsets, self.factor_inputs, self.factor_parameters, self.function_factors
        require_valid(
            [array.shape for array in arrays] == [(inputs,), (2, factors), (4, factors), (3, functions)]
            and (self.lookup_table.ndim == 1 and functions and arms <= arm_count and stages <= stage_count)
            and self.numeric_count + len(encoder.cardinalities) == (len(encoder.features) or 1),
            "the shape of the basis expansion",
        )
        code_counts = np.array([BIN_COUNT + 1] * self.numeric_count + [*encoder.cardinalities])
        if index := self.propensity_index:
            index.validate(code_counts)
            code_counts = np.append(code_counts, [BIN_COUNT] * len(index.table))
        limits = len(self.lookup_table) - code_counts[self.input_features]
        is_in_range = (self.table_offsets >= 0) & (self.table_offsets <= limits)
        require_valid(is_in_range.all(), "a table offset of the basis expansion")
        link_parameters = list(vars(self.link).values()) if self.link else []
        for array in (self.lookup_table, self.factor_parameters, self.coefficients, link_parameters):
            require_valid(np.isfinite(array).all(), "a parameter of the basis expansion")
