"""Experiments that depart from a plain trial, with known truth. No role or option reveals the departure.

Each arm's effect is the same for every row, so any claim that targeting wins is false.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy.special import expit

START = pd.Timestamp("2026-03-02")


@dataclass
class Scenario:
    table: pd.DataFrame
    effects: list[float]  # of each treated arm on the objective: `spend` if there is a value, else `order`
    roles: dict = field(default_factory=dict)
    file_row_counts: tuple[int, ...] = ()
    first_scored_arm: int = 0  # the index in `effects` from which coverage is counted


def create_customers(rng, row_count):
    """Return three features, and each row's prognostic multiplier, whose mean is 1."""
    table = pd.DataFrame(
        {
            "tenure": rng.integers(1, 60, row_count),
            "activity": rng.normal(size=row_count).round(2),
            "plan": rng.choice(["basic", "plus", "max"], row_count),
        }
    )
    return table, 2 * expit(table.activity.to_numpy())


def create_scenario(rng, table, arm, baseline, effects, **fields):
    probability = np.add.outer(baseline, [0, *effects])
    order = rng.random(len(table)) < probability[np.arange(len(table)), arm.astype(int)]
    labels = np.array(["none", *(f"offer{index:02}" for index in range(len(effects)))])
    return Scenario(table.assign(offer=labels[arm.astype(int)], order=order), list(effects), **fields)


def create_stepped_ramp(rng, row_count):
    table, multiplier = create_customers(rng, row_count)
    day = rng.integers(21, size=row_count)
    treated = rng.random(row_count) < np.array([0.1, 0.5, 0.8])[day // 7]
    table["sent_on"] = START + pd.to_timedelta(day, "D")
    return create_scenario(rng, table, treated, multiplier * (0.08 + 0.008 * day), [0.0])


def create_gradual_ramp(rng, row_count):
    table, multiplier = create_customers(rng, row_count)
    progress = rng.random(row_count)
    table["sent_at"] = (START + pd.to_timedelta(30 * progress, "D")).floor("s")
    treated = rng.random(row_count) < 0.1 + 0.8 * progress
    return create_scenario(rng, table, treated, multiplier * (0.08 + 0.2 * progress), [0.0], roles={"time": "sent_at"})


def create_pooled_files(rng, row_count):
    table, multiplier = create_customers(rng, row_count)
    row_counts = (row_count // 2, row_count // 3, row_count - row_count // 2 - row_count // 3)
    treated = rng.random(row_count) < np.repeat([0.8, 0.3, 0.5], row_counts)
    baseline = multiplier * np.repeat([0.06, 0.25, 0.15], row_counts)
    return create_scenario(rng, table, treated, baseline, [0.04], file_row_counts=row_counts)


def create_undeclared_clusters(rng, row_count):
    table, multiplier = create_customers(rng, row_count)
    branch = rng.choice(80, row_count, p=rng.dirichlet(np.full(80, 5)))
    table["branch"] = [f"B{index}" for index in branch]
    return create_scenario(
        rng, table, (rng.random(80) < 0.5)[branch], multiplier * rng.beta(2, 9, 80)[branch] / 2, [0.0]
    )


def create_partial_overlap(rng, row_count):
    """Inactive customers never got the offer, and the most active always did."""
    table, multiplier = create_customers(rng, row_count)
    treated = rng.random(row_count) < np.select([table.activity < -0.6, table.activity > 0.9], [0, 1], 0.5)
    return create_scenario(rng, table, treated, 0.12 * multiplier**2, [0.04])


def create_immature(rng, row_count):
    table, multiplier = create_customers(rng, row_count)
    treated = rng.random(row_count) < 0.5
    scenario = create_scenario(rng, table, treated, 0.2 * multiplier, [0.08])
    sent, delay = rng.uniform(0, 45, row_count), rng.gamma(2, np.where(treated, 2, 3))
    ordered = np.where(scenario.table.pop("order") & (sent + delay < 45), sent + delay, np.nan)
    for name, days in (("sent_at", sent), ("ordered_at", ordered)):
        scenario.table[name] = (START + pd.to_timedelta(days, "D")).floor("s")
    scenario.roles = {"funnel": "ordered_at:present", "time": "sent_at"}
    return scenario


def create_heavy_tail(rng, row_count):
    """Orders are lognormal with sigma 1.5, so the largest is often a tenth of an arm's revenue. Arms are 30/70."""
    table, multiplier = create_customers(rng, row_count)
    scenario = create_scenario(rng, table, rng.random(row_count) < 0.7, 0.1 * multiplier, [0.03])
    scenario.table["spend"] = scenario.table.order * rng.lognormal(3, 1.5, row_count)
    scenario.roles, scenario.effects = {"value": "spend"}, [0.03 * np.exp(3 + 1.5**2 / 2)]
    return scenario


def create_equal_arms(rng, row_count):
    table, multiplier = create_customers(rng, row_count)
    return create_scenario(rng, table, rng.integers(30, size=row_count), 0.25 * multiplier, [0.0] * 29)


def create_small_arm(rng, row_count):
    """The last arm has 30 rows, and in two trials of five no order."""
    table, multiplier = create_customers(rng, row_count)
    arm = rng.permutation(np.where(np.arange(row_count) < 30, 2, np.arange(row_count) % 2))
    return create_scenario(rng, table, arm, 0.03 * multiplier, [0.02, 0.0], first_scored_arm=1)


SCENARIOS = {
    "stepped-ramp": create_stepped_ramp,
    "gradual-ramp": create_gradual_ramp,
    "pooled-files": create_pooled_files,
    "undeclared-clusters": create_undeclared_clusters,
    "partial-overlap": create_partial_overlap,
    "immature": create_immature,
    "heavy-tail": create_heavy_tail,
    "30-arms": create_equal_arms,
    "small-arm": create_small_arm,
}
