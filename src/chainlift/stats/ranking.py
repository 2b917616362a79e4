"""Uplift ranking metrics with confidence intervals: the gain curve, Qini and AUTOC.

Rows are laid out on [0, 1] by decreasing score, with widths proportional to their weights, and tied rows take their
mean effect. Every metric is an exact integral of that step function, so none depends on the row order. Intervals come
from influence functions, which include the sampling variance of the ranks as well as of the effects.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
from scipy.special import entr

from chainlift.errors import DataError
from chainlift.stats.estimates import UNKNOWN, Estimate, LinearizedStatistic, WeightedSample, index_from_mask


class _FoldRanking:
    """The rows that one model scored, sorted once into blocks of equal score. Weights are positive."""

    def __init__(self, score: np.ndarray, effect: np.ndarray, sample: WeightedSample) -> None:
        self.effect, self._cluster = effect, sample.cluster
        order = np.argsort(score)[::-1]
        sorted_score = score[order]
        self.block = np.zeros(len(score), dtype=np.intp)
        self.block[order[1:]] = np.cumsum(sorted_score[1:] != sorted_score[:-1])
        block_weight = np.bincount(self.block, sample.weight)
        self.means = np.bincount(self.block, sample.weight * effect) / block_weight
        cumulative_weight = np.cumulative_sum(block_weight, include_initial=True)
        self.edges, self.widths = cumulative_weight / cumulative_weight[-1], block_weight / cumulative_weight[-1]

    @cached_property
    def gains(self) -> np.ndarray:
        """The gain curve at each block edge; it is linear between them."""
        return np.cumulative_sum(self.widths * self.means, include_initial=True)

    def compute_gain(self, fraction: float) -> LinearizedStatistic:
        # Moving the threshold exchanges marginal rows. One row's effect is mostly noise, so average over a window.
        bandwidth = 0.5 * len(self.block) ** (-1 / 3)
        low, high = max(fraction - bandwidth, 0.0), min(fraction + bandwidth, 1.0)
        low_gain, gain, high_gain = np.interp([low, fraction, high], self.edges, self.gains)
        slope = (high_gain - low_gain) / (high - low)
        return float(gain), self.compute_membership(fraction) * (self.effect - slope) + (fraction * slope - gain)

    def compute_membership(self, fraction: float) -> np.ndarray:
        last_block = min(int(np.searchsorted(self.edges, fraction, side="right")) - 1, len(self.means) - 1)
        membership = (self.block < last_block).astype(np.float64)
        membership[self.block == last_block] = np.interp(fraction, self.edges[last_block : last_block + 2], [0.0, 1.0])
        return membership

    def compute_qini(self) -> LinearizedStatistic:
        edge_weights = 0.5 - self.edges[1:]
        return self._integrate(edge_weights[:-1], edge_weights + self.widths / 2)

    def compute_autoc(self) -> LinearizedStatistic:
        edge_weights, block_weights = -np.log(self.edges[1:]) - 1, np.diff(entr(self.edges)) / self.widths
        value, influence = self._integrate(edge_weights[:-1], block_weights)
        # The derivative weights a block's own noise by the rank weight at its far edge. Near the top that is well below
        # the block's mean rank weight, which is what removing a whole unit loses. Correct it toward the jackknife.
        correction = (block_weights - edge_weights) * (self.means - self.gains[-1]) / self._count_units()
        return value, influence + correction[self.block]

    def _count_units(self) -> np.ndarray:
        """Return the number of independent units in each block."""
        if self._cluster is None:
            return np.bincount(self.block)
        pairs = np.sort(self._cluster.astype(np.int64) * len(self.means) + self.block)  # np.unique is far slower
        return np.bincount(pairs[np.diff(pairs, prepend=-1) > 0] % len(self.means))

    def _integrate(self, edge_weights: np.ndarray, block_weights: np.ndarray) -> LinearizedStatistic:
        """Integrate the effect times a rank weight function, given at the inner edges and as a mean over each block."""
        value = float((self.widths * block_weights) @ self.means)
        # Increasing a row's weight changes its block's mean, and shifts every later edge.
        jumps = (self.means[:-1] - self.means[1:]) * edge_weights
        shift = np.cumulative_sum(jumps[::-1], include_initial=True)[::-1] - jumps @ self.edges[1:-1]
        return value, block_weights[self.block] * self.effect + (shift - block_weights * self.means)[self.block]


class RankingMetrics(ABC):
    """The metrics of one ranking, or of the difference between two, in the outcome's units."""

    sample: WeightedSample

    @abstractmethod
    def _pool_folds(self, statistic: Callable[[_FoldRanking], LinearizedStatistic]) -> LinearizedStatistic: ...

    def curve(self, fractions: Iterable[float]) -> list[Estimate]:
        """Return the gain from treating each top fraction, per row of the population. At 1 it is the average effect."""
        return [self._estimate_gain(fraction) for fraction in fractions]

    def uplift_at(self, k: float) -> Estimate:
        """Return the mean effect within the top fraction `k`."""
        if not 0 < k <= 1:
            raise DataError(f"k must be a fraction above 0 and at most 1, but is {k}. For the top 30%, pass 0.3.")
        return self._estimate_gain(k) * (1 / k)

    @cached_property
    def qini(self) -> Estimate:
        """The area between the gain curve and the diagonal: the mean gain over random targeting."""
        return self.sample.estimate(*self._pool_folds(_FoldRanking.compute_qini))

    @cached_property
    def autoc(self) -> Estimate:
        """The area under the targeting operator characteristic: the RATE that weights the top ranks most."""
        return self.sample.estimate(*self._pool_folds(_FoldRanking.compute_autoc))

    def _estimate_gain(self, fraction: float) -> Estimate:
        if not 0 <= fraction <= 1:
            raise DataError(f"shares must be fractions from 0 to 1, but one is {fraction}. For 30%, pass 0.3.")
        return self.sample.estimate(*self._pool_folds(lambda fold: fold.compute_gain(fraction)))


class Ranking(RankingMetrics):
    """Rows by decreasing `score`, evaluated on `effect`: each row's AIPW score for an arm minus that for control.

    Rows are ranked only within their fold (0, 1, ...), since scores from different models are not comparable.
    Subtract another ranking of the same rows for paired differences.
    """

    def __init__(
        self, score: np.ndarray, effect: np.ndarray, sample: WeightedSample, folds: np.ndarray | None = None
    ) -> None:
        self.effect, self.sample = effect, sample
        masks = [True] if folds is None else [folds == fold for fold in range(folds.max(initial=0) + 1)]
        self._folds = [
            (rows, float(sample.normalized_weight[rows].sum()), _FoldRanking(score[rows], effect[rows], sample[rows]))
            for rows in map(index_from_mask, filter(np.any, (mask & (sample.weight > 0) for mask in masks)))
        ]

    @cached_property
    def average_effect(self) -> Estimate:
        return self.sample.mean(self.effect)

    @cached_property
    def relative_qini(self) -> Estimate:
        """`qini` over the absolute average effect; NaN where that effect's interval contains 0."""
        if not (self.average_effect.low > 0 or self.average_effect.high < 0):
            return UNKNOWN
        area, influence = self._pool_folds(_FoldRanking.compute_qini)
        return self.sample.ratio(area + influence, np.sign(self.average_effect.value) * self.effect)

    def top(self, fraction: float) -> np.ndarray:
        """Return each row's membership of the top `fraction`: 1 or 0, or fractional for rows tied at the threshold."""
        membership = np.zeros(len(self.effect))
        for rows, _, fold in self._folds:
            membership[rows] = fold.compute_membership(fraction)
        return membership

    def __sub__(self, other: "Ranking") -> RankingMetrics:
        return _RankingDifference(self, other)

    def _pool_folds(self, statistic: Callable[[_FoldRanking], LinearizedStatistic]) -> LinearizedStatistic:
        total, scores = 0.0, np.zeros(len(self.effect))
        for rows, fold_weight, fold in self._folds:
            value, influence = statistic(fold)
            total += value * fold_weight
            scores[rows] = value + influence
        return total, scores - total


class _RankingDifference(RankingMetrics):
    def __init__(self, first: Ranking, second: Ranking) -> None:
        self.sample, self._rankings = first.sample, (first, second)
        has_same_clusters = np.array_equal(np.asarray(first.sample.cluster), np.asarray(second.sample.cluster))
        if not (has_same_clusters and np.array_equal(first.sample.weight, second.sample.weight)):
            raise DataError("Only rankings of the same rows, with the same weights and groups, can be subtracted.")

    def _pool_folds(self, statistic: Callable[[_FoldRanking], LinearizedStatistic]) -> LinearizedStatistic:
        first, second = (ranking._pool_folds(statistic) for ranking in self._rankings)
        return first[0] - second[0], first[1] - second[1]
