"""A simulated coupon campaign whose true effects are known."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
from scipy.special import expit, logit, softmax

from chainlift.config.options import SeedOptions, SimulationOptions, parse_options
from chainlift.config.signatures import expand_options
from chainlift.data.arms import MAX_ARMS
from chainlift.data.dataset import MAX_STAGES
from chainlift.errors import DataError
from chainlift.keywords import SeededSimulationKeywords, SimulationKeywords
from chainlift.progress import track_progress

_CHUNK_ROWS, _CHUNK_VALUES = 250_000, 20_000_000
_CHANNELS = np.array(["app", "web", "store"])
_CITY_COUNT = 80


@dataclass(frozen=True)
class Simulation:
    """A simulated experiment's table, and its ground truth."""

    table: pa.Table
    arms: tuple[str, ...]  # in the order that a model gives them
    stages: tuple[str, ...]
    features: tuple[str, ...]
    funnel: np.ndarray  # each row's true probability of each stage under each arm, (rows, arms, stages)
    value: np.ndarray  # its true expected spend under each arm, (rows, arms)
    propensity: np.ndarray  # its probability of receiving each arm, (rows, arms)

    def with_truth(self) -> pa.Table:
        """Return the table with a column true_<stage>_<arm> for each true probability."""
        table = self.table
        for arm, stage in np.ndindex(self.funnel.shape[1:]):
            name = f"true_{self.stages[stage]}_{self.arms[arm]}"
            table = table.append_column(name, pa.array(self.funnel[:, arm, stage]))
        return table


@expand_options
def simulate(rows: int = 50_000, *, seed: int | None = 0, **options: Unpack[SimulationKeywords]) -> Simulation:
    """Simulate a coupon campaign whose true effects are known.

    Args:
        rows: The number of customers.
        seed: The random seed; None draws a new one.

    >>> chainlift.simulate(1_000, arms=2).funnel.shape  # true probabilities, (rows, arms, stages)
    (1000, 2, 2)
    """
    (campaign,) = parse_options(options, SimulationOptions)
    _validate_ranges(campaign, rows)
    return draw_campaign(campaign, rows, np.random.default_rng(seed))


def simulate_in_batches(rows: int, **options: Unpack[SeededSimulationKeywords]) -> Iterator[Simulation]:
    """Simulate `rows` rows in batches, to bound memory."""
    campaign, seed_options = parse_options(options, SimulationOptions, SeedOptions)
    _validate_ranges(campaign, rows)
    rng, width = np.random.default_rng(seed_options.seed or 0), campaign.noise + 3 * campaign.arms * campaign.stages
    size = max(min(_CHUNK_ROWS, _CHUNK_VALUES // width) // campaign.household, 1) * campaign.household
    starts = track_progress("Simulating", range(0, rows, size), -(-rows // size))
    return (draw_campaign(campaign, min(size, rows - start), rng, start) for start in starts)


def draw_campaign(campaign: SimulationOptions, rows: int, rng: np.random.Generator, start: int = 0) -> Simulation:
    household_id = np.arange(rows) // campaign.household
    columns, latent = _draw_customers(rows, rng)
    columns |= {f"noise{index + 1}": rng.normal(size=rows).round(3) for index in range(campaign.noise)}
    features = tuple(columns)
    if campaign.household > 1:
        latent["intent"] += 0.8 * rng.normal(size=household_id[-1] + 1)[household_id]
        columns["household"] = household_id + start // campaign.household + 1

    funnel = _compute_funnel(campaign, latent)
    order_value = np.exp(3.7 + 0.4 * latent["wealth"])[:, None] * (1 + 0.1 * campaign.effect * _compute_doses(campaign))
    propensity = _compute_propensity(campaign, latent["recency"])[household_id * campaign.household]
    arm = (propensity[:, :-1].cumsum(axis=1) < rng.random((household_id[-1] + 1, 1))[household_id]).sum(axis=1)
    reached = rng.random((rows, 1)) < funnel[np.arange(rows), arm]

    arms = ("none", *(f"coupon_{letter}" for letter in _build_labels(campaign.arms - 1)))
    early_stages = ("click", "view", "cart", *(f"step{number}" for number in range(4, campaign.stages)))
    stages = (*early_stages[: campaign.stages - 1], "order")
    if campaign.arms > 1:
        columns["offer"] = pa.array(arms).take(arm)
    columns |= {stage: reached[:, index].astype(np.int8) for index, stage in enumerate(stages)}
    columns["spend"] = (reached[:, -1] * order_value[np.arange(rows), arm] * rng.gamma(6, 1 / 6, rows)).round(2)
    table = pa.table({"customer_id": np.arange(rows) + start + 1, **columns})
    return Simulation(table, arms, stages, features, funnel, funnel[:, :, -1] * order_value, propensity)


def _compute_doses(campaign: SimulationOptions) -> np.ndarray:
    return np.linspace(0, 1, campaign.arms) ** 0.7


def _compute_funnel(campaign: SimulationOptions, latent: dict[str, np.ndarray]) -> np.ndarray:
    intent, lapsed, bargain = (latent[name][:, None] for name in ("intent", "lapsed", "bargain"))
    dose = campaign.effect * _compute_doses(campaign)
    click = expit(logit(0.22) + 0.6 * intent + campaign.variety * dose * (0.15 + 0.8 * lapsed + 1.7 * bargain))
    order = expit(logit(0.3) + 0.5 * intent + campaign.variety * dose * (-0.15 + 0.9 * lapsed - 0.55 * bargain))
    # The probability of an order given a click is factored evenly over the later stages.
    powers = np.linspace(0, 1, campaign.stages) if campaign.stages > 1 else np.ones(1)
    funnel = click[:, :, None] * order[:, :, None] ** powers
    constant_uplift = max(1 - campaign.variety, 0) * dose[:, None] * (0.08 - 0.05 * powers)
    return np.minimum.accumulate((funnel + constant_uplift).clip(0, 1), axis=2)


def _compute_propensity(campaign: SimulationOptions, recency: np.ndarray) -> np.ndarray:
    odds = np.ones(campaign.arms)
    if campaign.control_share is not None and campaign.arms > 1:
        odds[0] = (campaign.arms - 1) * campaign.control_share / (1 - campaign.control_share)
    return softmax(np.log(odds) + campaign.targeting * np.outer(recency, np.linspace(0, 1, campaign.arms)), axis=1)


def _validate_ranges(campaign: SimulationOptions, rows: int) -> None:
    ranges = {"rows": (1, 10**10), "arms": (1, MAX_ARMS), "stages": (1, MAX_STAGES), "household": (1, 1000)}
    for name, (low, high) in (ranges | {"noise": (0, 2000), "control_share": (0.001, 0.999)}).items():
        if (value := getattr(campaign, name, rows)) is not None and not low <= value <= high:
            raise DataError(f"--{name.replace('_', '-')} must be from {low} to {high:,}, but is {value}.")


def _draw_customers(rows: int, rng: np.random.Generator) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the observed features, and the latent variables that they determine and that drive the outcomes."""
    wealth = rng.normal(size=rows)
    idle_days = np.ceil(rng.gamma(1.6, 45, rows)).astype(np.int64)
    on_sale = rng.beta(1.3, 2.2, rows).round(2)
    channel = rng.choice(len(_CHANNELS), rows, p=[0.45, 0.4, 0.15])
    city = (_CITY_COUNT * rng.random(rows) ** 3).astype(np.int64)
    member, no_age = rng.random(rows) < 0.3, rng.random(rows) < 0.2
    columns = {
        "days_since_order": idle_days,
        "past_spend": np.exp(5 + wealth).round(2),
        "share_on_sale": on_sale,
        "age": pa.array(rng.integers(18, 75, rows), mask=no_age),
        "channel": pa.array(_CHANNELS).take(channel),
        "city": pa.array([f"city_{index:02}" for index in range(_CITY_COUNT)]).take(city),
        "member": member,
        "joined": np.datetime64("2026-01-01") - idle_days - rng.integers(0, 1500, rows),
    }
    recency = np.tanh((60 - idle_days) / 50)
    intent = 0.7 * recency + 0.5 * np.tanh(wealth) + 0.6 * member + 0.3 * (channel == 0) - 0.3 * no_age - 0.3
    latent = {
        "wealth": wealth,
        "recency": recency,
        "intent": intent + 0.2 * np.sin(2.4 * city),
        "lapsed": expit((idle_days - 80) / 15),
        "bargain": expit((on_sale - 0.5) / 0.06),
    }
    return columns, latent


def _build_labels(count: int) -> list[str]:
    """Return labels in sorted order: a, b, ... or, past z, aa, ab, ..."""
    return [(chr(97 + index // 26) if count > 26 else "") + chr(97 + index % 26) for index in range(count)]
