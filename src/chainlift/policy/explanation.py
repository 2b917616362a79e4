"""Each feature's additive contribution to each row's uplift, as an approximate Shapley value.

The features are switched one at a time from a background to the row's own, and each is credited with the change in
uplift, averaged over orders that come in reversed pairs. So the contributions sum to the prediction, and interactions
of two features are split evenly. TreeSHAP does not serve: it explains one booster's log-odds, and uplift is a
difference between products of several boosters' probabilities.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chainlift.bayesian.attribution import ExpansionAttribution
from chainlift.bayesian.predictor import BasisExpansion
from chainlift.parallel.threads import split_range
from chainlift.policy.fitted_model import FittedModel, predict_outcomes
from chainlift.predictors.base import MAX_BATCH_VALUES, Predictor, predict_in_chunks
from chainlift.predictors.composites import ConstantPredictor

_NO_REPLACEMENTS: Mapping[int, Predictor] = {}
_BACKGROUND_ROWS = 256
_ORDER_COUNT = 16  # for a model whose every step needs a prediction; each order starts from a background row of its own


class Explainer:
    """Explains the uplift in `outcomes`, which index the stages and then the value."""

    def __init__(self, fitted: FittedModel, outcomes: Sequence[int]) -> None:
        self._outcomes, self._funnel = list(outcomes), fitted.funnel
        self._value = fitted.value if len(fitted.stages) in outcomes else None
        self._shape = len(fitted.arms) - 1, len(outcomes)
        rng = np.random.default_rng(0)
        background = fitted.profile.synthesize_rows(fitted.encoder, _BACKGROUND_ROWS, rng)
        leaves = [leaf for root in (self._funnel, self._value) if root for leaf in _list_leaves(root)]
        if all(isinstance(leaf, BasisExpansion | ConstantPredictor) for leaf in leaves):
            self._expansions = [leaf for leaf in leaves if isinstance(leaf, BasisExpansion)]
            self._attributions = [ExpansionAttribution(expansion, background) for expansion in self._expansions]
            self._compute_changes = self._switch_linear_terms
        else:
            self._starts = fitted.profile.synthesize_rows(fitted.encoder, _ORDER_COUNT, rng)
            orders = np.array([rng.permutation(background.shape[1]) for _ in range(_ORDER_COUNT // 2)])
            self._orders, self._compute_changes = np.vstack([orders, orders[:, ::-1]]), self._switch_features
        self._feature_count = len(fitted.encoder.features)
        # Centering each feature's contribution on the background makes the base value the background's mean uplift.
        uplift = self._predict_uplift(background)
        self._mean_changes, self._base = self._compute_changes(background, uplift).mean(axis=0), uplift.mean(axis=0)

    def explain(self, features: np.ndarray) -> np.ndarray:
        """Return (rows, arms - 1, outcomes, features + 1) for the encoded `features`, with the base value last."""
        result = np.empty((len(features), *self._shape, self._feature_count + 1))
        changes = self._compute_changes(features, self._predict_uplift(features)) - self._mean_changes
        result[..., :-1], result[..., -1] = changes[..., : self._feature_count], self._base
        return result

    def _predict_uplift(
        self, features: np.ndarray, replacements: Mapping[int, Predictor] = _NO_REPLACEMENTS
    ) -> np.ndarray:
        """Return (rows, arms - 1, outcomes). `replacements` stand in for leaves, by their `id`."""

        def replace_leaves(predictor: Predictor) -> Any:
            return replacements.get(id(predictor)) or predictor.map(replace_leaves)

        funnel, value = self._funnel, self._value
        if replacements:
            funnel, value = replace_leaves(funnel), value and replace_leaves(value)
        columns = predict_outcomes(funnel, value, features).list_columns()
        by_arm = np.array([columns[outcome].T for outcome in self._outcomes], np.float64)
        return (by_arm[:, 1:] - by_arm[:, :1]).T

    def _switch_features(self, features: np.ndarray, uplift: np.ndarray) -> np.ndarray:
        """Return the mean change, (rows, arms - 1, outcomes, features), by predicting each hybrid row."""
        order_count, feature_count = self._orders.shape
        changes, indexes = np.zeros((feature_count, *uplift.shape)), np.arange(order_count)
        for rows in split_range(len(features), MAX_BATCH_VALUES // self._starts.size + 1):
            hybrids = np.repeat(self._starts[:, None], rows.stop - rows.start, axis=1)
            before = self._predict_uplift(self._starts)[:, None]
            for step, columns in enumerate(self._orders.T, 1):
                hybrids[indexes, :, columns] = features[rows].T[columns]
                after = uplift[None, rows]
                if step < feature_count:
                    after = self._predict_uplift(hybrids.reshape(-1, feature_count)).reshape(
                        order_count, *after.shape[1:]
                    )
                for column, change in zip(columns, after - before, strict=True):
                    changes[column, rows] += change / order_count
                before = after
        return np.moveaxis(changes, 0, -1)

    def _switch_linear_terms(self, features: np.ndarray, uplift: np.ndarray) -> np.ndarray:
        """Return the same for basis expansions, by adding each feature's contribution to their linear predictors."""
        used = np.unique(np.concatenate([[0], *(attribution.features for attribution in self._attributions)]))

        def switch_chunk(rows: np.ndarray) -> np.ndarray:
            replacements, step_count = {}, len(used)
            for expansion, attribution in zip(self._expansions, self._attributions, strict=True):
                terms = attribution.compute_contributions(features[rows])[used].swapaxes(0, 1)
                # The state before each step, in both orders. Rows are contiguous, so that NumPy's inner loops are long.
                linear = np.zeros((len(terms), 2, step_count, len(rows)), np.float32)
                np.cumsum(terms[:, :-1], axis=1, out=linear[:, 0, 1:])
                np.cumsum(terms[:, :0:-1], axis=1, out=linear[:, 1, 1:])
                linear += attribution.base.astype(np.float32)[:, None, None, None]
                by_row = linear.reshape(*expansion.coefficients.shape[1:], -1).transpose(2, 0, 1)
                replacements[id(expansion)] = _FixedPredictor(expansion.apply_link(by_row))
            states = self._predict_uplift(np.empty((2 * step_count * len(rows), 0)), replacements)
            states = states.T.reshape(*self._shape[::-1], 2, step_count, len(rows))
            ends = np.broadcast_to(uplift[rows].T[:, :, None, None], (*states.shape[:3], 1, len(rows)))
            steps = np.diff(states, axis=3, append=ends)
            changes = np.zeros((len(rows), *self._shape, features.shape[1]))
            changes[..., used] = (steps[:, :, 0] + steps[:, :, 1, ::-1]).transpose(3, 1, 0, 2) / 2
            return changes

        widths = [
            max(expansion.width, 2 * len(used) * expansion.coefficients[0].size) for expansion in self._expansions
        ]
        return predict_in_chunks(switch_chunk, np.arange(len(features)), max([features.shape[1], *widths]))


@dataclass(frozen=True)
class _FixedPredictor(Predictor):
    predictions: np.ndarray

    def predict(self, features: np.ndarray) -> np.ndarray:
        return self.predictions


def _list_leaves(predictor: Predictor) -> list[Predictor]:
    children: list[Predictor] = []
    predictor.map(children.append)
    return [leaf for child in children for leaf in _list_leaves(child)] or [predictor]
