"""Searching a model's hyperparameters, and evaluating the best on a test fold that no trial uses."""

import hashlib
import operator
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone

from chainlift.errors import DataError, require_extra
from chainlift.files import StrPath
from chainlift.keywords import Settings
from chainlift.policy.row_fingerprint import Fingerprint
from chainlift.progress import logger
from chainlift.results.tuning import AUUC, LOG_LOSS, ROBUST_LOSS, Trial, Tuning
from chainlift.stats.classification import compute_log_losses
from chainlift.stats.effects import get_objective
from chainlift.stats.estimates import Estimate
from chainlift.stats.pooled_uplift import Contrasts
from chainlift.workflows import cross_validation
from chainlift.workflows.cross_validation import FOLD_COUNT, SEQUENTIAL, FoldFit, Split, fit_folds, split_rows
from chainlift.workflows.fit import refit_model
from chainlift.workflows.model_selection import Model, convert_settings, create_model, get_settings
from chainlift.workflows.preparation import Analysis, Config, prepare_analysis

_TEST_FOLD = FOLD_COUNT - 1
_JOURNAL_FILE = "search.log"


@dataclass(frozen=True)
class _Objective:
    name: str
    analysis: Analysis
    split: Split

    def estimate(self, *fits: FoldFit) -> Estimate:
        """Return the objective of one of `fits` on its fold or, given two of one fold, the first's improvement."""
        rows = np.flatnonzero(self.split.fold == fits[0].fold)
        analysis, sample = self.analysis, self.analysis.sample[rows]
        if self.name == LOG_LOSS:
            losses = [compute_log_losses(fit.raw[:, 0], analysis.dataset.reached[rows]).sum(axis=1) for fit in fits]
        else:
            pairs = Contrasts(get_objective(analysis.scores)[rows], analysis.support[rows], sample, np.zeros_like(rows))
            values = [fit.raw[:, :, -1] * (1.0 if fit.amount is None else fit.amount) for fit in fits]
            if self.name == AUUC:
                return reduce(operator.sub, map(pairs.build_ranking, values)).qini
            sample, losses = pairs.sample, list(map(pairs.compute_losses, values))
        return sample.mean(losses[0] if len(losses) == 1 else losses[1] - losses[0])


def tune_model(data: Any, base: Model, settings: Settings, directory: StrPath | None, config: Config) -> Tuning:
    """Trials run on sequential folds, so that a poor one is pruned after its smallest fit. `directory` stores them."""
    model, options = create_model(base, config.seed, settings), config.search
    fixed = convert_settings(model, settings)
    require_extra("tune", "optuna")
    if not options.trials >= 1:
        raise DataError(f"--trials must be 1 or more, but is {options.trials}.")
    if options.time_limit is not None and not options.time_limit > 0:
        raise DataError(f"--time-limit must be a positive number of seconds, but is {options.time_limit}.")
    if not (space := {name: choices for name, choices in model.search_space.items() if name not in fixed}):
        raise DataError(f"{type(model).__name__} has no setting left to search. Fix fewer, or use `chainlift fit`.")
    from chainlift.workflows.hyperparameter_search import Search  # which needs the extra

    analysis = prepare_analysis(data, config)
    analysis.validate_options()
    dataset, roles = analysis.dataset, analysis.experiment.roles
    if dataset.arm_count == 1 and options.objective == "auuc":
        raise DataError("--objective auuc measures uplift, and there is no treatment. Omit it, or pass --treatment.")
    metric = LOG_LOSS if dataset.arm_count == 1 else AUUC if options.objective == "auuc" else ROBUST_LOSS
    split = split_rows(analysis, method=SEQUENTIAL)
    identity = {
        "data": _compute_digest(analysis, split),
        "roles": asdict(roles),
        "model": type(model).__name__,
        "settings": get_settings(model),
        "objective": metric,
    }
    path = None if directory is None else Path(directory, _JOURNAL_FILE).expanduser()
    search = Search.open(path, space, metric == AUUC, config.seed, identity)

    # The test rows are excluded even from the outcome model behind the scores that evaluate the trials.
    analysis.fit_outcome_model(excluded=(is_test := split.fold == _TEST_FOLD))
    objective = _Objective(metric, analysis, split)

    def evaluate_settings(changes: dict[str, Any]) -> Iterator[float]:
        values, candidate = [], clone(model).set_params(**changes)
        for fit in fit_folds(dataset[~is_test], candidate, Split(split.fold[~is_test], SEQUENTIAL), config):
            values.append(objective.estimate(fit).value)
            # Later folds have more weight, since their models had more rows, as the refitted one does.
            yield float(np.average(values, weights=np.arange(len(values)) + 1))

    search.run(evaluate_settings, options.trials, options.time_limit or np.inf, config.context)
    finished = search.finished_trials
    trials = [Trial(search.get_settings(trial), trial.user_attrs["outcome"], trial.value) for trial in finished]
    best = [trial.number for trial in finished].index(search.study.best_trial.number)

    logger.info("Evaluating the best settings on the test fold")
    best_model = clone(model).set_params(**trials[best].settings)
    held_out = cross_validation.cross_predict(analysis, best_model, split)
    assert held_out.last_fold
    tuned = default = held_out.last_fold
    if best:  # with a warm start, the test fold's fit depends on the earlier ones
        test_split = Split(np.where(is_test, _TEST_FOLD, -1), SEQUENTIAL)
        *_, default = fit_folds(dataset, model, split if model.has_warm_start else test_split, config)
    return Tuning(
        objective=metric,
        trials=trials,
        best=best,
        settings=fixed | trials[best].settings,
        test_row_count=int(is_test.sum()),
        tuned=objective.estimate(tuned),
        default=objective.estimate(default),
        lead=objective.estimate(tuned, default),
        model=refit_model(analysis, best_model, held_out),
        value=roles.value if dataset.arm_count > 1 else None,
    )


def _compute_digest(analysis: Analysis, split: Split) -> str:
    """Hash the rows and their order, which determines the test fold."""
    dataset, given = analysis.dataset, analysis.experiment.design.given_propensity
    propensity = None if given is None else given[analysis.rows]
    digest = hashlib.sha256(Fingerprint.from_rows(dataset.store, dataset.arm, dataset.reached).digest.encode())
    for array in (split.fold, dataset.arm, dataset.reached, dataset.weight, propensity, dataset.value):
        digest.update(b"" if array is None else array.tobytes())
    return digest.hexdigest()
