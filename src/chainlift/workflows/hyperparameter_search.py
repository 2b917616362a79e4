"""The Optuna search: trials that can be pruned, timed out and resumed."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from time import monotonic
from typing import Any, Self

import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from chainlift.errors import DataError, describe_failure
from chainlift.parallel.context import LOCAL_CONTEXT, ExecutionContext
from chainlift.progress import logger
from chainlift.workflows.cross_validation import FOLD_COUNT

STEP_COUNT = FOLD_COUNT - 1  # the last fold is the test fold
Space = Mapping[str, Sequence[Any]]
# Maps settings to `STEP_COUNT` estimates, of which the last is final.
Objective = Callable[[dict[str, Any]], Iterator[float]]


@dataclass(frozen=True)
class Search:
    study: optuna.Study
    space: Space
    seed: int

    @classmethod
    def open(cls, path: Path | None, space: Space, maximise: bool, seed: int, identity: dict[str, Any]) -> Self:
        """Start a search, or resume the one at `path` if it has the same `identity`."""
        identity = json.loads(json.dumps({**identity, "search space": space, "seed": seed}, default=str))
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            study = optuna.create_study(
                storage=JournalStorage(JournalFileBackend(str(path))) if path else None,
                study_name="chainlift",
                direction="maximize" if maximise else "minimize",
                pruner=optuna.pruners.MedianPruner(n_startup_trials=3),
                load_if_exists=True,
            )
        except (ValueError, KeyError, TypeError) as error:
            cause = describe_failure(error)
            raise DataError(f"{path} is damaged, or is not a search log ({cause}). Use another directory.") from error
        finally:
            optuna.logging.set_verbosity(verbosity)
        if not (stored := study.user_attrs.get("facts")):
            study.set_user_attr("facts", identity)
        elif differing := [name for name in identity if identity[name] != stored.get(name)]:
            raise DataError(
                f"The search in {path} differs from this one in its {' and '.join(differing)}, so their trials are not "
                "comparable. Repeat its command to resume it, or use another directory."
            )
        return cls(study, space, seed)

    @property
    def finished_trials(self) -> list[FrozenTrial]:
        """The trials that were not interrupted. The first has the default settings."""
        trials = self.study.get_trials(deepcopy=False)
        return [trial for trial in trials if trial.state.is_finished() and "outcome" in trial.user_attrs]

    def get_settings(self, trial: FrozenTrial | optuna.Trial) -> dict[str, Any]:
        return {name: self.space[name][index] for name, index in trial.params.items()}

    def run(self, objective: Objective, count: int, timeout: float, context: ExecutionContext = LOCAL_CONTEXT) -> None:
        """Run until `count` trials have finished, or for `timeout` seconds. The defaults always run to completion.

        A cluster runs one trial for each core at once, each to completion.
        """
        deadline, executor = monotonic() + timeout, context.executor
        while not (finished := self.finished_trials) or (len(finished) < count and monotonic() < deadline):
            stop = min(len(finished) + executor.cpu_count, count) if executor and finished else len(finished) + 1
            batch = [self._create_trial(number, count) for number in range(len(finished), stop)]
            results = _map_objective(objective, list(map(self.get_settings, batch)), context)
            for trial, values in zip(batch, results, strict=True):
                if duplicate := next((other for other in self.finished_trials if other.params == trial.params), None):
                    value = duplicate.value if duplicate.state == TrialState.COMPLETE else None
                    self._end_trial(trial, duplicate.state, "repeat", value)
                    continue
                try:
                    self._run_trial(trial, values, deadline if finished and len(batch) == 1 else np.inf)
                except Exception as error:  # only a failure of the default settings ends the search
                    if not finished:
                        raise
                    logger.warning("The trial failed: %s", describe_failure(error))
                    self._end_trial(trial, TrialState.FAIL, "failed")

    def _create_trial(self, number: int, count: int) -> optuna.Trial:
        # Each trial has its own sampler, or a resumed search would draw its first settings again.
        state = np.random.SeedSequence([self.seed, number]).generate_state(1)
        self.study.sampler = optuna.samplers.TPESampler(seed=int(state[0]), n_startup_trials=6, multivariate=False)
        trial = self.study.ask()
        for name, choices in self.space.items() if number else ():
            trial.suggest_int(name, 0, len(choices) - 1)  # by index, so that adjacent choices count as similar
        logger.info("Trial %d of %d: %s", number + 1, count, self.get_settings(trial) or "the defaults")
        return trial

    def _run_trial(self, trial: optuna.Trial, values: Iterator[float], deadline: float) -> None:
        for step, value in enumerate(values, 1):
            if not np.isfinite(value):
                raise DataError(f"The objective is {value} on the held-out rows. Use more rows, or other settings.")
            trial.report(value, step)
            if step < STEP_COUNT and trial.should_prune():
                return self._end_trial(trial, TrialState.PRUNED, "pruned")
            if step < STEP_COUNT and monotonic() > deadline:
                self.study.tell(trial, state=TrialState.FAIL)
                return None
        return self._end_trial(trial, TrialState.COMPLETE, "finished", value)

    def _end_trial(self, trial: optuna.Trial, state: TrialState, outcome: str, value: float | None = None) -> None:
        trial.set_user_attr("outcome", outcome)
        self.study.tell(trial, value, state)


def _map_objective(objective: Objective, batch: list[dict], context: ExecutionContext) -> list[Iterator[float]]:
    """Evaluate one trial's settings lazily, or several trials' in parallel. Any error is raised on iteration."""

    def collect_values(settings: dict[str, Any]) -> list[float] | str:
        try:
            return list(objective(settings))
        except Exception as error:
            return describe_failure(error)

    def iterate_values(result: list[float] | str) -> Iterator[float]:
        if isinstance(result, str):
            raise DataError(result)
        yield from result

    if len(batch) == 1:
        return [chain.from_iterable(map(objective, batch))]
    return list(map(iterate_values, context.map(collect_values, batch)))
