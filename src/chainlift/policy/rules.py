"""A rule that a marketer could apply by hand: one arm, for the rows that meet up to three conditions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chainlift.data.bins import Bins
from chainlift.policy.baselines import Baselines
from chainlift.policy.evaluator import PolicyEvaluator, compute_change, to_probabilities
from chainlift.stats.estimates import Estimate
from chainlift.stats.potential_outcomes import compute_uplift

_MIN_IMPROVEMENT = 0.02  # the relative increase in predicted gain that another condition must give
_MAX_TRAINING_ROWS = 15_000


@dataclass(frozen=True)
class Rule:
    arm: str
    conditions: list[str]
    matching_fraction: float  # the fraction of rows that meet them
    treated_fraction: float  # the fraction of those that the plan's spend covers
    gain: Estimate
    plan_gain: Estimate  # the full plan's, on the same rows
    lead: Estimate  # the full plan's gain less the rule's


def find_rule(
    evaluator: PolicyEvaluator, policy: np.ndarray, bins: Sequence[Bins], training_rows: np.ndarray
) -> Rule | None:
    """Fit the rule to the predictions of `training_rows`, which uses no outcome, and evaluate it on all rows."""
    if not to_probabilities(policy, len(evaluator.constraints.arms))[:, 1:].any():
        return None
    candidates = {text: (column.codes, is_met) for column in bins for text, is_met in column.list_conditions().items()}
    rows = training_rows[:: len(training_rows) // _MAX_TRAINING_ROWS + 1]
    if not candidates or not evaluator.weight[rows].any():
        return None
    indicators = np.array([is_met[codes[rows]] for codes, is_met in candidates.values()], dtype=np.float32)
    training = evaluator[rows]
    spend = float(training.weight @ compute_change(training.expected.cost, policy[rows]))
    gain, selected, arm = max(
        (*_search_conditions(training, indicators, arm, spend), arm)
        for arm in range(1, len(evaluator.constraints.arms))
    )
    if gain <= 0 or not selected:
        return None

    conditions = [list(candidates)[index] for index in sorted(set(selected))]
    mask = np.all([is_met[codes] for codes, is_met in map(candidates.__getitem__, conditions)], axis=0)
    if (unit := evaluator.constraints.unit) is not None:  # a unit meets the rule if half of its rows do
        mask = (2 * np.bincount(unit, mask) >= np.bincount(unit))[unit]
    baselines = Baselines(evaluator, policy)
    gains, treated_fraction = baselines.assign_arm(arm, mask)
    baseline, matches = baselines.compare("rule", gains), float(evaluator.sample.normalized_weight @ mask)
    reach = treated_fraction / (matches or 1)
    plan_gain = evaluator.estimate_total(baselines.gains)
    return Rule(evaluator.constraints.arms[arm], conditions, matches, reach, baseline.gain, plan_gain, baseline.lead)


def _search_conditions(
    evaluator: PolicyEvaluator, indicators: np.ndarray, arm: int, spend: float
) -> tuple[float, list[int]]:
    """Return the best predicted gain and its conditions. Matching rows are sampled to fit `spend` and the cap."""
    arm_index = np.full(len(evaluator.arm), arm)
    columns = [
        compute_uplift(evaluator.expected.gain, arm_index),
        compute_uplift(evaluator.expected.cost, arm_index),
        evaluator.constraints.get_unit_fractions(),
    ]
    weight = evaluator.weight * evaluator.constraints.allowed[:, arm]
    totals = (np.column_stack(columns) * weight[:, None]).astype(np.float32)

    def compute_gain(sums: np.ndarray) -> np.ndarray:
        gain, cost, units = sums.T.astype(np.float64)
        reach = np.divide(max(spend, 0), cost, out=np.ones_like(cost), where=cost > 0)
        return gain * np.minimum(reach, np.minimum(evaluator.constraints.caps[arm - 1] / units.clip(1e-9), 1))

    def find_best_pair(totals: np.ndarray) -> tuple[float, list[int]]:
        values = compute_gain(np.stack([((indicators * column) @ indicators.T).ravel() for column in totals.T], axis=1))
        return float(values.max()), list(divmod(int(values.argmax()), len(indicators)))

    # Pairs are searched jointly: greedy search fails, since the best single condition exactly uses up the spend.
    singles = compute_gain(indicators @ totals)
    pair = find_best_pair(totals)
    triples = [
        (value, [kept, *rest])
        for kept in pair[1]
        for value, rest in [find_best_pair(totals * indicators[kept, :, None])]
    ]
    best: tuple[float, list[int]] = float(compute_gain(totals.sum(axis=0, keepdims=True))[0]), []
    for candidate in ((float(singles.max()), [int(singles.argmax())]), pair, max(triples)):
        if candidate[0] > best[0] + _MIN_IMPROVEMENT * abs(best[0]):
            best = candidate
    return best
