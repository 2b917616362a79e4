"""Scenarios that each depart from those of scenarios.py in one respect: the link, the effect, the size or the noise.

Every response function takes (customers, rng), and returns pass rates indexed [stage][arm].
"""

from functools import partial

import numpy as np
from campaigns import Scenario, compute_engagement, draw_customers, draw_level_effects
from scipy.special import expit


def draw_control_logits(customers, rng, intercepts=(-1.5, -0.8)):
    """Return the log-odds under control of a click, and of a purchase given a click."""
    engagement = compute_engagement(customers)
    click = intercepts[0] + engagement + 0.25 * draw_level_effects(customers.region, rng)
    return click, intercepts[1] + 0.6 * engagement + 0.6 * np.sin(5 * customers.u)


def draw_additive_rates(customers, rng):
    click, purchase = map(expit, draw_control_logits(customers, rng))
    treated_click = click + 0.03 + 0.12 * customers.v * (customers.age < 50) + 0.04 * np.cos(customers.idle_days / 40)
    return [click, treated_click], [purchase, purchase + 0.1 * (customers.u - 0.5)]


def draw_subgroup_rates(customers, rng):
    click, purchase = map(expit, draw_control_logits(customers, rng))
    benefits = (customers.idle_days > 90) & (customers.v > 0.5)
    is_harmed = (customers.member == 1) & (customers.age > 65)
    return [click, click * np.where(is_harmed, 0.5, 1) + 0.2 * benefits], [purchase, purchase]


def draw_unrelated_arm_rates(customers, rng):
    click, purchase = draw_control_logits(customers, rng)
    click_effects = (
        0,
        1.2 * np.sin(np.pi * customers.u * customers.v),
        0.5 * draw_level_effects(customers.region, rng),
        0,
    )
    purchase_effects = 0, 0, 0, (55 - customers.age) / 25
    return [expit(click + effect) for effect in click_effects], [
        expit(purchase + effect) for effect in purchase_effects
    ]


def draw_single_stage_rates(customers, rng):
    u, v = customers.u, customers.v
    control = 0.15 + 0.25 * np.sin(np.pi * u * v) + 0.6 * (customers.noise0.clip(-2, 2) / 4) ** 2 + customers.age / 800
    return ([control, control + 0.25 * expit(12 * (u - 0.4)) * expit(12 * (v - 0.4)) - 0.03],)


def draw_logistic_rates(customers, rng, **options):
    click, purchase = draw_control_logits(customers, rng, **options)
    effect = 0.2 + 0.9 * np.minimum(customers.idle_days / 120, 1) - 0.7 * customers.member + 0.6 * (customers.v - 0.5)
    return [expit(click), expit(click + effect)], [expit(purchase), expit(purchase + 0.5 * (customers.age < 35))]


def draw_shop_rates(customers, rng):
    click, purchase = draw_control_logits(customers, rng)
    click += 0.6 * draw_level_effects(customers.shop, rng)
    effect = 0.3 + 0.5 * draw_level_effects(customers.shop, rng) + 0.8 * (customers.v - 0.5)
    return [expit(click), expit(click + effect)], [expit(purchase)] * 2


def draw_dense_linear_rates(customers, rng):
    X = customers.filter(like="noise").to_numpy()
    prognostic, effect = (X @ rng.normal(size=X.shape[1]) / X.shape[1] ** 0.5 for _ in range(2))
    return ([expit(prognostic - 1), expit(prognostic - 0.8 + 0.4 * effect)],)


def draw_null_effect_rates(customers, rng):
    return [[expit(logits)] * 2 for logits in draw_control_logits(customers, rng)]


def draw_constant_effect_rates(customers, rng):
    click, purchase = map(expit, draw_control_logits(customers, rng))
    return [click, click + 0.06], [purchase, (click * purchase + 0.025) / (click + 0.06)]


STRESS_SCENARIOS = {
    "additive-effect": Scenario(60_000, draw_additive_rates),
    "small-subgroups": Scenario(60_000, draw_subgroup_rates),
    "unrelated-arms": Scenario(60_000, draw_unrelated_arm_rates, (0.25,) * 4),
    "single-stage": Scenario(30_000, draw_single_stage_rates),
    "small-sample": Scenario(2_000, draw_logistic_rates),
    "noise-features": Scenario(20_000, draw_logistic_rates, draw_features=partial(draw_customers, noise_count=200)),
    "high-cardinality": Scenario(60_000, draw_shop_rates, draw_features=partial(draw_customers, shop_count=3_000)),
    "rare-outcome": Scenario(400_000, partial(draw_logistic_rates, intercepts=(-4.2, -3.2))),
    "dense-linear": Scenario(30_000, draw_dense_linear_rates, draw_features=partial(draw_customers, noise_count=30)),
    "null-effect": Scenario(40_000, draw_null_effect_rates),
    "constant-effect": Scenario(40_000, draw_constant_effect_rates),
    "strong-confounding": Scenario(60_000, draw_logistic_rates, confounding=1.5),
    "negative-sampling": Scenario(150_000, draw_logistic_rates, negative_sampling_rate=1 / 8),
}
