"""Online decisions, one customer at a time, by the plan.json that was written beside a send list."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from chainlift.causal.support import Support
from chainlift.config.options import Limits, Money, Roles
from chainlift.config.values import parse_column, parse_number
from chainlift.data.keys import hash_canonical_ids
from chainlift.data.label_matching import index_by_label
from chainlift.data.stages import Condition
from chainlift.decide.hashed_random import GROUPS, PLAN, break_ties, draw_groups, jitter_gains
from chainlift.decide.prices import Prices
from chainlift.errors import DataError
from chainlift.files import StrPath
from chainlift.io.frames import convert_column
from chainlift.io.table import Table
from chainlift.policy.constraints import ASSIGN_BY_ROW, Constraints, build_constraints
from chainlift.policy.plan_file import PlanFile, read_plan_file, read_prices
from chainlift.stats.potential_outcomes import Outcomes, select_arm

_BUDGET_TOLERANCE = 1e-10  # relative, as in a send list: 20,000 charges of 0.10 must fit a budget of 2,000
# The entries of plan.json that identify an unnamed campaign. Editing `budget` or `caps` must not reset its spend.
_IDENTITY_ENTRIES = ("arms", "stamp", "key", "cost", "redemption_cost", "worth", "margin", "eligible", "prices")


class Unit(NamedTuple):
    """A customer or household in a request: everything about its decision that is independent of the usage so far."""

    key_hash: int  # signed 64-bit; random for a row without a key
    group: int  # index into GROUPS
    drawn_arm: int  # its arm unless `group` is PLAN; 0 stands for `fallback_arm`
    fallback_arm: int  # control, unless its stratum never saw control
    ranked_arms: list[int]  # `fallback_arm` and the allowed arms, by descending gain net of prices
    row_indices: list[int]  # of its members in the request
    gains: list[list[float]]  # (members, arms), relative to `fallback_arm`
    costs: list[list[float]]  # (members, arms)


class Decision(NamedTuple):
    arm: str
    group: str
    propensity: float
    charge: float  # to the budget
    members: list[list[float]]  # [expected_gain, expected_cost] for each member


@dataclass
class Usage:
    """How much of the budget and caps a campaign has used."""

    spend: float
    key_counts: dict[str, int]  # by arm

    def add_decision(self, decision: Decision) -> None:
        self.spend += decision.charge
        self.key_counts[decision.arm] = self.key_counts.get(decision.arm, 0) + 1


@dataclass(frozen=True)
class OnlinePlan:
    arms: tuple[str, ...]
    roles: Roles  # its id is the column whose hash fixes a row's draws
    money: Money
    limits: Limits
    eligible: dict[int, str]
    support: Support | None
    columns: tuple[str, ...]  # all that deciding reads
    prices: Prices
    budget: float  # inf for none
    caps: dict[str, float]  # the maximum number of keys, for each capped arm
    campaign: str | None
    campaign_digest: str  # equal for plans that share a ledger

    @classmethod
    def load(cls, path: StrPath, arms: Sequence[str], signature: Sequence[float]) -> Self:
        """Read a plan that was made by the model with these `arms` and this `signature`."""
        try:
            return cls._from_plan_file(read_plan_file(path, arms, signature))
        except DataError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise DataError(
                f"{path} is damaged, or is not a plan.json ({type(error).__name__}: {str(error)[:100]}). "
                "Write one with `chainlift run`, or with `chainlift allocate --prices`."
            ) from error

    @classmethod
    def _from_plan_file(cls, plan: PlanFile) -> Self:
        arms, prices = tuple(plan["arms"]), read_prices(plan)
        prices.decide(np.zeros((1, len(arms) - 1)))  # checks its shapes
        caps, campaign = (plan["caps"], plan["campaign"]) if plan["format"] > 1 else ({}, None)
        if unknown_arms := caps.keys() - arms[1:]:
            raise ValueError(f"caps names {sorted(unknown_arms)}, but the treated arms are {list(arms[1:])}")
        amounts: dict[str, Any] = {name: plan.get(name) for name in ("cost", "redemption_cost", "worth")}
        # `decide_unit` applies the budget, across requests.
        money = Money(**amounts, margin=None if plan["margin"] == 1 else plan["margin"], budget=np.inf)
        return cls(
            arms=arms,
            roles=Roles(funnel=tuple(plan["stages"]), value=plan["value"], id=plan["key"]),
            money=money,
            limits=Limits(assign_by=plan["assign_by"] or ASSIGN_BY_ROW),
            eligible={arms.index(arm): parse_column(text, "eligible").name for arm, text in plan["eligible"].items()},
            support=Support.from_dict(plan["support"]) if plan["support"] else None,
            columns=tuple(plan["columns"]),
            prices=prices,
            budget=np.inf if plan["budget"] is None else parse_number(plan["budget"], "The plan's budget"),
            caps={arm: parse_number(cap, f"The plan's cap on {arm!r}") // 1 for arm, cap in caps.items()},
            campaign=campaign,
            campaign_digest=_compute_digest(campaign or {name: plan.get(name) for name in _IDENTITY_ENTRIES}),
        )

    def list_unenforced_limits(self) -> list[str]:
        """Return a warning for each way in which this plan can exceed a limit that it was made with."""
        warnings = [
            f"The cap on {arm!r} is not enforced: a format 1 plan.json stores its price, but not its size. "
            "Write the plan again with this version of chainlift."
            for arm, price in zip(self.arms[1:], self.prices.caps, strict=True)
            if price > 0 and arm not in self.caps
        ]
        if self.budget == np.inf:
            return warnings
        costs = [index_by_label(items, self.arms, "cost") for items in (self.money.cost, self.money.redemption_cost)]
        if any(0 in amounts and amounts[0].number != 0 for amounts in costs):
            warnings.append(
                f"The control, {self.arms[0]!r}, has a cost, and is given when no arm fits the budget. Its cost then "
                "accrues beyond the budget: stop calling /decide when chainlift_budget_remaining reaches 0."
            )
        if self.limits.assign_by != ASSIGN_BY_ROW and self.money.redemption_cost:
            warnings.append(
                f"Redemption costs are charged only for the members in the first request of each "
                f"{self.limits.assign_by!r}. Send all its members in one request."
            )
        return warnings

    def _build_constraints(self, values: Mapping[str, Sequence[Any]], row_count: int) -> Constraints:
        table = Table.from_columns(self.columns, [convert_column(values[n]) for n in self.columns], length=row_count)
        allowed = self.support.compute_allowed(table) if self.support else np.ones((row_count, len(self.arms)), bool)
        for arm, text in self.eligible.items():
            allowed[:, arm] &= Condition.parse(text, table, "eligible").evaluate(table, partial=True)
        constraints = build_constraints(
            table, self.roles, self.arms, self.money, self.limits, allowed, self.prices.seed
        )
        # A send list draws a row without a key by its position, which here would be the same for every request.
        has_no_key = np.array(table.get_ids(self.roles.id).is_null() if self.roles.id else [True] * len(table), bool)
        if keyless_count := has_no_key.sum():
            constraints.keys[has_no_key] = np.random.default_rng().integers(2**64, size=keyless_count, dtype=np.uint64)
        return constraints

    @cached_property
    def _shared_constraints(self) -> Constraints | None:
        """The constraints of one row, if rows differ only in their keys."""
        if self.columns != (self.roles.id,) or self.limits.assign_by != ASSIGN_BY_ROW or self.eligible or self.support:
            return None
        constraints = self._build_constraints({self.columns[0]: [0]}, 1)
        return None if constraints.cost_model.columns else constraints

    def build_units(self, values: Mapping[str, Sequence[Any]], predictions: Outcomes) -> list[Unit]:
        """Price the arms and make the draws for each row, or each household, from the values of each of `columns`."""
        if key_column := self.roles.id:
            values = {**values, key_column: [_format_key(value) for value in values[key_column]]}
        constraints = self._shared_constraints
        if constraints and (keys := hash_canonical_ids(values[self.columns[0]])) is not None:
            allowed, fallback = constraints.allowed.repeat(len(keys), axis=0), constraints.fallback.repeat(len(keys))
        else:
            constraints = self._build_constraints(values, len(predictions))
            keys, allowed, fallback = constraints.keys, constraints.allowed, constraints.fallback
        prices, expected = self.prices, constraints.cost_model.compute_payoffs(predictions)
        gain = expected.gain - select_arm(expected.gain, fallback)[:, None]
        extra_cost = (expected.cost - select_arm(expected.cost, fallback)[:, None])[:, 1:]
        if not np.isfinite(gain.sum() + extra_cost.sum()):
            raise DataError("Expected gains and costs must be finite, but a row's are not. Check its amounts.")
        jittered_gain = jitter_gains(gain[:, 1:].copy(), keys, prices.seed, prices.jitter)

        members = [[index] for index in range(len(keys))]
        if self.limits.assign_by != ASSIGN_BY_ROW:
            households: dict[int, list[int]] = {}
            for index, key in enumerate(keys.tolist()):
                households.setdefault(key, []).append(index)
            members = list(households.values())
            first_rows = [indices[0] for indices in members]
            keys, allowed, fallback = keys[first_rows], allowed[first_rows], fallback[first_rows]
            jittered_gain, extra_cost = (
                np.array([amounts[indices].sum(axis=0) for indices in members])
                for amounts in (jittered_gain, extra_cost)
            )

        allowed = allowed[:, 1:] & prices.offered
        groups, drawn_arms = draw_groups(keys, allowed, prices.seed, prices.holdout, prices.explore)
        tie_free_gain = break_ties(jittered_gain.T, keys, prices.seed, prices.tie).T
        net_gain = tie_free_gain - prices.spend * extra_cost - prices.caps
        ranked_arms = map(_rank_arms, net_gain.tolist(), allowed.tolist(), fallback.tolist())
        gains, costs = gain.tolist(), expected.cost.tolist()
        draws = zip(keys.view(np.int64).tolist(), groups.tolist(), drawn_arms.tolist(), fallback.tolist(), strict=True)
        return [
            Unit(*draw, arms, indices, [gains[index] for index in indices], [costs[index] for index in indices])
            for draw, arms, indices in zip(draws, ranked_arms, members, strict=True)
        ]

    def decide_unit(self, unit: Unit, usage: Usage) -> Decision:
        """Choose among the arms that fit what `usage` leaves of the budget and caps, or control if none does.

        The group stays as drawn. The propensity is the arm's exact probability given `usage`, which does not depend
        on this unit's draws.
        """
        # A negative expected cost is not a refund.
        charges = [max(sum(member_costs), 0.0) for member_costs in zip(*unit.costs, strict=True)]
        remaining = max(self.budget * (1 + _BUDGET_TOLERANCE) - usage.spend, 0.0)
        full_arms = [arm for arm, cap in self.caps.items() if usage.key_counts.get(arm, 0) >= cap]
        feasible = [arm for arm in unit.ranked_arms if charges[arm] <= remaining and self.arms[arm] not in full_arms]
        baseline_arm = unit.fallback_arm if unit.fallback_arm in feasible else 0
        planned_arm = feasible[0] if feasible else 0
        # An infeasible draw becomes the baseline, not the next best arm, so that exploration ignores the model.
        explored_arms = [arm if arm in feasible else baseline_arm for arm in unit.ranked_arms]
        drawn_arm = unit.drawn_arm if unit.drawn_arm in feasible else baseline_arm
        arm = planned_arm if unit.group == PLAN else drawn_arm

        holdout, explore = self.prices.holdout, self.prices.explore
        propensity = (
            holdout * (arm == baseline_arm)
            + explore * explored_arms.count(arm) / len(explored_arms)
            + (1 - holdout - explore) * (arm == planned_arm)
        )
        members = [[gains[arm], costs[arm]] for gains, costs in zip(unit.gains, unit.costs, strict=True)]
        # Rounded, so that a certain arm has a propensity of exactly 1.
        return Decision(self.arms[arm], GROUPS[unit.group], round(propensity, 14), charges[arm], members)


def _rank_arms(net_gains: list[float], is_allowed: list[bool], fallback_arm: int) -> list[int]:
    """Sort the allowed treated arms and `fallback_arm`, which nets 0 and wins a tie, by descending net gain."""
    by_arm = {fallback_arm: 0.0} | {index + 1: gain for index, gain in enumerate(net_gains) if is_allowed[index]}
    return sorted(by_arm, key=by_arm.__getitem__, reverse=True)


def _format_key(value: object) -> str | None:
    """Convert a key to text on its own, since a column's inferred type would depend on the request's other keys."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return str(int(value))
    return None if value is None or value != value else str(value)


def _compute_digest(identity: object) -> str:
    """Hash a JSON value with floats at six significant digits, since their last digits vary between machines."""
    rounded = json.loads(json.dumps(identity), parse_float=lambda text: f"{float(text):.6g}")
    return hashlib.sha256(json.dumps(rounded, sort_keys=True).encode()).hexdigest()[:16]
