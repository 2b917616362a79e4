"""The base class of all estimators, which predict the probability of each stage under each arm."""

import inspect
import os
import re
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from chainlift.bayesian.posterior import FitResult
from chainlift.causal.design import determine_design
from chainlift.causal.experiment import Experiment
from chainlift.data.checks import find_label, format_list
from chainlift.data.dataset import Dataset
from chainlift.data.stages import Condition
from chainlift.errors import DataError, warn_about_data
from chainlift.files import DerivedOutput, check_output_paths
from chainlift.io.table import Table
from chainlift.models.estimator_input import build_experiment, is_continuous_outcome
from chainlift.parallel.context import ExecutionContext, get_execution_context
from chainlift.persistence.archive import save
from chainlift.policy.explanation import Explainer
from chainlift.policy.fitted_model import FittedModel, predict_outcomes
from chainlift.predictors.base import Predictor
from chainlift.progress import track_progress
from chainlift.stats.potential_outcomes import MIN_PROBABILITY, select_arm

DEFAULT_LEVEL = 0.9  # of a customer's interval
_WARNING_KINDS = ("leak", "id-like", "strata", "clusters", "outlier", "labels")


@dataclass_transform(kw_only_default=True, eq_default=False)
@dataclass(kw_only=True, repr=False, eq=False)
class FunnelModel(BaseEstimator, DerivedOutput, ABC):
    """A scikit-learn estimator of a whole funnel under every arm. A model supplies its settings and `learn`.

    A subclass that annotates attributes becomes a keyword-only dataclass, whose fields are its settings.

    Attributes:
        control: The arm that the others are compared with. It may be left out only for 0/1 or False/True.
        random_state: The seed; None draws a new one for each fit.
    """

    # With scikit-learn's metadata routing enabled, searches and pipelines pass the treatment by default.
    __metadata_request__fit: ClassVar = {"treatment": True}
    __metadata_request__score: ClassVar = {"treatment": True}

    # The values that `chainlift.tune` tries for each setting, in ascending order where they have one.
    search_space: ClassVar[dict[str, tuple[Any, ...]]] = {}

    # Whether `learn_outcomes` continues from a previous fit, so that sequential folds must be fitted in order.
    has_warm_start: ClassVar[bool] = False

    control: Any = None
    random_state: int | None = 0

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if inspect.get_annotations(cls):
            dataclass(cls, kw_only=True, repr=False, eq=False)

    @abstractmethod
    def learn(self, dataset: Dataset, seed: int, context: ExecutionContext) -> Predictor:
        """Fit a predictor of (rows, arms, stages) probabilities, non-increasing along the stages."""

    def learn_outcomes(
        self,
        dataset: Dataset,
        seed: int,
        context: ExecutionContext,
        previous: FitResult | None = None,
        is_final: bool = True,
    ) -> FitResult:
        """Fit the funnel and any value.

        `previous` is a fit to some of these rows. A fit that is not final only predicts a fold.
        """
        funnel = self.learn(dataset, seed, context)
        return FitResult(funnel, None if dataset.value is None else self.learn_value(dataset, seed, context, is_final))

    def learn_value(self, dataset: Dataset, seed: int, context: ExecutionContext, is_final: bool) -> Predictor:
        """Fit the value given the last stage, (rows, arms). By default, the default model's sampler does so."""
        from chainlift.bayesian.fitting import fit_amount  # imports Numba, which only fitting needs

        return fit_amount(dataset, seed, is_final)

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        treatment: Any = None,
        value: Any = None,
        propensity: Any = None,
        strata: Any = None,
        groups: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit to an experiment, as in `fit(X, log[["click", "order"]], treatment=log["offer"])`.

        Args:
            X: A pandas, polars or Arrow table, or a (rows, features) array. It may hold text, dates and missing values.
            y: (rows, stages), a 0/1 column for each stage, in funnel order. Or one numeric column that is not 0/1,
                which is a continuous outcome.
            treatment: Each row's arm. Without it there is one arm.
            value: Each row's revenue at the last stage.
            propensity: Each row's probability of the arm that it received, or a (rows, arms) table.
            strata: The groups within which arms were randomised.
            groups: The unit that was randomised, or a customer with several rows.
            sample_weight: The number of rows that each row represents.
        """
        features = Table.from_data(X)
        control = None if treatment is None else self.control
        design = {"propensity": propensity, "strata": strata, "groups": groups, "sample_weight": sample_weight}
        is_continuous = value is None and is_continuous_outcome(y)
        outcomes = {"continuous_y": y} if is_continuous else {"y": y, "value": value}
        experiment = build_experiment(features, control, **outcomes, treatment=treatment, **design)
        experiment = experiment.replace_dataset(is_continuous=is_continuous)
        seed, context = self._resolve_seed(), get_execution_context()
        experiment = determine_design(experiment, seed, context, columns=tuple(features.names))
        for finding in experiment.design.record.findings:
            if finding.kind in _WARNING_KINDS:
                warn_about_data(finding.message)
        fitted = FittedModel.from_experiment(experiment, self.learn_outcomes(experiment.dataset, seed, context), seed)
        self.fitted_ = replace(fitted, labels=read_typed_labels(experiment))
        return self

    def _resolve_seed(self) -> int:
        if self.random_state is None:
            return int(np.random.default_rng().integers(2**31))
        if not isinstance(self.random_state, int | np.integer) or self.random_state < 0:
            raise DataError(f"random_state must be None or an integer of 0 or more, but is {self.random_state!r}.")
        return int(self.random_state)

    @property
    def fitted(self) -> FittedModel:
        if "fitted_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self.fitted_

    @property
    def arms_(self) -> list[Any]:
        """The user's labels: control, then the rest sorted."""
        return list(self.fitted.labels)

    @property
    def stages_(self) -> list[str]:
        return list(self.fitted.stages)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The columns that it was fitted on, in their order, including any that it does not use."""
        return np.array(self.fitted.encoder.columns, object)

    @property
    def diagnostics_(self) -> dict[str, float] | None:
        """R-hat, the effective sample size and the chains' sizes; None if the model holds no posterior draws."""
        return asdict(posterior.diagnostics) if (posterior := self.fitted.posterior) else None

    def predict_funnel(self, X: Any) -> np.ndarray:
        """Return the probability that each row of `X` reaches each stage under each arm, (rows, arms, stages)."""
        return self.fitted.predict(self.fitted.to_table(X), with_value=False).funnel

    def predict(self, X: Any, stage: str | int | None = None) -> np.ndarray:
        """Return uplift over control, (rows, arms - 1).

        `stage` is a name, an index or "value". By default it is the last stage, or a continuous outcome.
        """
        outcome = self._find_outcome(stage)
        by_arm = self.predict_value(X) if outcome == len(self.stages_) else self.predict_funnel(X)[:, :, outcome]
        return by_arm[:, 1:] - by_arm[:, :1]

    def predict_interval(
        self, X: Any, level: float = DEFAULT_LEVEL, stage: str | int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the low and the high bound of each row's uplift, each (rows, arms - 1). Only `Auto` has them.

        Each interval holds the true uplift with about the probability `level`. `stage` is as in `predict`.
        """
        fitted, outcome, table = self.fitted, self._find_outcome(stage), self.fitted.to_table(X)
        fitted.get_posterior(level)
        bounds = np.empty((2, len(table), len(fitted.arms) - 1))
        for rows, features in fitted.encode_chunks(table):
            outcomes = predict_outcomes(fitted.funnel, fitted.value, features)
            bounds[:, rows] = fitted.compute_intervals(features, outcomes, level)[..., outcome]
        return bounds[0], bounds[1]

    def explain(self, X: Any, stage: str | int | None = None) -> np.ndarray:
        """Return each feature's contribution to `predict(X, stage)`, (rows, arms - 1, features + 1).

        The features are in the order of `feature_names_in_`. The last entry is the base value, which is the uplift of
        an average row, so that the sum over the last axis is the prediction.
        """
        fitted, table, columns = self.fitted, self.fitted.to_table(X), self.fitted.encoder.columns
        fitted.require_treatment("explain")
        explainer = Explainer(fitted, [self._find_outcome(stage)])
        indexes = [*map({name: index for index, name in enumerate(columns)}.__getitem__, fitted.encoder.names), -1]
        contributions = np.zeros((len(table), len(fitted.arms) - 1, len(columns) + 1))
        chunks = fitted.encode_chunks(table, len(fitted.arms) * len(indexes))
        for rows, features in track_progress("Explaining", chunks, len(table), lambda chunk: len(chunk[1])):
            contributions[rows, :, indexes] = explainer.explain(features)[:, :, 0]
        return contributions

    def _find_outcome(self, stage: str | int | None) -> int:
        """Return the index of `stage` among the stages and then the value."""
        fitted, stage_count = self.fitted, len(self.fitted.stages)
        if stage is None:
            return stage_count - (not fitted.is_continuous)
        if isinstance(stage, int | np.integer) and -stage_count <= stage < stage_count:
            return int(stage) % stage_count
        if stage not in fitted.stages and stage in ("value", fitted.roles.value):
            self._require_value()
            return stage_count
        return find_label(stage, fitted.stages, "stage", "stages")

    def _require_value(self) -> None:
        if not self.fitted.value:
            raise DataError("This model was fitted without a value. Fit it with value= to predict one.")

    def predict_value(self, X: Any) -> np.ndarray:
        """Return the expected value, or continuous outcome, of each row of `X` under each arm, (rows, arms)."""
        self._require_value()
        return np.asarray(self.fitted.predict(self.fitted.to_table(X)).value)

    def score(self, X: Any, y: Any, *, treatment: Any = None, sample_weight: Any = None) -> float:
        """Return the mean log-likelihood of each row's last stage reached, for searches; higher is better.

        For a continuous outcome it is the negative mean squared error.
        A model of several arms needs `treatment`. Named columns of `y` are matched to the stages by name.
        """
        fitted, table = self.fitted, self.fitted.to_table(X)
        if treatment is None and len(fitted.arms) > 1:
            raise DataError(
                f"score needs treatment=, because the model has {len(fitted.arms)} arms. In a scikit-learn search or "
                "cross-validation, enable metadata routing with sklearn.set_config(enable_metadata_routing=True), "
                "which passes the treatment given to fit on to score. Without it, the search cannot rank the models."
            )
        arms = () if treatment is None else fitted.arms
        outcomes = (
            {"continuous_y": y} if fitted.is_continuous else {"y": _select_stages(Table.from_data(y), fitted.stages)}
        )
        dataset = build_experiment(
            table.select([]), None, arms, **outcomes, treatment=treatment, sample_weight=sample_weight
        ).dataset
        if fitted.is_continuous:
            residuals = select_arm(self.predict_value(table), dataset.arm) - dataset.value
            return -float(np.average(residuals**2, weights=dataset.weight))
        probabilities = select_arm(self.predict_funnel(table), dataset.arm)
        likelihoods = -np.diff(probabilities, prepend=1, append=0)[np.arange(len(dataset)), dataset.reached.sum(axis=1)]
        return float(np.average(np.log(likelihoods.clip(MIN_PROBABILITY)), weights=dataset.weight))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file to `path` atomically. `chainlift.load` reads it."""
        check_output_paths([path], self.input_paths)
        save(self, path)


def _select_stages(outcomes: Table, stages: tuple[str, ...]) -> Table:
    """Return one column of `outcomes` for each of `stages`: by name, or by position if either side has no names."""
    if not outcomes.has_names or all(
        re.fullmatch(r"stage\d*_*", stage) and not outcomes.has_column(stage) for stage in stages
    ):
        if len(outcomes.names) != len(stages):
            raise DataError(f"y must have one column for each of {format_list(stages)}, but has {len(outcomes.names)}.")
        return outcomes
    columns = {}
    for stage in stages:
        condition = Condition.parse(stage, outcomes, "a stage of the model, in y")
        columns[stage] = condition.evaluate(outcomes) if condition.comparison else outcomes.get_array(condition.column)
    return Table.from_data(columns)


def read_typed_labels(experiment: Experiment) -> tuple[Any, ...]:
    """Return each arm's label with the type that it has in the user's table."""
    if experiment.roles.treatment is None or experiment.roles.bands:
        return experiment.arms
    first_rows = [int((experiment.dataset.arm == arm).argmax()) for arm in range(len(experiment.arms))]
    values = experiment.table.take(first_rows).get_array(experiment.roles.treatment).to_pylist()
    pairs = zip(values, experiment.arms, strict=True)
    return tuple(value if isinstance(value, str | int | float) else text for value, text in pairs)
