"""The S-, T-, X-, DR- and R-learners, on boosted trees or on a small network."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np

from chainlift.data.dataset import Dataset
from chainlift.errors import DataError
from chainlift.models.base import FunnelModel
from chainlift.models.settings import Count, LeafCount, Shrinkage, check_settings
from chainlift.models.stagewise import fit_stagewise
from chainlift.models.trees.amount_learner import AmountTreeLearner, is_mostly_continuous, select_amount_rows
from chainlift.models.trees.base_learner import TreeBaseLearner
from chainlift.models.trees.pseudo_outcomes import BaseLearner, Contrast, EffectLearner
from chainlift.parallel.context import LOCAL_CONTEXT, ExecutionContext
from chainlift.predictors.base import Predictor
from chainlift.predictors.composites import SingleStage
from chainlift.registry import MODELS, load_module


class MetaLearner(FunnelModel):
    """The base class of the meta-learners.

    Attributes:
        base: The base learner: "trees" for LightGBM, or "network" for a small multilayer perceptron.
        learning_rate, leaves, max_trees: LightGBM's learning rate, leaves per tree and maximum boosting rounds.
    """

    search_space: ClassVar = {"learning_rate": (0.05, 0.1, 0.25, 0.5), "leaves": (4, 8, 16, 32, 64)}

    base: Literal["trees", "network"] = "trees"
    learning_rate: Shrinkage = TreeBaseLearner.learning_rate
    leaves: LeafCount = TreeBaseLearner.max_leaves
    max_trees: Count = TreeBaseLearner.max_trees

    def build_base_learner(self, context: ExecutionContext) -> BaseLearner:
        check_settings(self)
        if self.base == "trees":
            return TreeBaseLearner(self.learning_rate, self.leaves, self.max_trees, context)
        for name in ("learning_rate", "leaves", "max_trees"):
            if (value := getattr(self, name)) != getattr(type(self), name):
                raise DataError(f'{name} is {value}, but applies only to trees. Omit it, or use base="trees".')
        learner_class = load_module("models.neural.base_learner").NetworkBaseLearner
        return learner_class(model_name=MODELS.get_name(self), context=context)

    @abstractmethod
    def learn_amount(self, converted: Dataset, seed: int, learner: AmountTreeLearner) -> Predictor:
        """Fit a continuous outcome by this learner's method, (rows, arms)."""

    def learn_value(self, dataset: Dataset, seed: int, context: ExecutionContext, is_final: bool) -> Predictor:
        if self.base != "trees" or not is_mostly_continuous(dataset):
            return super().learn_value(dataset, seed, context, is_final)
        learner = AmountTreeLearner(self.learning_rate, self.leaves, self.max_trees, context)
        return self.learn_amount(select_amount_rows(dataset, seed), seed, learner)

    def restore_network(self, shape: dict[str, Any], weights: dict[str, np.ndarray]) -> Any:
        learner: Any = replace(self, base="network").build_base_learner(LOCAL_CONTEXT)
        return learner.restore_network(shape, weights)


class SLearner(MetaLearner):
    """One model per stage, with the arm as a feature, fitted on the rows that reached the previous stage.

    >>> SLearner(control="none", leaves=8).fit(X, y, treatment=arm).predict(X)  # (rows, arms - 1)
    """

    def learn(self, dataset: Dataset, seed: int, context: ExecutionContext) -> Predictor:
        return fit_stagewise(dataset, seed, self.build_base_learner(context).fit_pooled)

    def learn_amount(self, converted: Dataset, seed: int, learner: AmountTreeLearner) -> Predictor:
        return SingleStage(learner.fit_pooled(converted, seed))


class TLearner(MetaLearner):
    """One model per stage and arm, fitted on that arm's rows that reached the previous stage.

    Networks are independent. An arm's trees are boosted from a model of all arms, so that a small arm's noise is not
    mistaken for uplift.

    >>> TLearner(control="none", base="network").fit(X, y, treatment=arm).predict(X)  # (rows, arms - 1)
    """

    def learn(self, dataset: Dataset, seed: int, context: ExecutionContext) -> Predictor:
        return fit_stagewise(dataset, seed, self.build_base_learner(context).fit_per_arm)

    def learn_amount(self, converted: Dataset, seed: int, learner: AmountTreeLearner) -> Predictor:
        return SingleStage(learner.fit_per_arm(converted, seed))


class PseudoOutcomeLearner(MetaLearner):
    """A meta-learner that regresses pseudo-outcomes. Its tree settings apply to that final regression."""

    search_space: ClassVar = {"learning_rate": (0.05, 0.1, 0.2, 0.4), "leaves": (4, 8, 16), "max_trees": (25, 50, 150)}

    learning_rate: Shrinkage = 0.2
    leaves: LeafCount = 8
    max_trees: Count = 50

    @staticmethod
    @abstractmethod
    def compute_pseudo_outcomes(contrast: Contrast) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's pseudo-outcome and its regression weight."""

    def learn(self, dataset: Dataset, seed: int, context: ExecutionContext) -> Predictor:
        final_learner = self.build_base_learner(context)
        outcome_learner = TreeBaseLearner(context=context) if self.base == "trees" else final_learner
        learner = EffectLearner(outcome_learner, self.compute_pseudo_outcomes, final_learner.fit_regressor)
        return learner.fit_funnel(dataset, seed)

    def learn_amount(self, converted: Dataset, seed: int, learner: AmountTreeLearner) -> Predictor:
        outcome_learner = AmountTreeLearner(context=learner.context)
        return EffectLearner(outcome_learner, self.compute_pseudo_outcomes, learner.fit_regressor).fit_amount(
            converted, seed
        )


class XLearner(PseudoOutcomeLearner):
    """Regresses imputed effects: the difference between a row's outcome and its predicted counterfactual.

    The method's two regressions are fitted as one, weighted as it would average them, which favours the smaller arm.

    >>> XLearner(control="none").fit(X, y, treatment=arm).predict(X)  # (rows, arms - 1)
    """

    @staticmethod
    def compute_pseudo_outcomes(contrast: Contrast) -> tuple[np.ndarray, np.ndarray]:
        outcome, propensity = contrast.outcome, contrast.factual_propensity
        effect = np.where(contrast.is_treated, outcome - contrast.control_mean, contrast.treated_mean - outcome)
        return effect, (1 - propensity) / propensity


class DRLearner(PseudoOutcomeLearner):
    """Regresses doubly robust (AIPW) scores: the predicted effect plus the inverse-propensity-weighted residual.

    >>> DRLearner(control="none").fit(X, y, treatment=arm).predict(X)  # (rows, arms - 1)
    """

    @staticmethod
    def compute_pseudo_outcomes(contrast: Contrast) -> tuple[np.ndarray, np.ndarray]:
        outcome, control_mean, treated_mean = contrast.outcome, contrast.control_mean, contrast.treated_mean
        residual = np.where(contrast.is_treated, outcome - treated_mean, control_mean - outcome)
        return treated_mean - control_mean + residual / contrast.factual_propensity, np.ones(len(residual))


class RLearner(PseudoOutcomeLearner):
    """Regresses the outcome's residual on the treatment's residual (Robinson's decomposition).

    >>> RLearner(control="none").fit(X, y, treatment=arm).predict(X)  # (rows, arms - 1)
    """

    @staticmethod
    def compute_pseudo_outcomes(contrast: Contrast) -> tuple[np.ndarray, np.ndarray]:
        marginal_mean = contrast.control_mean + contrast.propensity * (contrast.treated_mean - contrast.control_mean)
        treatment_residual = contrast.is_treated - contrast.propensity
        return (contrast.outcome - marginal_mean) / treatment_residual, treatment_residual**2
