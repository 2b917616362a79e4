"""Convergence diagnostics of Markov chains: split R-hat and effective sample size."""

from dataclasses import dataclass
from typing import Self

import numpy as np

_MIN_DRAWS = 4  # per chain, so that each half has a variance
_HIGH_R_HAT = 1.1


@dataclass(frozen=True)
class Diagnostics:
    """Summaries over the predictions for a sample of rows. They are NaN if the chains have too few draws."""

    r_hat: float  # the median
    high_r_hat_fraction: float  # of the predictions, above 1.1
    effective_sample_size: float  # the median, over all chains
    chains: int
    draws: int  # per chain
    sweeps: int  # per chain, with burn-in

    @classmethod
    def from_draws(cls, draws: np.ndarray, sweeps: int) -> Self:
        """`draws` is (predictions, chains, draws)."""
        _, chain_count, draw_count = draws.shape
        if draw_count < _MIN_DRAWS:
            return cls(np.nan, np.nan, np.nan, chain_count, draw_count, sweeps)
        r_hat, sample_size = compute_convergence(draws)
        summaries = np.median(r_hat), np.mean(r_hat > _HIGH_R_HAT), np.median(sample_size)
        return cls(float(summaries[0]), float(summaries[1]), float(summaries[2]), chain_count, draw_count, sweeps)


def compute_convergence(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the split R-hat and the effective sample size of each of `draws`, (predictions, chains, draws).

    The formulas are those of Gelman et al., Bayesian Data Analysis, 3rd edition, sections 11.4 and 11.5. The effective
    sample size is capped at the number of draws.
    """
    length = draws.shape[2] // 2
    halves = draws[:, :, -2 * length :].reshape(len(draws), -1, length).astype(np.float64)
    within = halves.var(axis=2, ddof=1).mean(axis=1) + 1e-30
    pooled = within * (length - 1) / length + halves.mean(axis=2).var(axis=1, ddof=1)
    variograms = [np.square(halves[..., lag:] - halves[..., : length - lag]).mean(axis=(1, 2)) for lag in range(length)]
    correlations = 1 - np.array(variograms)[: length // 2 * 2] / (2 * pooled)
    pair_sums = correlations[::2] + correlations[1::2]
    correlation_time = 2 * (pair_sums * np.logical_and.accumulate(pair_sums > 0)).sum(axis=0) - 1
    return np.sqrt(pooled / within), halves[0].size / correlation_time.clip(1)
