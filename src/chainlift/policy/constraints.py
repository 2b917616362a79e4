"""The constraints of an allocation: the budget, caps, eligibility and assignment units of a table's rows."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from chainlift.config.options import Limits, Money, Roles
from chainlift.config.values import LabeledValue
from chainlift.data.arms import read_arm_labels
from chainlift.data.checks import read_unit_codes
from chainlift.data.dataset import sum_by_code
from chainlift.data.keys import are_ids_unique, hash_ids
from chainlift.data.label_matching import index_by_label
from chainlift.data.stages import Condition
from chainlift.decide.allocation import Plan, allocate, check_limits
from chainlift.decide.frontier import sweep
from chainlift.decide.hashed_random import PLAN, jitter_gains
from chainlift.errors import DataError
from chainlift.io.table import Table
from chainlift.policy.costs import CostModel, Payoffs, build_cost_model
from chainlift.policy.repeated_ids import Repeats, has_one_arm_per_unit
from chainlift.stats.estimates import Rows
from chainlift.stats.potential_outcomes import Outcomes, select_arm

ASSIGN_BY_ROW = "row"  # --assign-by


@dataclass(frozen=True)
class Constraints:
    arms: tuple[str, ...]
    roles: Roles
    money: Money
    limits: Limits  # with `assign_by` resolved: a column, or None
    cost_model: CostModel
    allowed: np.ndarray  # (rows, arms); the same for all rows of a unit, and always true for control
    fallback: np.ndarray  # (rows,): control, or another arm where a row's stratum never had control
    unit: np.ndarray | None  # (rows,): codes of the assignment units; None if rows are assigned separately
    keys: np.ndarray  # (rows,): hashes that determine random draws and tie-breaking
    budget: float | None
    caps: np.ndarray  # (arms - 1,)
    seed: int  # the salt of draws and ties

    def __getitem__(self, rows: Rows) -> "Constraints":
        unit = None if self.unit is None else self.unit[rows]
        arrays = {name: getattr(self, name)[rows] for name in ("cost_model", "allowed", "fallback", "keys")}
        return replace(self, unit=unit, **arrays)

    @property
    def objective(self) -> str:
        """What the plan maximises."""
        return "extra profit" if self.cost_model.in_money else f"extra {self.roles.funnel[-1]}"

    def get_unit_fractions(self) -> np.ndarray:
        """Return each row's fraction of its unit."""
        return np.ones(len(self.keys)) if self.unit is None else 1 / np.bincount(self.unit)[self.unit]

    def count_customers(self) -> int:
        """Return the row count, in which the averaged rows of an id count once."""
        return round(len(self.keys) * float(self.cost_model.exposure.mean()))

    def get_outlays(self, expected: Payoffs) -> np.ndarray:
        """Return each row's cost under each arm or, where arms are free, its fraction of an offer."""
        if self.cost_model.has_costs:
            return expected.cost
        return self.get_unit_fractions()[:, None] * (np.arange(len(self.arms)) > 0)

    def resolve(self, chosen: np.ndarray) -> np.ndarray:
        """Replace control in `chosen` by each row's fallback arm."""
        return np.where(chosen == 0, self.fallback, chosen)

    def substitute_fallback(self, by_arm: np.ndarray) -> np.ndarray:
        """Return `by_arm`, (rows, arms), with the value of each row's fallback arm in control's column."""
        if not self.fallback.any():
            return by_arm
        return np.column_stack([select_arm(by_arm, self.fallback), by_arm[:, 1:]])

    def compute_payoffs(self, outcomes: Outcomes) -> Payoffs:
        return Payoffs(*map(self.substitute_fallback, vars(self.cost_model.compute_payoffs(outcomes)).values()))

    def make_plan(self, expected: Payoffs, weight: np.ndarray | None = None, jitter: float = 0.0) -> Plan:
        """Allocate arms. `jitter` is the maximum fraction subtracted from each gain, and so from the totals."""
        plan = allocate(
            jitter_gains(expected.gain[:, 1:] - expected.gain[:, :1], self.keys, self.seed, jitter),
            budget=self.budget,
            min_roi=self.limits.min_roi,
            holdout=self.limits.holdout,
            explore=self.limits.explore,
            arms=self.arms[1:],
            **self._build_problem(expected.cost, weight),
        )
        return replace(plan, prices=replace(plan.prices, jitter=jitter))

    def find_nearest_plan(self, expected: Payoffs, weight: np.ndarray) -> np.ndarray:
        """Return each row's arm if the plan is infeasible: random draws are kept, and other rows offset them."""
        without_min_roi, unlimited_caps = replace(self.limits, min_roi=None), np.where(self.caps > 0, np.inf, 0)
        drawn = replace(self, budget=None, caps=unlimited_caps, limits=without_min_roi).make_plan(expected, weight)
        arm, is_planned, spent = drawn.arm, drawn.group == PLAN, weight * select_arm(expected.cost, drawn.arm)
        used = np.bincount(arm, weight * self.get_unit_fractions() * ~is_planned, len(self.arms))[1:]
        remaining = replace(self, caps=(self.caps - used).clip(0))[is_planned]
        surplus = expected.gain - (self.limits.min_roi or 0) * expected.cost
        budget = np.inf if self.budget is None else self.budget - spent[~is_planned].sum()
        plans = remaining.sweep(surplus[is_planned], expected.cost[is_planned], [budget], weight[is_planned])
        arm[is_planned] = next(plans)
        return arm

    def sweep(
        self, gain: np.ndarray, cost: np.ndarray, budgets: Iterable[float], weight: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield each row's arm at each budget, within the caps and without holdout or exploration."""
        return sweep(gain[:, 1:] - gain[:, :1], budgets=budgets, **self._build_problem(cost, weight))

    def _build_problem(self, cost: np.ndarray, weight: np.ndarray | None) -> dict[str, Any]:
        return {
            "cost": cost[:, 1:] - cost[:, :1],
            "fixed_spend": float(cost[:, 0].sum() if weight is None else weight @ cost[:, 0]),
            "caps": self.caps,
            "eligible": self.allowed[:, 1:],
            "groups": self.unit,
            "keys": self.keys,
            "weight": None if weight is None else weight.clip(1e-9),  # a row of weight 0 still gets an arm
            "random_state": self.seed,
        }


def build_constraints(
    table: Table,
    roles: Roles,
    arms: Sequence[str],
    money: Money,
    limits: Limits,
    support: np.ndarray | None,
    seed: int,
    repeats: Repeats | None = None,
) -> Constraints:
    """`support`, (rows, arms), marks the arms whose effects the experiment identifies; None for all.

    With `repeats`, each id gets one arm and one sending cost. Without it, rows are priced as they were logged.
    """
    if len(arms) < 2:
        raise DataError("A plan needs arms to choose from, and there is only one. Fit with --treatment and --control.")
    cost_model = build_cost_model(money, table, arms, roles.funnel, roles.value is not None)
    budget = _validate_budget(money, limits, cost_model)
    check_limits(limits.min_roi, limits.holdout, limits.explore)
    allowed = np.ones((len(table), len(arms)), dtype=bool) if support is None or limits.any_arm else support.copy()
    for arm, condition in _index_by_treated_arm(limits.eligible, arms, "--eligible").items():
        allowed[:, arm] &= Condition.parse(condition.name, table, "--eligible").evaluate(table)
    caps = np.full(len(arms) - 1, np.inf)
    for arm, cap in _index_by_treated_arm(limits.cap, arms, "--cap").items():
        caps[arm - 1] = cap.number

    unit_column = _find_unit_column(table, roles, limits)
    id_column = table.find_column(roles.id) if roles.id and table.has_column(roles.id) else None
    # --assign-by row, or --assign-by with the id column, already says how an id's rows combine.
    is_specified = limits.assign_by is not None and unit_column in (None, id_column)
    if repeats and id_column and not is_specified and not are_ids_unique(table, id_column):
        unit_column, customer = unit_column or id_column, read_unit_codes(table, id_column)
        if repeats == "mean":
            cost_model = replace(cost_model, exposure=1 / np.bincount(customer)[customer, None])
    unit = read_unit_codes(table, unit_column) if unit_column else None
    if unit is not None:
        allowed = (sum_by_code(unit, ~allowed) == 0)[unit]
        # A unit has one send cost: the mean over its members, divided among them.
        sending = sum_by_code(unit, np.broadcast_to(cost_model.sending, allowed.shape))
        cost_model = replace(cost_model, sending=(sending / np.bincount(unit)[:, None] ** 2)[unit])
    fallback = allowed.argmax(axis=1)
    allowed[np.arange(len(table)), fallback] = False
    allowed[:, 0] = True
    unit_fraction = None if unit is None else 1 / np.bincount(unit)[unit]
    counts = np.bincount(fallback, unit_fraction, len(arms))[1:].round()  # of the units that fall back on each arm
    if (counts > caps).any():
        arm = int((counts > caps).argmax())
        raise DataError(
            f"The cap of {caps[arm]:,.0f} on {arms[arm + 1]!r} cannot be met: {counts[arm]:,.0f} fall back on that "
            f"arm, since rows like them never got {arms[0]!r}. Raise the cap, or pass --any-arm."
        )
    if budget is not None and fallback.any():
        spend = select_arm(np.broadcast_to(cost_model.sending, allowed.shape), fallback).sum()
        if spend > budget * (1 + 1e-9):
            raise DataError(
                f"The budget of {budget:,.10g} cannot be met: {counts.sum():,.0f} customers keep an offer, for "
                f"{spend:,.10g}, since rows like them never got {arms[0]!r}. Raise it, or pass --any-arm."
            )
    keys, salt = hash_ids(table, unit_column or id_column), _derive_salt(limits.campaign, seed)
    limits, caps = replace(limits, assign_by=unit_column), caps - counts
    return Constraints(tuple(arms), roles, money, limits, cost_model, allowed, fallback, unit, keys, budget, caps, salt)


def _validate_budget(money: Money, limits: Limits, cost_model: CostModel) -> float | None:
    budget = None if money.budget == np.inf else money.budget
    if cost_model.has_costs and not cost_model.in_money and money.budget is None:
        raise DataError(
            "There are costs, but nothing to weigh them against. Pass --value or --worth to maximise profit, "
            "or --budget to get the most outcomes for that spend."
        )
    if budget is not None and not (money.cost or money.redemption_cost):
        raise DataError(
            f"--budget is {budget:,.12g}, but no arm has a cost. Pass --cost ARM=AMOUNT for each offer; "
            "a cost of 1 makes the budget a number of customers."
        )
    if limits.min_roi is not None and not (cost_model.in_money and cost_model.has_costs):
        raise DataError("--min-roi needs money on both sides. Pass --cost, and --value or --worth.")
    return budget


def _index_by_treated_arm[T](items: Iterable[LabeledValue[T]], arms: Sequence[str], option: str) -> dict[int, T]:
    values = index_by_label(items, arms, option)
    if 0 in values:
        raise DataError(
            f"{option} names the control, {arms[0]!r}, which any row may get. Limit the other arms instead."
        )
    return values


def _find_unit_column(table: Table, roles: Roles, limits: Limits) -> str | None:
    if limits.assign_by is not None:
        return None if limits.assign_by == ASSIGN_BY_ROW else table.find_column(limits.assign_by, "--assign-by")
    if roles.cluster and not table.has_column(roles.cluster):
        raise DataError(
            f"Arms are assigned by {roles.cluster!r}, as in the experiment, but the data lacks that column. "
            f"Add it, or pass --assign-by with another column or '{ASSIGN_BY_ROW}'."
        )
    if roles.cluster and roles.cluster == roles.id and roles.treatment and table.has_column(roles.treatment):
        # A customer who came back and got another arm was sent to, and paid for, each time.
        unit = read_unit_codes(table, roles.cluster)
        if not has_one_arm_per_unit(unit, read_arm_labels(table, roles.treatment)[0]):
            return None
    return roles.cluster and table.find_column(roles.cluster)


def _derive_salt(campaign: str | None, seed: int) -> int:
    """Return `seed` if there is no `campaign`; otherwise a 48-bit hash of both, which any JSON parser reads exactly."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{campaign}".encode()).digest()[:6]) if campaign else seed
