"""Seven kinds of campaign, whose response surfaces are Gaussian processes or decision trees drawn at random."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from campaigns import Scenario, compute_engagement, draw_customers, draw_level_effects
from scipy.special import expit, logit
from scipy.stats import norm, zscore

TERM_COUNT = 4  # additive terms of a surface
FOURIER_FEATURE_COUNT, LENGTH_SCALE = 16, 1.5


def draw_customer_history(row_count, rng, noise_count=4):
    """Add counts that correlate with the other features, a rating with missing values, and a skewed category."""
    customers = draw_customers(row_count, rng, noise_count)
    order_count = rng.poisson(0.3 + np.sqrt(customers.past_spend) / 3)
    rating = np.clip(3.5 + 0.5 * customers.member + rng.normal(size=row_count), 1, 5).round(1)
    return customers.assign(
        order_count=order_count,
        session_count=rng.poisson(1 + order_count + 6 * np.exp(-customers.idle_days / 30)),
        rating=rating.where(rng.random(row_count) < np.where(order_count > 0, 0.9, 0.5)),
        device=rng.choice(["android", "ios", "desktop", "tablet"], row_count, p=[0.45, 0.3, 0.2, 0.05]),
    )


def compute_surface_inputs(customers, rng):
    """Map each informative feature to normal scores. A level, or a missing value, gets a random score."""
    inputs = []
    for name, column in customers.items():
        if column.dtype.kind not in "if":
            inputs.append(draw_level_effects(column, rng))
        elif not name.startswith("noise"):
            scores = norm.ppf(column.rank() / (column.count() + 1))
            inputs.append(np.nan_to_num(scores, nan=rng.normal()))
    return zscore(np.column_stack(inputs))


def draw_gaussian_process(inputs, rng):
    """Draw from a Gaussian process with an RBF kernel, approximated by random Fourier features."""
    frequencies = rng.normal(scale=1 / LENGTH_SCALE, size=(inputs.shape[1], FOURIER_FEATURE_COUNT))
    phases = rng.uniform(0, 2 * np.pi, FOURIER_FEATURE_COUNT)
    return np.cos(inputs @ frequencies + phases) @ rng.normal(size=FOURIER_FEATURE_COUNT)


def draw_tree(inputs, rng):
    """Draw a decision tree that splits on one column of `inputs` at each depth, with normal leaf values."""
    node = np.zeros(len(inputs), int)
    for depth, column in enumerate(inputs.T):
        thresholds = np.quantile(column, rng.uniform(0.15, 0.85, 2**depth))
        # Rows that tie with the maximum go right, so that a binary feature always splits.
        node = 2 * node + ((column > thresholds[node]) | (column == column.max()))
    return rng.normal(size=2 ** inputs.shape[1])[node]


SMOOTH, PIECEWISE_CONSTANT, MIXED = (draw_gaussian_process,), (draw_tree,), (draw_gaussian_process, draw_tree)


@dataclass(frozen=True)
class RandomResponse:
    """Pass rates whose log-odds are a prognostic surface plus the arm's dose times an effect surface."""

    term_types: tuple  # functions that draw the terms of a surface, used in rotation
    control_rates: tuple[float, ...]  # each stage's pass rate where the prognostic surface is 0
    mean_effects: tuple[float, ...]  # of the last arm on each stage, in log-odds
    effect_std: float  # between customers, in log-odds
    stage_correlation: float  # of each later stage's effect surface with the first stage's
    arm_count: int = 2
    arm_correlation: float = 0.9  # of each arm's effect surface with the surface that all arms share

    def __call__(self, customers, rng):
        inputs = compute_surface_inputs(customers, rng)

        def draw_surface():
            """Sum terms of one to three features, with decreasing variance, and standardise the sum."""
            surface = 0
            for index in range(TERM_COUNT):
                columns = rng.choice(inputs.shape[1], rng.integers(1, 4), replace=False)
                draw_term = self.term_types[index % len(self.term_types)]
                surface += zscore(draw_term(inputs[:, columns], rng)) / np.sqrt(1 + index)
            return zscore(surface)

        def draw_correlated(surface, correlation):
            return correlation * surface + np.sqrt(1 - correlation**2) * draw_surface()

        engagement, first_effect = zscore(compute_engagement(customers).to_numpy()), draw_surface()
        doses = np.log2(1 + np.linspace(0, 1, self.arm_count)[1:])  # diminishing returns to the arm's cost
        pass_rates = []
        for stage, (control_rate, mean_effect) in enumerate(zip(self.control_rates, self.mean_effects, strict=True)):
            prognostic = logit(control_rate) + 0.6 * engagement + 0.6 * draw_surface()
            shared_effect = draw_correlated(first_effect, self.stage_correlation) if stage else first_effect
            surfaces = [draw_correlated(shared_effect, self.arm_correlation) for _ in doses]
            effects = doses[:, None] * (mean_effect + self.effect_std * np.array(surfaces))
            pass_rates.append(expit([prognostic, *(prognostic + effects)]))
        return pass_rates


def build_scenario(row_count, arm_fractions, *response_parameters, noise_count=4, confounding=0.0, **response_options):
    response = RandomResponse(*response_parameters, arm_count=len(arm_fractions), **response_options)
    draw_features = partial(draw_customer_history, noise_count=noise_count)
    return Scenario(row_count, response, arm_fractions, draw_features, confounding)


# After the arm fractions come term_types, control_rates, mean_effects, effect_std and stage_correlation.
SCENARIOS = {
    "five-coupons": build_scenario(60_000, (0.2,) * 5, MIXED, (0.25, 0.15), (0.7, 0.5), 0.5, 0.5, noise_count=15),
    "rare-conversion": build_scenario(
        120_000, (0.15, 0.85), PIECEWISE_CONSTANT, (0.05, 0.06), (0.3, 0.2), 0.4, 0.5, noise_count=0
    ),
    "two-emails": build_scenario(50_000, (1 / 3,) * 3, MIXED, (0.12, 0.08), (0.5, 0.2), 0.4, 0.5, arm_correlation=0.7),
    "opposed-stages": build_scenario(30_000, (0.5, 0.5), SMOOTH, (0.25, 0.3), (0.6, -0.3), 0.5, -0.6),
    "four-stages": build_scenario(30_000, (0.25,) * 4, SMOOTH, (0.5, 0.6, 0.4, 0.4), (0.3, 0.2, 0.2, 0.1), 0.3, 0.5),
    "independent-stages": build_scenario(30_000, (0.5, 0.5), PIECEWISE_CONSTANT, (0.3, 0.25), (0.3, 0.2), 0.5, 0.0),
    "confounded": build_scenario(30_000, (0.5, 0.3, 0.2), MIXED, (0.3, 0.2), (0.4, 0.3), 0.4, 0.5, confounding=1.0),
}
