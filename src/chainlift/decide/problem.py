"""The allocation problem, built from validated arrays: one budget, a cap per arm and at most one arm per unit."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from chainlift.decide.hashed_random import break_ties
from chainlift.errors import DataError

_BUDGET_TOLERANCE = 1e-10  # lets 20,000 sends at 0.10 fit a budget of 2,000


@dataclass(frozen=True)
class Problem:
    gain: np.ndarray  # (units, treated arms)
    cost: np.ndarray  # (treated arms,) or (units, treated arms)
    budget: float  # inf for none
    caps: np.ndarray  # (treated arms,), inf for none
    eligible: np.ndarray | None
    weight: np.ndarray | None
    keys: np.ndarray | None  # None for the units' indices
    seed: int

    def __len__(self) -> int:
        return len(self.gain)

    @property
    def has_caps(self) -> bool:
        return bool(np.isfinite(self.caps).any())

    def get_keys(self) -> np.ndarray:
        return np.arange(len(self), dtype=np.uint64) if self.keys is None else self.keys

    def get_weights(self) -> np.ndarray:
        return np.ones(len(self)) if self.weight is None else self.weight

    def take(self, indices: np.ndarray) -> Self:
        """Return the subproblem over the units at `indices`, with the same budget and caps."""
        return replace(
            self,
            gain=self.gain.take(indices, axis=0),
            cost=self.cost if self.cost.ndim == 1 else self.cost.take(indices, axis=0),
            eligible=None if self.eligible is None else self.eligible.take(indices, axis=0),
            weight=None if self.weight is None else self.weight[indices],
            keys=indices.astype(np.uint64) if self.keys is None else self.keys[indices],
        )

    def build_options(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the gain, with ties broken and -inf where ineligible, and the cost: (arms, units), control first."""
        gain, cost = np.zeros((2, len(self.caps) + 1, len(self)))
        gain[1:], cost[1:] = self.gain.T, np.atleast_2d(self.cost).T
        gain[1:] = break_ties(gain[1:], self.get_keys(), self.seed)
        if self.eligible is not None:
            gain[1:][~self.eligible.T] = -np.inf
        return gain, cost

    def compute_totals(self, arm: np.ndarray) -> tuple[float, float]:
        """Return the gain and the spend of an assignment."""
        treated = np.flatnonzero(arm)
        column, weight = arm[treated] - 1, self.get_weights()[treated]
        cost = self.cost[column] if self.cost.ndim == 1 else self.cost[treated, column]
        return float((self.gain[treated, column] * weight).sum()), float((cost * weight).sum())

    def is_within_budget(self, arm: np.ndarray) -> bool:
        return self.compute_totals(arm)[1] <= self.budget

    def count_arms(self, arm: np.ndarray) -> np.ndarray:
        """Return the weighted count of units in each treated arm."""
        return np.bincount(arm, self.weight, len(self.caps) + 1)[1:]


@dataclass(frozen=True)
class Solution:
    """An assignment within the caps, and within the budget if a feasible one was found."""

    arm: np.ndarray
    gain: float
    spend: float
    bound: float
    budget_price: float  # shadow price
    cap_prices: np.ndarray  # (treated arms,) shadow prices


def compute_net_value(gain: np.ndarray, cost: np.ndarray, budget_price: float, cap_prices: np.ndarray) -> np.ndarray:
    """Return each option's Lagrangian value (arms, units): its gain minus the shadow cost of the budget and the cap."""
    net_value = gain - budget_price * cost
    net_value[1:] -= cap_prices[:, None]
    return net_value


def compute_budget_slack(problem: Problem, budgets: ArrayLike, fixed_spend: float) -> np.ndarray:
    """Return each budget minus `fixed_spend`, plus a tolerance for rounding error in sums."""
    budgets = _as_floats("budget", budgets)
    _require_all("budget", budgets, budgets > -np.inf, "a number")
    # Negative costs can cancel positive ones, so a sum's rounding error can be large relative to a budget near zero.
    savings = -problem.cost.min(initial=0.0) * (len(problem) if problem.weight is None else problem.weight.sum())
    return budgets - _as_finite("fixed_spend", fixed_spend) + _BUDGET_TOLERANCE * np.abs(budgets) + 1e-14 * savings


def build_problem(
    gain: ArrayLike,
    cost: ArrayLike | None,
    *,
    caps: ArrayLike | None = None,
    eligible: ArrayLike | None = None,
    keys: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    seed: int = 0,
) -> Problem:
    """Validate the arguments of `allocate`, and return the problem over rows, with an infinite budget."""
    gain = _as_finite("gain", gain)
    if gain.ndim != 2 or not gain.shape[1]:
        raise DataError(f"gain must have shape (rows, treated arms), not {gain.shape}. Give one offer as one column.")
    per_row, per_arm = gain.shape[:1], gain.shape[1:]
    cost = np.zeros(per_arm) if cost is None else _check_shape("cost", _as_finite("cost", cost), per_arm, gain.shape)
    if eligible is not None:
        eligible = _check_shape("eligible", np.asarray(eligible), gain.shape)
        if eligible.dtype != bool:
            _require_all("eligible", eligible, (eligible == 0) | (eligible == 1), "True or False")
            eligible = eligible.astype(bool)
    if weight is not None:
        weight = _check_shape("weight", _as_finite("weight", weight), per_row)
        _require_all("weight", weight, weight > 0, "above 0")
    if keys is not None:
        keys = _check_shape("keys", np.asarray(keys), per_row)
        if keys.dtype.kind not in "iu":
            raise DataError(f"keys must be integers, not {keys.dtype}. Hash the ids to 64 bits first.")
        keys = keys.astype(np.uint64, copy=False)
    caps = np.full(per_arm, np.inf) if caps is None else _check_shape("caps", _as_floats("caps", caps), per_arm)
    _require_all("caps", caps, caps >= 0, "0 or more (inf for no cap)")
    caps = np.floor(caps) if weight is None else caps
    if (caps == 0).any():
        eligible = np.broadcast_to(caps > 0, gain.shape) & (True if eligible is None else eligible)
    return Problem(gain, cost, np.inf, caps, eligible, weight, keys, int(seed))


def aggregate_groups(rows: Problem, groups: ArrayLike | None) -> tuple[Problem, np.ndarray | slice]:
    """Return the problem over units, and the index that expands a per-unit array to a per-row array."""
    rows = replace(rows, caps=np.where(rows.caps > 0, rows.caps, np.inf))  # `eligible` already enforces a cap of zero
    if groups is None:
        return rows, slice(None)
    labels = _check_shape("groups", np.asarray(groups), (len(rows),))
    _require_all("groups", labels, (labels == labels) & (labels != None), "present")  # noqa: E711  (elementwise)
    unique_labels, unit = np.unique(labels.astype(str) if labels.dtype == object else labels, return_inverse=True)
    weight = None if rows.weight is None else np.bincount(unit, rows.weight) / np.bincount(unit)
    relative_weight = 1.0 if weight is None else rows.get_weights() / weight[unit]

    def sum_by_unit(amounts: np.ndarray) -> np.ndarray:
        columns = np.broadcast_to(amounts, rows.gain.shape).T
        return np.column_stack([np.bincount(unit, column * relative_weight) for column in columns])

    keys = np.full(len(unique_labels), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(keys, unit, rows.get_keys())
    eligible = None if rows.eligible is None else sum_by_unit(~rows.eligible) == 0
    gain, cost = sum_by_unit(rows.gain), sum_by_unit(rows.cost)
    return replace(rows, gain=gain, cost=cost, eligible=eligible, weight=weight, keys=keys), unit


def _as_floats(name: str, values: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} must be an array of numbers: {error}") from error


def _as_finite(name: str, values: ArrayLike) -> np.ndarray:
    array = _as_floats(name, values)
    _require_all(name, array, np.isfinite(array), "finite")
    return array


def _check_shape(name: str, array: np.ndarray, *shapes: tuple[int, ...]) -> np.ndarray:
    if array.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise DataError(f"{name} must have shape {expected}, not {array.shape}. Match gain's rows and treated arms.")
    return array


def _require_all(name: str, array: np.ndarray, is_valid: np.ndarray, rule: str) -> None:
    if not is_valid.all():
        invalid = np.argwhere(~np.atleast_1d(is_valid))
        example = f"such as {np.atleast_1d(array)[tuple(invalid[0])]} at {invalid[0].tolist()}"
        raise DataError(f"{name} must be {rule}, but {len(invalid):,} of its values are not, {example}. Correct them.")
