"""Policies that need no model, at the measured spend of the policy that they are compared with."""

from dataclasses import dataclass

import numpy as np

from chainlift.data.dataset import sum_by_code
from chainlift.policy.evaluator import PolicyEvaluator, compute_change, to_probabilities
from chainlift.stats.estimates import Estimate


@dataclass(frozen=True)
class BaselineComparison:
    """A baseline at the plan's spend. `lead` is the paired difference: the plan's gain minus the baseline's."""

    name: str
    gain: Estimate
    lead: Estimate


class Baselines:
    def __init__(self, evaluator: PolicyEvaluator, policy: np.ndarray) -> None:
        self._evaluator, self._policy = evaluator, policy
        self.gains = evaluator.compute_gains(policy)
        self._predicted_costs = compute_change(evaluator.expected.cost, policy)
        self._measured_costs = compute_change(evaluator.score_payoffs.cost, policy)

    def compare(self, name: str, gains: np.ndarray) -> BaselineComparison:
        """Pair another policy's per-row `gains` with this one's."""
        estimate_total = self._evaluator.estimate_total
        return BaselineComparison(name, estimate_total(gains), estimate_total(self.gains - gains))

    def assign_arm(self, arm: int, mask: np.ndarray | bool = True) -> tuple[np.ndarray, float]:
        """Assign `arm` at random within `mask`, at equal spend. Return the gains and the fraction treated."""
        evaluator, constraints = self._evaluator, self._evaluator.constraints
        treated = arm * (mask & constraints.allowed[:, arm])
        unit_count = float(evaluator.weight @ ((treated > 0) * constraints.get_unit_fractions()))
        max_scale = min(1 - constraints.limits.holdout, constraints.caps[arm - 1] / unit_count if unit_count else 1.0)
        gains, scale = self._scale_to_spend(treated, max_scale, max_scale)
        return gains, scale * float(evaluator.sample.normalized_weight @ (treated > 0))

    def shuffle_arms(self) -> np.ndarray:
        """Assign each fold's mix of arms at random, and return the gains."""
        evaluator, allowed = self._evaluator, self._evaluator.constraints.allowed
        assigned, available = (
            sum_by_code(evaluator.folds, evaluator.weight[:, None] * array[:, 1:])
            for array in (to_probabilities(self._policy, allowed.shape[1]), allowed)
        )
        shuffled = np.zeros(allowed.shape)  # control's column does not enter differences from control
        shuffled[:, 1:] = (assigned / available.clip(1e-300))[evaluator.folds] * allowed[:, 1:]
        shuffled /= np.maximum(shuffled.sum(axis=1, keepdims=True), 1)
        return self._scale_to_spend(shuffled, 1.0, 1 / (float(shuffled.sum(axis=1).max()) or 1))[0]

    def _scale_to_spend(self, baseline: np.ndarray, default_scale: float, max_scale: float) -> tuple[np.ndarray, float]:
        """Scale the treatment probabilities of `baseline`; by `default_scale` if it costs no more than control."""
        evaluator, row_fraction = self._evaluator, self._evaluator.sample.normalized_weight
        gains = evaluator.compute_gains(baseline)
        own_predicted, own_measured = self._predicted_costs, self._measured_costs
        predicted = compute_change(evaluator.expected.cost, baseline)
        measured = compute_change(evaluator.score_payoffs.cost, baseline)
        is_measurable = row_fraction @ measured > 0 and row_fraction @ own_measured > 0
        cost = row_fraction @ (measured if is_measurable else predicted)
        target = row_fraction @ (own_measured if is_measurable else own_predicted)
        if cost <= 0:
            return default_scale * gains, default_scale
        scale = float(np.clip(target / cost, 0, max_scale))
        if not is_measurable or scale == max_scale:
            return scale * gains, scale
        # The delta method: `scale` is estimated from the same redemptions as the gains.
        residual = own_measured - own_predicted - scale * (measured - predicted)
        return scale * gains + (row_fraction @ gains) / cost * (residual - row_fraction @ residual), scale
