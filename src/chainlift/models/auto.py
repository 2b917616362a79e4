"""The default estimator."""

from dataclasses import replace
from typing import ClassVar

from chainlift.bayesian.posterior import FitResult
from chainlift.data.dataset import Dataset
from chainlift.models.base import FunnelModel
from chainlift.models.settings import Count, PriorMultiplier, RowLimit, check_settings
from chainlift.parallel.context import ExecutionContext
from chainlift.predictors.base import Predictor


class Auto(FunnelModel):
    """A Bayesian sum of soft interaction terms that arms and stages share, related to BART and Bayesian causal forests.

    The number of basis functions, their bandwidths and the degree of sharing are learned. For example,
    `Auto(control="none").fit(X, y, treatment=arm).predict(X)` returns uplift, (rows, arms - 1), from `X`,
    (rows, features), and `y`, (rows, stages).

    Attributes:
        sweeps: The length of each Markov chain. Time is proportional to it, and error falls slowly. None chooses it
            from the number of rows, and stops early if the chains have converged. A fold's fit runs a fraction of it.
        chains: The number of chains, which run in parallel.
        flexibility: Multiplies the prior mean of the number of basis functions.
        max_rows: Larger data is subsampled, keeping rare outcomes.
    """

    search_space: ClassVar = {"sweeps": (75, 150, 300), "chains": (2, 4), "flexibility": (0.25, 0.5, 1.0, 2.0, 4.0)}
    has_warm_start: ClassVar = True

    sweeps: Count | None = None
    chains: Count = 2
    flexibility: PriorMultiplier = 1.0
    max_rows: RowLimit = 400_000

    def learn(self, dataset: Dataset, seed: int, context: ExecutionContext) -> Predictor:
        return self.learn_outcomes(replace(dataset, value=None), seed, context).funnel

    def learn_outcomes(
        self,
        dataset: Dataset,
        seed: int,
        context: ExecutionContext,
        previous: FitResult | None = None,
        is_final: bool = True,
    ) -> FitResult:
        from chainlift.bayesian.fitting import SamplerSettings, fit_posterior  # imports Numba, which only fitting needs

        check_settings(self)
        settings = SamplerSettings(self.sweeps, self.chains, self.flexibility, self.max_rows)
        return fit_posterior(dataset, settings, seed, previous, is_final)
