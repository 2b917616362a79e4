"""Significance tests and simultaneous intervals, with the Bonferroni correction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from chainlift.stats.estimates import Estimate, WeightedSample

_DEGREES_OF_FREEDOM = np.geomspace(1e7, 1, 200)
_QUANTILES = stdtrit(_DEGREES_OF_FREEDOM, 0.975)


@dataclass(frozen=True)
class PairedDifference:
    """The best candidate's mean score minus another's, with a paired interval."""

    estimate: Estimate
    is_significant: bool


def widen_interval(estimate: Estimate, comparisons: int) -> Estimate:
    """Widen a 95% interval to cover all `comparisons` at once (Bonferroni).

    Each bound is extended along the t distribution that its own distance from the value implies.
    """
    if comparisons <= 1:
        return estimate

    def widen_bound(bound: float) -> float:
        quantile = abs(bound - estimate.value) / estimate.error if estimate.error > 0 else 0.0
        degrees = np.interp(quantile, _QUANTILES, _DEGREES_OF_FREEDOM)
        factor = float(stdtrit(degrees, 1 - 0.025 / comparisons) / stdtrit(degrees, 0.975))
        return estimate.value + factor * (bound - estimate.value)

    return replace(estimate, low=widen_bound(estimate.low), high=widen_bound(estimate.high))


def is_significant(difference: Estimate, comparisons: int, tolerance: float = 1e-12) -> bool:
    """Return whether `difference` is significantly positive, corrected for the number of `comparisons`."""
    return bool(widen_interval(difference, comparisons).low > tolerance)


def rank_candidates(
    scores: Mapping[str, np.ndarray], sample: WeightedSample, factor: float = 1.0
) -> dict[str, PairedDifference]:
    """Sort candidates by decreasing mean score. The same rows select the best, so the correction counts every pair."""
    order = sorted(scores, key=lambda name: -float(sample.average(scores[name])))
    differences = {name: sample.mean(scores[order[0]] - scores[name]) for name in order}
    pairs = max(math.comb(len(order), 2), 1)
    return {name: PairedDifference(mean * factor, is_significant(mean, pairs)) for name, mean in differences.items()}
