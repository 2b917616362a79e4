"""Weighted means with 95% confidence intervals. Every interval in chainlift comes from `WeightedSample.estimate`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import stdtrit

Rows = np.ndarray | slice
LinearizedStatistic = tuple[float, np.ndarray]  # a value, and its influence function at each row

_MAX_NORMAL_KURTOSIS = 4  # up to which the interval has n - 1 degrees of freedom


def index_from_mask(mask: np.ndarray) -> Rows:
    """Return the indices of `mask`, or a slice if it selects all rows, so that indexing gives a view and not a copy."""
    return slice(None) if mask.all() else np.flatnonzero(mask)


@dataclass(frozen=True)
class Estimate:
    """A point estimate, its standard error and its 95% interval. The last three are NaN if they cannot be estimated."""

    value: float
    error: float
    low: float
    high: float

    def __mul__(self, factor: float) -> "Estimate":
        low, high = sorted((self.low * factor, self.high * factor))
        return Estimate(self.value * factor, self.error * abs(factor), low, high)

    def __str__(self) -> str:
        value, low, high = (f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.4g}" for x in (self.value, self.low, self.high))
        return f"{value} (95% interval {low} to {high})"


UNKNOWN = Estimate(np.nan, np.nan, np.nan, np.nan)


@dataclass(frozen=True)
class WeightedSample:
    """Relative row weights, and optional cluster codes (0, 1, ...). Rows in one cluster are not independent."""

    weight: np.ndarray
    cluster: np.ndarray | None = None

    def __getitem__(self, rows: Rows) -> "WeightedSample":
        return WeightedSample(self.weight[rows], None if self.cluster is None else self.cluster[rows])

    def restrict(self, mask: np.ndarray) -> "WeightedSample":
        """Return the same rows, with zero weight outside `mask`."""
        return self if mask.all() else WeightedSample(self.weight * mask, self.cluster)

    @cached_property
    def normalized_weight(self) -> np.ndarray:
        return self.weight / (self.weight.sum() or np.nan)

    @cached_property
    def unit_count(self) -> int:
        """The number of independent units with nonzero weight."""
        return int(np.count_nonzero(self.sum_by_cluster(self.weight)))

    def sum_by_cluster(self, values: np.ndarray) -> np.ndarray:
        return values if self.cluster is None else np.bincount(self.cluster, values)

    def average(self, values: np.ndarray) -> np.ndarray:
        return self.normalized_weight @ values

    def mean(self, values: np.ndarray) -> Estimate:
        """Return the weighted average with its interval."""
        mean = float(self.average(values))
        return self.estimate(mean, values - mean)

    def ratio(self, numerator: np.ndarray, denominator: np.ndarray) -> Estimate:
        """Estimate the ratio of two means, by the delta method."""
        if (scale := float(self.normalized_weight @ denominator)) == 0:
            return UNKNOWN
        ratio = float(self.normalized_weight @ numerator) / scale
        return self.estimate(ratio, (numerator - ratio * denominator) / scale)

    def ratio_scores(self, numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
        """Return the ratio of two means plus its influence function; NaN unless the denominator's mean is positive."""
        if not (scale := self.normalized_weight @ denominator) > 0:
            return np.full(len(numerator), np.nan)
        ratio = self.normalized_weight @ numerator / scale
        return ratio + (numerator - ratio * denominator) / scale

    def estimate(self, value: float, influence: np.ndarray) -> Estimate:
        """Add a cluster-robust interval to a statistic whose first-order error is the weighted mean of `influence`."""
        if (count := self.unit_count) < 2:
            return Estimate(value, np.nan, np.nan, np.nan)
        squares = self.sum_by_cluster(self.normalized_weight * influence) ** 2
        variance = float(squares.sum())
        error = float(np.sqrt(variance * count / (count - 1)))
        # Satterthwaite's approximation: the variance is itself uncertain where a few units dominate it.
        squares /= variance or 1
        degrees_of_freedom = min(count - 1, 2 / max(float(squares @ squares) - _MAX_NORMAL_KURTOSIS / count, 1e-12))
        half_width = error * float(stdtrit(degrees_of_freedom, 0.975))
        return Estimate(value, error, value - half_width, value + half_width)
