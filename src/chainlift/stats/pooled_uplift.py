"""Evaluating predicted uplift in one outcome, pooled over all treated arms."""

import numpy as np

from chainlift.stats.estimates import WeightedSample
from chainlift.stats.ranking import Ranking


class Contrasts:
    """One treated-minus-control contrast for each row and each arm in its `support`. A row is one unit in intervals.

    `scores`, the AIPW scores of one outcome, and the methods' `predicted` have shape (rows, arms).
    """

    def __init__(self, scores: np.ndarray, support: np.ndarray, sample: WeightedSample, folds: np.ndarray) -> None:
        row, column = np.nonzero(support[:, 1:] & (sample.weight > 0)[:, None])
        self._row, self._arm = row, column + 1
        self._stratum = np.unique(folds[row] * support.shape[1] + column, return_inverse=True)[1]  # by fold and arm
        self.effect = self._compute_uplift(scores)
        self.sample = WeightedSample(sample.weight[row], row if sample.cluster is None else sample.cluster[row])

    def compute_losses(self, predicted: np.ndarray) -> np.ndarray:
        """Return the doubly robust loss, whose mean estimates the uplift's squared error minus a constant effect's.

        Both sides are centered on each arm's mean, since calibration sets that mean whatever the model predicts.
        """
        uplift = self._center(self._compute_uplift(predicted))
        return uplift * (uplift - 2 * self._center(self.effect))

    def build_ranking(self, predicted: np.ndarray) -> Ranking:
        """Return the ranking by predicted uplift, whose metrics are averaged over the arms."""
        return Ranking(self._compute_uplift(predicted), self.effect, self.sample, self._stratum)

    def _center(self, values: np.ndarray) -> np.ndarray:
        weight, stratum = self.sample.weight, self._stratum
        return values - (np.bincount(stratum, weight * values) / np.bincount(stratum, weight))[stratum]

    def _compute_uplift(self, by_arm: np.ndarray) -> np.ndarray:
        return by_arm[self._row, self._arm].astype(np.float64) - by_arm[self._row, 0]
