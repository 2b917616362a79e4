"""Held-out rows, with the predictions and doubly robust scores that a policy is evaluated on.

A policy is each row's probability of each arm, (rows, arms). An array of arm indices is accepted in its place.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from chainlift.decide.allocation import InfeasibleError
from chainlift.policy.constraints import Constraints
from chainlift.policy.costs import Payoffs
from chainlift.stats.estimates import Estimate, Rows, WeightedSample, index_from_mask
from chainlift.stats.potential_outcomes import Outcomes, compute_uplift, select_arm

_PER_ROW_FIELDS = ("constraints", "expected", "scores", "observed", "arm", "propensity", "sample")


def compute_expectation(by_arm: np.ndarray, policy: np.ndarray) -> np.ndarray:
    """Return each row's expectation of `by_arm`, (rows, arms), under `policy`."""
    return select_arm(by_arm, policy) if policy.ndim == 1 else np.einsum("ij,ij->i", by_arm, policy)


def compute_change(by_arm: np.ndarray, policy: np.ndarray) -> np.ndarray:
    """Return each row's expectation of `by_arm` under `policy`, minus its value under control."""
    if policy.ndim == 1:
        return compute_uplift(by_arm, policy)
    return compute_expectation(by_arm[:, 1:] - by_arm[:, :1], policy[:, 1:])


def to_probabilities(policy: np.ndarray, arm_count: int) -> np.ndarray:
    return np.eye(arm_count)[policy] if policy.ndim == 1 else policy


@dataclass(frozen=True)
class PolicyEvaluator:
    """Each fold has one model's predictions, and is allocated as if it were the whole list."""

    constraints: Constraints
    expected: Payoffs  # from the predictions
    scores: Outcomes
    observed: Outcomes  # observed outcomes, (rows, 1, ...)
    arm: np.ndarray
    propensity: np.ndarray
    sample: WeightedSample
    folds: np.ndarray  # codes from 0
    customers: float  # the row count that totals are scaled to
    control_spend: float | None = None  # the send list's cost if everyone got control; by default, these rows'
    prediction_scale: float | None = None  # if set, extra spend is this multiple of the prediction; otherwise measured

    def __getitem__(self, rows: Rows) -> "PolicyEvaluator":
        if isinstance(rows, slice) and rows == slice(None):
            return self
        per_row = {name: getattr(self, name)[rows] for name in _PER_ROW_FIELDS}
        return replace(self, **per_row, folds=np.unique(self.folds[rows], return_inverse=True)[1])

    @cached_property
    def score_payoffs(self) -> Payoffs:
        return self.constraints.compute_payoffs(self.scores)

    @cached_property
    def weight(self) -> np.ndarray:
        """Each row's sampling weight, which sums to `customers`."""
        return self.sample.normalized_weight * self.customers

    def iterate_folds(self) -> Iterator[tuple[Rows, Constraints, np.ndarray]]:
        """Yield each fold's rows, its constraints, and its weights rescaled to sum to `customers`."""
        for fold, fraction in enumerate(np.bincount(self.folds, self.sample.normalized_weight)):
            if fraction > 0:
                rows = index_from_mask(self.folds == fold)
                yield rows, self.constraints[rows], self.weight[rows] / fraction

    def choose_arms(self) -> np.ndarray:
        """Return the arm that each fold's own plan gives each row.

        Weak predictions or the random draws may make a fold infeasible, so that it gets the nearest plan.
        InfeasibleError is raised only if every fold is infeasible.
        """
        chosen, errors = np.zeros(len(self.arm), dtype=np.int64), []
        for rows, constraints, weight in (folds := list(self.iterate_folds())):
            try:
                chosen[rows] = constraints.make_plan(self.expected[rows], weight).arm
            except InfeasibleError as error:
                chosen[rows] = constraints.find_nearest_plan(self.expected[rows], weight)
                errors.append(error)
        if len(errors) == len(folds):
            raise errors[-1]
        return chosen

    def estimate_total(self, per_row: np.ndarray) -> Estimate:
        return self.sample.mean(per_row) * self.customers

    def compute_gains(self, policy: np.ndarray) -> np.ndarray:
        return compute_change(self.score_payoffs.gain, policy)

    def predict_outlay(self, policy: np.ndarray) -> float:
        """Return the predicted extra spend over control or, where arms are free, the number of offers."""
        return float(self.weight @ compute_change(self.constraints.get_outlays(self.expected), policy))

    def measure_outlay(self, policy: np.ndarray) -> Estimate:
        """Return `predict_outlay` corrected by the scores. Only redemption costs make it uncertain."""
        predicted = self.predict_outlay(policy)
        if not self.constraints.cost_model.has_redemption_costs:
            return Estimate(predicted, 0.0, predicted, predicted)
        residual = self.estimate_total(compute_expectation(self.score_payoffs.cost - self.expected.cost, policy))
        return Estimate(predicted + residual.value, residual.error, predicted + residual.low, predicted + residual.high)

    def get_control_spend(self) -> float:
        return float(self.weight @ self.expected.cost[:, 0]) if self.control_spend is None else self.control_spend

    def compute_spend(self, policy: np.ndarray) -> float:
        """Return the spend that is reported, control's cost included; where arms are free, the number of offers."""
        if self.prediction_scale is None:
            return self.get_control_spend() + self.measure_outlay(policy).value
        return self.get_control_spend() + self.prediction_scale * self.predict_outlay(policy)
