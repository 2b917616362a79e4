"""Each feature's additive contribution to the linear predictors of a basis expansion.

A basis function is a product of up to three factors, so their Shapley values against the factors' background means
have a closed form. An oblique factor's share is split between its two inputs, by their Shapley values too.
"""

from itertools import pairwise

import numpy as np

from chainlift.bayesian.basis import compute_codes
from chainlift.bayesian.predictor import BasisExpansion

_SCORE_REGULARIZATION = 0.1  # keeps the features' shares of a propensity score bounded where their terms cancel


class ExpansionAttribution:
    """The linear predictors are `base`, (arms * stages,), plus the contributions of the features in `features`."""

    def __init__(self, expansion: BasisExpansion, background: np.ndarray) -> None:
        self._expansion, codes = expansion, compute_codes(background, expansion.numeric_count)
        inputs, slots = expansion.compute_inputs(codes), expansion.function_factors
        coefficients = expansion.coefficients.reshape(slots.shape[1], -1)
        self._input_means = inputs.mean(axis=1, keepdims=True)
        self._factor_means = expansion.compute_factors(inputs).mean(axis=1, keepdims=True)
        self.base = self._factor_means[slots, 0].prod(axis=0).astype(np.float64) @ coefficients
        self._oblique = np.flatnonzero(expansion.factor_parameters[1])

        # A term is one input of one factor of one function. Those of one feature or score are consecutive.
        side, slot, function = np.nonzero(expansion.factor_parameters[:2, slots])
        factor = slots[slot, function]
        sources = expansion.input_features[expansion.factor_inputs[side, factor]]
        order = np.argsort(sources, kind="stable")
        self._weight_rows = (slot * slots.shape[1] + function)[order]
        self._share_rows = np.where(side, len(self._factor_means) + np.searchsorted(self._oblique, factor), factor)[
            order
        ]
        self._sources, starts = np.unique(sources[order], return_index=True)
        self._spans = [slice(start, stop) for start, stop in pairwise([*starts, len(order)])]
        self._coefficients = coefficients[function[order]].T.copy()
        self._feature_count, self.features = len(codes), self._sources
        if index := expansion.propensity_index:
            terms = np.array(index.list_terms(codes))
            variances = terms.var(axis=2, keepdims=True) + 1e-12
            self._term_means = terms.mean(axis=2, keepdims=True)
            self._term_fractions = variances / variances.sum(axis=1, keepdims=True)
            self.features = np.arange(len(codes))

    def compute_contributions(self, features: np.ndarray) -> np.ndarray:
        """Return (features, arms * stages, rows)."""
        expansion, codes = self._expansion, compute_codes(features, self._expansion.numeric_count)
        inputs = expansion.compute_inputs(codes)
        factors = expansion.compute_factors(inputs)
        values, means = factors[expansion.function_factors], self._factor_means[expansion.function_factors]
        weights = np.empty_like(values)
        for slot, (first, second) in enumerate([(1, 2), (0, 2), (0, 1)]):
            np.multiply(values[first], values[second] / 3 + means[second] / 6, out=weights[slot])
            weights[slot] += means[first] * (values[second] / 6 + means[second] / 3)
        factors -= self._factor_means
        second_shares = self._compute_second_shares(inputs, factors[self._oblique])
        factors[self._oblique] -= second_shares
        terms = weights.reshape(-1, len(features))[self._weight_rows]
        terms *= np.concatenate([factors, second_shares])[self._share_rows]

        index = expansion.propensity_index
        source_count = self._feature_count + (len(index.table) if index else 0)
        contributions = np.zeros((source_count, len(self.base), len(features)), np.float32)
        for source, span in zip(self._sources, self._spans, strict=True):
            contributions[source] = self._coefficients[:, span] @ terms[span]
        by_feature, by_score = np.split(contributions, [self._feature_count])
        if index:
            differences = np.array(index.list_terms(codes)) - self._term_means
            totals = differences.sum(axis=1, keepdims=True)
            shares = differences * totals + _SCORE_REGULARIZATION * self._term_fractions
            by_feature += np.einsum("sfr,skr->fkr", shares / (totals**2 + _SCORE_REGULARIZATION), by_score)
        return by_feature

    def _compute_second_shares(self, inputs: np.ndarray, differences: np.ndarray) -> np.ndarray:
        """Return the second input's part of the `differences` of the oblique factors from their means."""
        a, b, c, d = self._expansion.factor_parameters[:, self._oblique, None]
        indexes = self._expansion.factor_inputs[:, self._oblique]
        (x, y), (x_mean, y_mean) = inputs[indexes], self._input_means[indexes]
        x_only, y_only = np.tanh(a * x + (b * y_mean + c)), np.tanh(b * y + (a * x_mean + c))
        # A factor at its inputs' means differs from its own mean by a constant, which they share by their weights.
        constant = np.tanh(a * x_mean + b * y_mean + c) + d - self._factor_means[self._oblique]
        return (differences + y_only - x_only) / 2 + constant * (b**2 / (a**2 + b**2) - 0.5)
