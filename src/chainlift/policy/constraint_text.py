"""The constraints of a plan in words, with amounts as they were typed."""

import numpy as np

from chainlift.data.label_matching import index_by_label
from chainlift.policy.constraints import Constraints
from chainlift.quoting import quote_label


def describe_constraints(constraints: Constraints) -> list[str]:
    """Return one short phrase for each cost, worth and limit."""
    arms, money, limits, cost_model = constraints.arms, constraints.money, constraints.limits, constraints.cost_model
    names, lines = [quote_label(arm) for arm in arms], []
    costs_by_event = {
        "to send": index_by_label(money.cost, arms, "--cost"),
        "on redemption": index_by_label(money.redemption_cost, arms, "--redemption-cost"),
    }
    for arm, name in enumerate(names if cost_model.has_costs else ()):
        phrases = [f"{costs[arm]} {event}" for event, costs in costs_by_event.items() if arm in costs]
        lines.append(f"{name} costs {' and '.join(phrases) or 'nothing'}")
    for stage, worth in index_by_label(money.worth, constraints.roles.funnel, "--worth").items():
        lines.append(f"{quote_label(constraints.roles.funnel[stage])} is worth {worth}")
    lines += [f"margin {cost_model.margin:.4g}"] * cost_model.in_money
    lines.append("no budget" if constraints.budget is None else f"budget {constraints.budget:,.12g}")
    lines += [f"at most {cap} get {names[arm]}" for arm, cap in index_by_label(limits.cap, arms, "--cap").items()]
    for arm, condition in index_by_label(limits.eligible, arms, "--eligible").items():
        lines.append(f"{names[arm]} only where {condition}")
    lines += [] if limits.min_roi is None else [f"ROI at least {limits.min_roi:g}"]
    if row_count := np.count_nonzero(constraints.fallback):
        lines.append(f"{row_count:,} rows of a kind that never saw {names[0]} fall back on the first arm that they did")
    lines += [f"one arm for each {limits.assign_by}"] * bool(limits.assign_by)
    lines += [f"{100 * limits.holdout:g}% held out"] * bool(limits.holdout)
    lines += [f"{100 * limits.explore:g}% exploring"] * bool(limits.explore)
    return [*lines, f"campaign {limits.campaign}"] if limits.campaign else lines
