"""One Markov chain: the order of the updates in a sweep, annealing, and the renewal of its subsample."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chainlift.bayesian.backfitting import backfit_component
from chainlift.bayesian.components import list_components
from chainlift.bayesian.draws import PosteriorDraw
from chainlift.bayesian.embeddings import update_embedding
from chainlift.bayesian.priors import Prior, estimate_prior
from chainlift.bayesian.reassignment import reassign_components
from chainlift.bayesian.state import ChainState, Snapshot
from chainlift.bayesian.training_data import TrainingData

_EARLY_SWEEP_COUNT = 10  # the predictors move so far in these that the Hessian is refreshed after each component
# The prior number of basis functions grows with the root of a stage's events, since more of them show finer structure.
_REFERENCE_EVENTS, _GROWTH_RANGE = 1_500, (0.8, 2.5)
_MAX_SMALL_LEVEL_COUNT = 8
_MAX_REPEATS = 3
_OVERHEAD_ROWS = 8_000  # the rows that cost as much as the fixed work in a function's update
_SWEEPS_PER_SUBSAMPLE = 10
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE = 100, 0.02  # of a sweep's increase in loss, in nats; far above a stable one's


class Chain:
    """`load_data` returns the same object at each call, or else a new subsample of the rows.

    A chain with a `start` continues from those parameters. One without anneals its prior for `annealed_sweeps`.
    """

    def __init__(
        self,
        load_data: Callable[[np.random.Generator], TrainingData],
        flexibility: float,
        rng: np.random.Generator,
        annealed_sweeps: int,
        start: Snapshot | None = None,
    ) -> None:
        self._load_data, self._annealed_sweeps = load_data, annealed_sweeps
        self._is_cold, self._rollback_count, data = start is None, 0, load_data(rng)
        components = list_components(len(data.sampling_offsets), len(data.outcomes), bool(data.link))
        factors = flexibility * np.sqrt(data.count_informative_rows() / _REFERENCE_EVENTS).clip(*_GROWTH_RANGE)
        self._components = [replace(item, pseudo_count=item.pseudo_count * factors[item.stage]) for item in components]
        self.state = ChainState(data, self._components, rng, start)
        self.draws: list[PosteriorDraw] = []  # one for each sweep

    def run_sweeps(self, count: int) -> None:
        """The normal approximation to the likelihood fails under near separation, and the chain would diverge.

        So a sweep that increases the loss beyond the tolerance is rolled back, and all later sweeps are damped.
        """
        loss = self.state.compute_loss()
        for sweep in range(len(self.draws), len(self.draws) + count):
            snapshot, rng = self.state.take_snapshot(), self.state.rng
            if sweep and sweep % _SWEEPS_PER_SUBSAMPLE == 0 and (data := self._load_data(rng)) is not self.state.data:
                self.state = ChainState(data, self._components, rng, snapshot)
                loss = self.state.compute_loss()
            state = self.state
            annealing_factor = 1 + 10 * max(1 - sweep / self._annealed_sweeps, 0) if self._annealed_sweeps else 1
            prior = estimate_prior(state.functions, len(state.bins), len(state.outputs), annealing_factor)
            _run_sweep(state, prior, sweep, is_early=self._is_cold and sweep < _EARLY_SWEEP_COUNT)
            # The tolerance grows with each consecutive rollback, so that no chain is stuck permanently.
            tolerance = (_ABSOLUTE_TOLERANCE + _RELATIVE_TOLERANCE * abs(loss)) * (self._rollback_count + 1)
            if (new_loss := state.compute_loss()) - loss <= tolerance:
                loss, self._rollback_count = new_loss, 0
            else:
                state.is_damped, self._rollback_count = True, self._rollback_count + 1
                state.restore_snapshot(snapshot)
            self.draws.append(PosteriorDraw.from_state(state))


def _run_sweep(state: ChainState, prior: Prior, sweep: int, is_early: bool) -> None:
    """Apply every type of update once. The derivatives are exact on entry and on return."""
    repeats = _count_repeats(state, 1 if is_early else _MAX_REPEATS)
    for repeat in range(repeats.max()):
        for component in np.flatnonzero(repeats > repeat).tolist():
            if component and is_early:
                state.refresh_derivatives()
            backfit_component(state, component, prior)
    reassign_components(state, prior)
    for column in state.data.embedded_columns:
        # These updates are costly, and the fewer levels a column has, the more rows determine each.
        period = 3 if column.level_count == 1 else 2 if column.level_count <= _MAX_SMALL_LEVEL_COUNT else 1
        if (sweep + column.index) % period == 0:
            update_embedding(state, column)
    state.refresh_derivatives()
    state.sample_loadings_and_intercepts()
    state.refresh_derivatives()


def _count_repeats(state: ChainState, max_count: int) -> np.ndarray:
    """Return how often to update each component in a sweep.

    The last stages hold most of the Monte Carlo error, and have few rows, so their updates are cheap to repeat.
    """
    counts = []
    for blocks in state.component_blocks:
        row_count, is_late = (
            (blocks["stop"] - blocks["start"]).sum(),
            (blocks["stage"] >= max(len(state.data.outcomes) - 1, 1)).all(),
        )
        repeat_count = round(len(state.data.arm) / (row_count + _OVERHEAD_ROWS)) if is_late else 1
        counts.append(min(max(repeat_count, 1), max_count) if row_count else 0)
    return np.array(counts)
