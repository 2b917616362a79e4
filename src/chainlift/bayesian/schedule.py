"""Running several chains: their length, burn-in and thinning, and stopping once the diagnostics allow it."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller

import numpy as np
from threadpoolctl import threadpool_limits

from chainlift.bayesian.diagnostics import Diagnostics
from chainlift.bayesian.draws import PosteriorDraw, predict_draws
from chainlift.bayesian.links import AmountLink
from chainlift.bayesian.posterior import compute_outcomes
from chainlift.bayesian.sampler import Chain
from chainlift.bayesian.state import Snapshot
from chainlift.bayesian.training_data import TrainingData
from chainlift.parallel.threads import map_in_threads, split_range
from chainlift.progress import track_progress

_SWEEPS_PER_BATCH = 10  # between batches, progress is reported and Ctrl-C takes effect
_DRAWS_PER_CHAIN = 40
_COLD_BURN_IN, _WARM_BURN_IN = 0.3, 0.15  # as fractions of the sweeps
_MAX_ANNEALED_SWEEPS = 30
_MIN_STOPPED_SWEEPS, _SWEEPS_PER_CHECK = 60, 20
# Of the draws. The Monte Carlo error of the mean is then under 3% of the posterior variance.
_MIN_EFFECTIVE_FRACTION = 0.5
_MAX_HIGH_R_HAT_FRACTION = 0.05


@dataclass(frozen=True)
class Schedule:
    chains: int
    sweeps: int
    flexibility: float
    can_stop_early: bool


@dataclass(frozen=True)
class ChainOutput:
    draws: list[list[PosteriorDraw]]  # by chain, after burn-in and thinning
    diagnostics: Diagnostics
    snapshots: tuple[Snapshot, ...]  # each chain's last state
    cluster_variances: np.ndarray  # (arms, stages): of the intercepts, beyond that of the draws


def run_chains(
    load_data: Callable[[np.random.Generator], TrainingData],
    schedule: Schedule,
    probe_features: np.ndarray,
    rng: np.random.Generator,
    starts: tuple[Snapshot, ...] = (),
) -> ChainOutput:
    """Run the chains in threads. Each has its own generator, so the draws do not depend on the number of cores.

    The diagnostics are of the uplift in the last outcome, on `probe_features`. `starts` are one state for each chain.
    """
    annealed_sweeps = 0 if starts else min(schedule.sweeps // 5 + 1, _MAX_ANNEALED_SWEEPS)
    generators = rng.spawn(schedule.chains)

    def start_chain(index: int) -> Chain:
        return Chain(
            load_data, schedule.flexibility, generators[index], annealed_sweeps, starts[index] if starts else None
        )

    def collect_output() -> ChainOutput:
        sweeps = len(chains[0].draws)
        first = (_WARM_BURN_IN if starts else _COLD_BURN_IN) * sweeps
        retained = np.unique(np.linspace(sweeps - 1, first, _DRAWS_PER_CHAIN).astype(int))
        draws = [[chain.draws[sweep] for sweep in retained] for chain in chains]
        diagnostics = _diagnose_draws(draws, probe_features, chains[0].state.data.link, sweeps)
        snapshots = tuple(chain.state.take_snapshot() for chain in chains)
        return ChainOutput(draws, diagnostics, snapshots, chains[0].state.estimate_cluster_variances())

    with threadpool_limits(1, "blas"):
        chains = map_in_threads(start_chain, range(schedule.chains))
        batches = split_range(schedule.sweeps, _SWEEPS_PER_BATCH)
        for batch in track_progress("Fitting", batches, len(batches)):
            map_in_threads(methodcaller("run_sweeps", batch.stop - batch.start), chains)
            is_due = batch.stop >= max(_MIN_STOPPED_SWEEPS, schedule.sweeps / 2) and batch.stop % _SWEEPS_PER_CHECK == 0
            if schedule.can_stop_early and is_due and _has_converged((output := collect_output()).diagnostics):
                return output
        return collect_output()


def _diagnose_draws(
    draws: list[list[PosteriorDraw]], features: np.ndarray, link: AmountLink | None, sweeps: int
) -> Diagnostics:
    linear = np.array([predict_draws(chain_draws, features) for chain_draws in draws])
    outcome = compute_outcomes(linear.transpose(3, 4, 1, 0, 2), link)[:, -1]  # (arms, rows, chains, draws)
    uplift = outcome[1:] - outcome[0] if len(outcome) > 1 else outcome
    return Diagnostics.from_draws(uplift.reshape(-1, *uplift.shape[2:]), sweeps)


def _has_converged(diagnostics: Diagnostics) -> bool:
    effective_fraction = diagnostics.effective_sample_size / (diagnostics.chains * diagnostics.draws)
    return effective_fraction >= _MIN_EFFECTIVE_FRACTION and diagnostics.high_r_hat_fraction <= _MAX_HIGH_R_HAT_FRACTION
