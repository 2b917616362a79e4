"""Simulated experiments whose outcome is an amount, with its true mean under each arm."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from campaigns import compute_engagement, draw_customers
from scipy.special import expit

TEST_ROW_COUNT = 5_000


@dataclass(frozen=True)
class ValueExperiment:
    features: pd.DataFrame
    treatment: np.ndarray
    value: np.ndarray
    ordered: np.ndarray | None  # None for a continuous outcome without a funnel
    test_features: pd.DataFrame
    true_uplift: np.ndarray  # (test rows, 1)

    def fit_model(self, model):
        if self.ordered is None:
            return model.fit(self.features, self.value, treatment=self.treatment)
        return model.fit(self.features, self.ordered, treatment=self.treatment, value=self.value)


@dataclass(frozen=True)
class ValueScenario:
    row_count: int
    compute_mean: Callable  # (customers, 0 or 1) -> the mean amount
    draw_amount: Callable  # (mean, customers, treatment, rng) -> the amount
    order_rate: float | None = None
    confounding: float = 0.0  # log-odds of treatment per unit of engagement

    def simulate(self, seed):
        rng, total_count = np.random.default_rng(seed), self.row_count + TEST_ROW_COUNT
        customers = draw_customers(total_count, rng)
        means = np.array([np.broadcast_to(self.compute_mean(customers, arm), total_count) for arm in (0, 1)], float)
        treatment = 1 * (rng.random(total_count) < expit(self.confounding * compute_engagement(customers).to_numpy()))
        ordered = rng.random(total_count) < (self.order_rate or 1)
        value = ordered * np.asarray(self.draw_amount(np.where(treatment, *means[::-1]), customers, treatment, rng))
        train, test = slice(self.row_count), slice(self.row_count, None)
        return ValueExperiment(
            features=customers[train],
            treatment=treatment[train],
            value=value[train],
            ordered=ordered[train] if self.order_rate else None,
            test_features=customers[test],
            true_uplift=(self.order_rate or 1) * (means[1] - means[0])[test, None],
        )


def draw_lognormal(mean, customers, treatment, rng, sigma=1.0):
    return mean * rng.lognormal(-(sigma**2) / 2, sigma, len(mean))


def draw_normal(mean, customers, treatment, rng):
    return rng.normal(mean)


def compute_basket(customers):
    return 50 * np.exp(0.5 * compute_engagement(customers))


def compute_level(customers, arm):
    return 2 * compute_engagement(customers) + arm * (np.sin(3 * customers.u) - 1.5 * customers.v * customers.member)


VALUE_SCENARIOS = {
    "basket-lift": ValueScenario(
        60_000, lambda x, arm: compute_basket(x) * (1 + 0.3 * arm * (x.u > 0.6)), draw_lognormal, order_rate=0.12
    ),
    # The offer leaves the median basket alone and lengthens the tail, which a model of the logarithm would miss.
    "longer-tail": ValueScenario(
        60_000,
        lambda x, arm: 50 * np.exp((0.5 + 0.5 * arm * x.member) ** 2 / 2),
        lambda mean, x, treatment, rng: draw_lognormal(mean, x, treatment, rng, 0.5 + 0.5 * treatment * x.member),
        order_rate=0.12,
    ),
    "no-basket-effect": ValueScenario(60_000, lambda x, arm: compute_basket(x), draw_lognormal, order_rate=0.12),
    "counts": ValueScenario(
        20_000,
        lambda x, arm: np.exp(compute_engagement(x) + 0.4 * arm * (x.idle_days > 60)),
        lambda mean, x, treatment, rng: rng.negative_binomial(2, 2 / (2 + mean)),
    ),
    "signed": ValueScenario(5_000, compute_level, draw_normal),
    "heteroskedastic": ValueScenario(
        10_000, compute_level, lambda mean, x, treatment, rng: rng.normal(mean, np.exp(x.noise0))
    ),
    "heavy-tailed": ValueScenario(
        10_000, compute_level, lambda mean, x, treatment, rng: mean + rng.standard_t(2.5, len(mean))
    ),
    "targeted": ValueScenario(5_000, compute_level, draw_normal, confounding=2.0),
}
