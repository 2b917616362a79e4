"""Simulate train and test sets of a campaign whose true funnel probabilities are known."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import softmax

TEST_ROW_COUNT = 20_000
STAGE_NAMES = ["open", "visit", "click", "conversion"]  # a funnel of n stages takes the last n


@dataclass(frozen=True)
class Campaign:
    """Train and test sets with the columns `features`, `stages`, "arm" and, if simulated, "weight"."""

    train: pd.DataFrame
    test: pd.DataFrame
    features: list[str]
    stages: list[str]
    arm_fractions: tuple[float, ...]  # control first
    is_confounded: bool
    true_funnel: np.ndarray | None = None  # (test rows, arms, stages): the probability of reaching each stage

    @property
    def arms(self):
        return get_arm_names(len(self.arm_fractions))

    @property
    def true_uplift(self):
        """The last stage's uplift, with shape (test rows, treated arms)."""
        return self.true_funnel[:, 1:, -1] - self.true_funnel[:, :1, -1]


def get_arm_names(arm_count):
    return ["control", *(f"offer{arm}" for arm in range(1, arm_count))]


def draw_customers(row_count, rng, noise_count=4, shop_count=0):
    """Draw seven independent features, `noise_count` normal ones, and a category with `shop_count` levels."""
    columns = {
        "age": rng.integers(18, 80, row_count).astype(float),
        "idle_days": rng.exponential(60, row_count).round(),
        "past_spend": (rng.random(row_count) < 0.6) * rng.pareto(2.5, row_count).round(2) * 100,
        "u": rng.random(row_count),
        "v": rng.random(row_count),
        "member": (rng.random(row_count) < 0.25).astype(float),
        "region": rng.choice(list("abcdefghijkl"), row_count),
        **{f"noise{index}": rng.normal(size=row_count).round(3) for index in range(noise_count)},
    }
    if shop_count:
        columns["shop"] = np.char.add("s", (shop_count * rng.random(row_count) ** 2).astype(int).astype(str))
    return pd.DataFrame(columns)


def compute_engagement(customers):
    """Compute the prognostic score that also drives assignment in a confounded scenario."""
    recency, spend = np.exp(-customers.idle_days / 50), np.log1p(customers.past_spend)
    return 0.8 * recency + 0.18 * spend + 0.5 * customers.member - ((customers.age - 45) / 35) ** 2 - 0.5


def draw_level_effects(column, rng):
    """Draw a standard normal effect for each level of `column`, and return it for each row."""
    codes, levels = pd.factorize(column)
    return rng.normal(size=len(levels))[codes]


@dataclass(frozen=True)
class Scenario:
    """A data-generating process. Each seed draws new rows, and new random coefficients for `response`."""

    row_count: int
    response: Callable  # (customers, rng) -> pass rates indexed [stage][arm], given the previous stage
    arm_fractions: tuple[float, ...] = (0.5, 0.5)
    draw_features: Callable = draw_customers
    confounding: float = 0.0  # log-odds of the next arm per unit of engagement; 0 is a randomised experiment
    negative_sampling_rate: float = 1.0  # of the training rows that fail the first stage; they get inverse weights

    def simulate(self, seed):
        rng, total_count = np.random.default_rng(seed), self.row_count + TEST_ROW_COUNT
        arms = np.array(get_arm_names(len(self.arm_fractions)))
        customers = self.draw_features(total_count, rng)
        pass_rates = [[np.broadcast_to(rate, total_count) for rate in stage] for stage in self.response(customers, rng)]
        funnel = np.clip(pass_rates, 1e-4, 1).T.cumprod(axis=2)

        selection_logits = self.confounding * np.outer(compute_engagement(customers), np.arange(len(arms)))
        propensity = softmax(np.log(self.arm_fractions) + selection_logits, axis=1)
        arm = (propensity.cumsum(axis=1)[:, :-1] < rng.random((total_count, 1))).sum(axis=1)
        reached = rng.random((total_count, 1)) < funnel[np.arange(total_count), arm]
        stages = STAGE_NAMES[-funnel.shape[2] :]
        labels = pd.DataFrame(reached.astype(np.int8), columns=stages)
        labels = labels.assign(arm=arms[arm], weight=np.where(reached[:, 0], 1, 1 / self.negative_sampling_rate))
        table = customers.join(labels)
        is_sampled = reached[:, 0] | (rng.random(total_count) < self.negative_sampling_rate)
        return Campaign(
            train=table[: self.row_count][is_sampled[: self.row_count]],
            test=table[self.row_count :],
            features=list(customers),
            stages=stages,
            arm_fractions=self.arm_fractions,
            is_confounded=bool(self.confounding),
            true_funnel=funnel[self.row_count :],
        )
