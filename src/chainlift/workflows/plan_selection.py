"""Selecting the plan to send: the model's own, a smaller one if it would overspend, or control if it would lose."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from chainlift.decide.allocation import InfeasibleError, Plan
from chainlift.policy.constraints import Constraints
from chainlift.policy.gain_curve import GainPoint
from chainlift.policy.spend_matching import Frontier, MatchedPolicy, SpendTarget, match_target
from chainlift.stats.effects import Effect, is_every_arm_losing
from chainlift.workflows.plan import ListPredictions

_MAX_REDUCTIONS = 8
_REDUCTION_FACTOR = 0.99  # aims under the budget, since measured spend is not proportional to predicted spend


@dataclass(frozen=True)
class Selection:
    plan: Plan
    match: MatchedPolicy
    unbudgeted_outlay: float | None = None  # None if no budget binds
    withheld: GainPoint | None = None  # the model's own plan, if `plan` replaces it with control


def match_plan(
    predictions: ListPredictions, constraints: Constraints, frontier: Frontier, trust_predictions: bool = True
) -> Selection:
    """Plan for the list, and find the policy with the same spend on the held-out rows of `frontier`."""
    plan = predictions.make_plan(constraints)
    target = SpendTarget.from_plan(constraints, predictions.expected, plan.arm)
    return Selection(plan, match_target(frontier, target, trust_predictions))


def select_plan(
    predictions: ListPredictions, constraints: Constraints, frontier: Frontier, arm_gains: Sequence[Effect]
) -> Selection:
    """Return the list's plan, reduced or withheld if the held-out rows of `frontier` show overspending or a loss."""
    selection, budget = match_plan(predictions, constraints, frontier), constraints.budget
    # Choosing rows by gain per cost favours those whose redemptions are underestimated.
    with suppress(InfeasibleError):
        for _ in range(_MAX_REDUCTIONS):
            match, control_spend = selection.match, selection.match.target.control_spend
            if budget is None or not control_spend < budget * (1 + 1e-6) < match.spend:
                break
            factor = _REDUCTION_FACTOR * (budget - control_spend) / (match.spend - control_spend)
            reduced = replace(constraints, budget=control_spend + factor * match.target.outlay)
            selection = match_plan(predictions, reduced, frontier, trust_predictions=False)

    match = selection.match
    gain = match.evaluator.estimate_total(match.evaluator.compute_gains(match.policy))
    # Exploration has an expected cost, so only a significant loss overrides it.
    is_likely_loss = gain.value < 0 and not constraints.limits.explore and is_every_arm_losing(arm_gains)
    if gain.high < 0 or is_likely_loss:
        with suppress(InfeasibleError):  # control alone may exceed the budget
            control = match_plan(predictions, replace(constraints, caps=np.zeros_like(constraints.caps)), frontier)
            return replace(control, withheld=GainPoint(match.spend, gain))
    return add_unbudgeted_outlay(selection, predictions, constraints)


def add_unbudgeted_outlay(selection: Selection, predictions: ListPredictions, constraints: Constraints) -> Selection:
    """Record the outlay of the list's plan without its budget, if that differs."""
    if constraints.budget is None or not constraints.cost_model.in_money:
        return selection
    arm = predictions.make_plan(replace(constraints, budget=None)).arm
    outlay = SpendTarget.from_plan(constraints, predictions.expected, arm).outlay
    is_binding = not math.isclose(outlay, selection.match.target.outlay)
    return replace(selection, unbudgeted_outlay=outlay if is_binding else None)
