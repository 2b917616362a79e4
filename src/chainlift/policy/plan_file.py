"""The keys of plan.json, and its one writer and reader."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from chainlift.causal.support import Support
from chainlift.config.validation import validate_type
from chainlift.config.values import LabeledValue
from chainlift.data.label_matching import index_by_label
from chainlift.data.stages import Condition
from chainlift.decide.prices import Prices
from chainlift.errors import DataError
from chainlift.files import StrPath
from chainlift.io.table import Table
from chainlift.policy.constraints import Constraints

Signature = Sequence[float] | None  # of the model; None for a plan from scores

PLAN_FORMAT = 2
# The attribute of `Prices` that each key of the entry "prices" stores.
_PRICE_FIELDS = {key: key for key in ("spend", "caps", "offered", "tie", "seed", "holdout", "explore")}
_PRICE_FIELDS["blur"] = "jitter"


class PlanFile(TypedDict):
    """Amounts are keyed by arm or stage, and stored as they were typed. Format 1 lacks `caps` and `campaign`."""

    format: int
    maximises: str
    arms: Sequence[str]
    stages: Sequence[str]
    value: str | None
    stamp: Signature
    cost: dict[str, str | float]
    redemption_cost: dict[str, str | float]
    worth: dict[str, str | float]
    margin: float
    budget: float | None
    caps: NotRequired[dict[str, float]]
    campaign: NotRequired[str | None]
    eligible: dict[str, str]
    support: dict[str, Any] | None  # `Support.to_dict`
    assign_by: str | None
    key: str | None  # the column whose hash determines a row's random draws
    columns: list[str]  # all that a decision reads
    prices: dict[str, Any]


def build_plan_file(
    prices: Prices, table: Table, constraints: Constraints, support: Support | None, signature: Signature
) -> PlanFile:
    """Return the plan.json of the send list for `table`."""
    roles, money, limits, cost_model = constraints.roles, constraints.money, constraints.limits, constraints.cost_model

    def key_by_label[T](items: Iterable[LabeledValue[T]], labels: Sequence[str] = constraints.arms) -> dict[str, T]:
        return {labels[index]: value for index, value in index_by_label(items, labels, "").items()}

    def format_values(items: Iterable[LabeledValue], labels: Sequence[str] = constraints.arms) -> dict[str, Any]:
        return {label: str(value) for label, value in key_by_label(items, labels).items()}

    support, id_column = None if limits.any_arm else support, roles.id and table.find_column(roles.id)
    key = limits.assign_by or id_column
    conditions = [Condition.parse(rule.name, table, "--eligible") for rule in key_by_label(limits.eligible).values()]
    columns = [*filter(None, [key]), *cost_model.columns, *(condition.column for condition in conditions)]
    columns += support.find_columns(table) if support else []
    # The service counts a repeated id once by itself, and would add up the rows of a unit.
    is_averaged_id = limits.assign_by == id_column and (cost_model.exposure != 1).any()
    return PlanFile(
        format=PLAN_FORMAT,
        maximises=constraints.objective,
        arms=constraints.arms,
        stages=roles.funnel,
        value=roles.value,
        stamp=signature,
        cost=format_values(money.cost),
        redemption_cost=format_values(money.redemption_cost),
        worth=format_values(money.worth, roles.funnel),
        margin=cost_model.margin,
        budget=constraints.budget,
        caps={arm: int(cap.number) for arm, cap in key_by_label(limits.cap).items()},
        campaign=limits.campaign,
        eligible=format_values(limits.eligible),
        support=support.to_dict() if support else None,
        assign_by=None if is_averaged_id else limits.assign_by,
        key=key,
        columns=list(dict.fromkeys(columns)),
        prices={key: getattr(prices, name) for key, name in _PRICE_FIELDS.items()},
    )


def read_prices(plan: PlanFile) -> Prices:
    return Prices(**{_PRICE_FIELDS[key]: value for key, value in plan["prices"].items()})


def read_plan_file(path: StrPath, arms: Sequence[str], signature: Sequence[float]) -> PlanFile:
    """Raise DataError unless the plan is for the model with these `arms` and `signature`; other errors mean damage."""
    plan = json.loads(Path(path).expanduser().read_bytes())
    if plan["format"] > PLAN_FORMAT:
        raise DataError(
            f"{path} has format {plan['format']}, and this chainlift reads up to {PLAN_FORMAT}. Upgrade it."
        )
    validate_type(plan, PlanFile, "an entry")
    if plan["arms"] != list(arms) or not (plan["stamp"] and np.allclose(plan["stamp"], signature, 1e-4, 1e-7)):
        raise DataError(
            f"{path} was made with another model, so its prices would not keep the budget. Export that model, "
            "or write a plan for this one with `chainlift allocate MODEL DATA --prices plan.json`."
        )
    return plan
