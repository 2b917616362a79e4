"""Held-out policies at a given outlay: extra spend over control or, where arms are free, the number of offers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from chainlift.policy.constraints import Constraints
from chainlift.policy.costs import Payoffs
from chainlift.policy.evaluator import PolicyEvaluator, compute_change, to_probabilities
from chainlift.stats.estimates import Rows
from chainlift.stats.multiple_testing import widen_interval
from chainlift.stats.potential_outcomes import select_arm

# Gain added per unit of outlay, as a multiple of the typical gain per unit. It keeps the order of the rows, and makes
# a budget bind past the point where the predicted gain stops rising.
_SUBSIDY = 30
_SPEND_TEST_WIDENING = 5  # to a 99% interval, since redemption costs are skewed
_MEASURED_ITERATIONS = 3
_TOLERANCE = 1e-6


@dataclass(frozen=True)
class SpendTarget:
    """The totals of a send list that held-out policies must match."""

    outlay: float
    control_spend: float
    treats_anyone: bool

    @classmethod
    def from_plan(
        cls, constraints: Constraints, expected: Payoffs, arm: np.ndarray, weight: np.ndarray | float = 1.0
    ) -> Self:
        outlay = compute_change(constraints.get_outlays(expected), arm)
        return cls(float(np.sum(weight * outlay)), float(np.sum(weight * expected.cost[:, 0])), bool(arm.any()))


@dataclass(frozen=True)
class _Fold:
    """One fold's allocation problem for the fraction of units that is neither held out nor exploring."""

    rows: Rows
    constraints: Constraints
    gain: np.ndarray
    outlay: np.ndarray
    weight: np.ndarray

    def sweep(self, budgets: Sequence[float] | np.ndarray) -> Iterator[np.ndarray]:
        return self.constraints.sweep(self.gain, self.outlay, budgets, self.weight)

    def sum_outlay(self, arm: np.ndarray) -> float:
        return float(self.weight @ select_arm(self.outlay, arm))

    def match(self, budget: float) -> np.ndarray:
        """Mix the plans just below and above `budget`, since one row may have a large sampling weight."""
        steps = self.weight * np.ptp(self.outlay, axis=1)
        max_step = float((steps if self.constraints.unit is None else np.bincount(self.constraints.unit, steps)).max())
        plans = list(self.sweep([budget, budget + 2 * max_step]))
        low, high = map(self.sum_outlay, plans)
        fraction = float(np.clip((budget - low) / (high - low), 0, 1)) if high > low else 0.0
        lower, upper = (to_probabilities(plan, len(self.constraints.arms)) for plan in plans)
        return lower + fraction * (upper - lower)


class Frontier:
    """The best policy by `gain` at each outlay, with every fold at that outlay wherever its own optimum lies.

    Caps and eligibility hold. Holdout and exploration enter by their probabilities, so they add no sampling noise.
    """

    def __init__(self, evaluator: PolicyEvaluator, gain: np.ndarray | None = None) -> None:
        constraints, limits = evaluator.constraints, evaluator.constraints.limits
        gain = evaluator.expected.gain if gain is None else gain
        outlay = constraints.get_outlays(evaluator.expected)
        gain, outlay = (np.subtract(array, array[:, :1], dtype=np.float64) for array in (gain, outlay))
        gain += _SUBSIDY * (np.abs(gain).sum() or 1) / (np.abs(outlay).sum() or 1) * outlay

        self.evaluator, self._planned_fraction = evaluator, max(1 - limits.holdout - limits.explore, 0)
        self._drawn = (constraints.allowed & np.r_[True, constraints.caps > 0]).astype(np.float64)
        self._drawn *= limits.explore / self._drawn.sum(axis=1, keepdims=True)
        self._drawn[:, 0] += limits.holdout
        self._drawn_outlay = evaluator.predict_outlay(self._drawn)
        caps = (constraints.caps - (evaluator.weight * constraints.get_unit_fractions()) @ self._drawn[:, 1:]).clip(0)
        self._folds = [
            _Fold(rows, replace(fold_constraints, caps=caps), gain[rows], outlay[rows], weight * self._planned_fraction)
            for rows, fold_constraints, weight in evaluator.iterate_folds()
        ]
        self._fold_fractions = np.array([evaluator.sample.normalized_weight[fold.rows].sum() for fold in self._folds])
        self._min_outlays = np.array(
            [fold.weight @ np.where(fold.constraints.allowed, fold.outlay, 0).min(axis=1) for fold in self._folds]
        )
        self._max_outlays = np.array([fold.sum_outlay(next(fold.sweep([np.inf]))) for fold in self._folds])
        self.min_outlay = self._drawn_outlay + float(self._fold_fractions @ self._min_outlays)

    def match(self, outlay: float) -> np.ndarray:
        """Return the policy with exactly this predicted `outlay`, or the nearest that the rows allow."""
        budget = self._find_fold_budgets([outlay])[0]
        return self._combine([fold.match(budget) for fold in self._folds])

    def match_policy(self, other: np.ndarray) -> np.ndarray:
        """Return the policy with the measured outlay of the policy `other`."""
        outlay = target = self.evaluator.measure_outlay(other).value
        for _ in range(_MEASURED_ITERATIONS):
            policy = self.match(outlay)
            measured = self.evaluator.measure_outlay(policy).value
            if not self.evaluator.constraints.cost_model.has_redemption_costs or measured * target <= 0:
                break
            outlay *= target / measured
        return policy

    def sweep(self, outlays: Sequence[float] | np.ndarray) -> Iterator[np.ndarray]:
        """Yield a policy within one unit of each outlay."""
        budgets, arm_count = self._find_fold_budgets(outlays), len(self.evaluator.constraints.arms)
        for plans in zip(*(fold.sweep(budgets) for fold in self._folds), strict=True):
            yield self._combine([to_probabilities(plan, arm_count) for plan in plans])

    def _find_fold_budgets(self, outlays: Sequence[float] | np.ndarray) -> np.ndarray:
        """Return the common budget for each outlay. What one fold cannot spend goes to the others."""
        knots = np.unique(np.r_[self._min_outlays, self._max_outlays])
        totals = knots[:, None].clip(self._min_outlays, self._max_outlays) @ self._fold_fractions
        return np.interp(np.asarray(outlays) - self._drawn_outlay, totals, knots)

    def _combine(self, fold_policies: Sequence[np.ndarray]) -> np.ndarray:
        policy = self._drawn.copy()
        for fold, fold_policy in zip(self._folds, fold_policies, strict=True):
            policy[fold.rows] += self._planned_fraction * fold_policy
        return policy


@dataclass(frozen=True)
class MatchedPolicy:
    """The held-out counterpart of a send list."""

    evaluator: PolicyEvaluator  # whose `compute_spend(policy)` is the list's spend
    frontier: Frontier
    target: SpendTarget
    policy: np.ndarray
    outlay: float  # the policy's position on the frontier
    fraction: float  # of the list's outlay that the rows could take; totals are scaled by its inverse

    @property
    def spend(self) -> float:
        return self.evaluator.compute_spend(self.policy)


def match_target(frontier: Frontier, target: SpendTarget, trust_predictions: bool = True) -> MatchedPolicy:
    """Find the held-out policy at the outlay of `target`.

    Spend is the list's prediction. It is measured instead if the scores reject that, or without `trust_predictions`.
    """
    evaluator = replace(frontier.evaluator, control_spend=target.control_spend)
    policy = frontier.match(target.outlay) if target.treats_anyone else np.zeros(len(evaluator.arm), np.int64)
    outlay, outlays = evaluator.predict_outlay(policy), evaluator.constraints.get_outlays(evaluator.expected)
    is_paid = outlays > outlays[:, :1]
    if outlay - target.outlay > _TOLERANCE * abs(outlay) and target.outlay >= 0:
        # The list drew fewer costly exploration arms than their expectation.
        paid_outlay = evaluator.predict_outlay(policy * is_paid)
        policy = _scale_offers(policy, is_paid, max(1 - (outlay - target.outlay) / paid_outlay, 0))
        outlay = evaluator.predict_outlay(policy)
    fraction = max(outlay / target.outlay, 0.0) if target.outlay else 1.0
    if not fraction:
        return MatchedPolicy(evaluator, frontier, target, policy, outlay, fraction)

    def is_consistent(evaluator: PolicyEvaluator, policy: np.ndarray) -> bool:
        measured = widen_interval(evaluator.measure_outlay(policy), _SPEND_TEST_WIDENING)
        is_rejected = target.outlay < measured.low or target.outlay > measured.high
        return not is_rejected or math.isclose(measured.value, target.outlay, rel_tol=_TOLERANCE)

    if is_consistent(evaluator, policy) or math.isclose(fraction, 1, rel_tol=_TOLERANCE):
        scale, fraction = 1 / fraction, 1.0
    else:  # the list differs from these rows, as in the fraction that is eligible; free offers are not scaled up
        evaluator, scale = replace(evaluator, customers=evaluator.customers / fraction), 1.0
        policy = _scale_offers(policy, outlays == outlays[:, :1], min(fraction, 1))
    if trust_predictions and is_consistent(evaluator, policy):
        evaluator = replace(evaluator, prediction_scale=scale)
    return MatchedPolicy(evaluator, frontier, target, policy, outlay, fraction)


def _scale_offers(policy: np.ndarray, mask: np.ndarray, factor: float) -> np.ndarray:
    """Multiply the probabilities in `mask` by `factor`, and give the remainder to control."""
    scaled = np.where(mask, policy * factor, policy)
    scaled[:, 0] = 1 - scaled[:, 1:].sum(axis=1)
    return scaled


def match_last_fold(evaluator: PolicyEvaluator) -> MatchedPolicy:
    """Without a send list, match the plan of the last fold, whose model is most like the refitted one."""
    rows, constraints, weight = list(evaluator.iterate_folds())[-1]
    target = SpendTarget.from_plan(constraints, evaluator.expected[rows], evaluator.choose_arms()[rows], weight)
    return match_target(Frontier(evaluator), target)
