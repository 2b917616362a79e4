"""A plan's shadow prices, as a decision rule for one customer at a time."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from chainlift.decide.hashed_random import PLAN, break_ties, compute_propensity, draw_groups, jitter_gains
from chainlift.decide.problem import Problem, aggregate_groups, build_problem
from chainlift.errors import DataError


class Decisions(NamedTuple):
    arm: np.ndarray
    group: np.ndarray  # indices into draws.GROUPS
    propensity: np.ndarray


@dataclass(frozen=True)
class Prices:
    """Assign each customer the arm that maximizes gain - spend * cost - caps[arm], if that is positive."""

    spend: float  # the budget's shadow price: the marginal gain per unit of spend; a minimum ROI raises it
    caps: tuple[float, ...]  # each treated arm's shadow price: the marginal gain from raising its cap by one
    offered: tuple[bool, ...]  # False for an arm with a cap of zero
    tie: float  # the maximum fraction of a gain that tie-breaking adds
    seed: int
    holdout: float
    explore: float
    jitter: float = 0.0  # the maximum fraction of a row's gain that jitter subtracts before tie-breaking

    def __post_init__(self) -> None:
        object.__setattr__(self, "caps", tuple(self.caps))
        object.__setattr__(self, "offered", tuple(self.offered))

    def decide(
        self,
        gain: ArrayLike,
        cost: ArrayLike | None = None,
        *,
        eligible: ArrayLike | None = None,
        keys: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Decisions:
        """Decide each row, or group of rows, independently. Arguments are as for `allocate`; results are (rows,)."""
        rows = build_problem(gain, cost, eligible=eligible, keys=keys)
        if len(rows.caps) != len(self.caps):
            raise DataError(f"gain must have a column for each of {len(self.caps)} treated arms, not {len(rows.caps)}.")
        rows = replace(rows, gain=jitter_gains(rows.gain.copy(), rows.get_keys(), self.seed, self.jitter))
        units, unit_index = aggregate_groups(rows, groups)
        policy_arm, eligible = self.select_best_arms(units), self.get_eligibility(units)
        group, drawn_arm = draw_groups(units.get_keys(), eligible, self.seed, self.holdout, self.explore)
        arm = np.where(group == PLAN, policy_arm, drawn_arm)
        propensity = compute_propensity(arm, policy_arm, eligible, self.holdout, self.explore)
        return Decisions(arm[unit_index], group[unit_index], propensity[unit_index])

    def get_eligibility(self, units: Problem) -> np.ndarray:
        return np.broadcast_to(self.offered, units.gain.shape) & (True if units.eligible is None else units.eligible)

    def select_best_arms(self, units: Problem) -> np.ndarray:
        """Return the arm that each unit gets in the PLAN group."""
        gain = break_ties(units.gain.T, units.get_keys(), self.seed, self.tie).T
        net_value = np.where(self.get_eligibility(units), gain - self.spend * units.cost - self.caps, -np.inf)
        return np.where(net_value.max(axis=1) > 0, net_value.argmax(axis=1) + 1, 0)
